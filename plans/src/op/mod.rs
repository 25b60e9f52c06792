//! The operations of a plan. The CPU runs them as they stand, and a GPU as one or a few launches each.
//!
//! Shapes are row-major, and `T` is the run's row count. Norm weights and other vectors are f32. `rms(x; g)` is the
//! RMSNorm `g * x / sqrt(mean(x^2) + epsilon)`, stream by stream where there are several. A *ring* of length `n` keeps
//! the row of position `p` at `p % n`; its length is the history that it serves plus [`MAX_ROLLBACK`], so that a decode
//! step never overwrites what rolling it back would need.
//!
//! Each operation is described for one sequence. Every sequence has its own state and rings, and its own part of the
//! caches and the history: see [`abi::Row`].
//!
//! Whatever is stored as f16 saturates: a value beyond its range becomes the largest of its sign, and a NaN stays one.

mod encoder;
mod parts;

pub use encoder::*;
pub use parts::*;

use crate::abi::{self, MAX_ROLLBACK};
use crate::operands::{List, Operands};
use crate::{BufferId, Element, Mode, Size, WeightType};
use Element::{F16, F32};

macro_rules! operations {
    ($dollar:tt $($name:ident $feature:expr),*) => {
        #[allow(clippy::large_enum_variant)]
        #[derive(Clone, Debug, PartialEq)]
        pub enum Op { $($name($name)),* }

        impl Op {
            pub(crate) const FEATURES: &[Option<&str>] = &[$($feature),*];

            pub(crate) fn feature(&self) -> Option<&'static str> {
                match self { $(Self::$name(_) => $feature),* }
            }
        }

        /// Evaluates the body with the operation's own type. The verifier, the CPU and the GPU each have a trait for
        /// operations, which a new one must implement before they build.
        #[macro_export]
        macro_rules! with_op {
            ($dollar op:expr, |$dollar inner:ident| $dollar body:expr) => {
                match $dollar op { $(Op::$name($dollar inner) => $dollar body),* }
            };
        }
    };
}

// Each with the feature that a plan needs for it, unless every runtime of its format has it.
operations!($
    Embed None, RmsNorm None, HyperConnection None, Linear None, LinearAdd None, DeltaNet None, Attention None,
    FeedForward None, NgramGather None, NgramAdd None, GatherRows None, TopK None,
    DraftInput Some("draft-block"), KeepHidden Some("draft-block"),
    LayerNorm Some("images"), Affine Some("images"), PositionEmbedding Some("images"), PatchAttention Some("images")
);

impl Op {
    pub fn routed(&self) -> Option<&Routed> {
        if let Self::FeedForward(op) = self { op.routed.as_ref() } else { None }
    }
}

/// Every stream becomes `scale` times the table's row for the token.
#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    pub history: BufferId,
    pub table: Matrix,
    pub scale: f32,
    /// f16 `[T][width]`: what takes the place of that, unscaled, in a row that is marked [`abi::IMAGE_ROW`].
    pub images: Option<BufferId>,
    pub output: Residual,
}

impl Operands for Embed {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { history, table, scale: _, images, output } = self;
        list.history(history);
        images.iter_mut().for_each(|images| list.input("image embeddings", images, F16, output.width));
        list.matrix("table", table);
        list.residual(output, Mode::Write);
    }
}

/// `output = rms(input; norm_weight)`, as f16 `[T][streams][width]`.
#[derive(Clone, Debug, PartialEq)]
pub struct RmsNorm {
    pub input: Residual,
    pub norm_weight: BufferId,
    pub epsilon: f32,
    pub output: BufferId,
    /// The output is f32 instead, and so can stand for a residual.
    pub output_f32: bool,
}

impl Operands for RmsNorm {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, Self { input, norm_weight, epsilon: _, output, output_f32 }) = (self.input.channels(), self);
        list.residual(input, Mode::Read);
        list.vector("norm weight", norm_weight, channels);
        list.output("output", output, if *output_f32 { F32 } else { F16 }, channels);
    }
}

/// A hyper-connection over `C` streams. With `z = rms(input; norm_weight)` and `a = sigmoid(up silu(down z / C))`,
/// `output` is the mean over the streams of `a * z`, as f16 `[T][width]`.
#[derive(Clone, Debug, PartialEq)]
pub struct HyperConnection {
    pub input: Residual,
    pub norm_weight: BufferId,
    pub epsilon: f32,
    pub down: Matrix,
    pub up: Matrix,
    /// Leaves `2 sigmoid(matrix z / C)`, the weights of the next [`Update`].
    pub inject: Option<Projection>,
    pub output: BufferId,
}

impl Operands for HyperConnection {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, width) = (self.input.channels(), self.input.width);
        let Self { input, norm_weight, epsilon: _, down, up, inject, output } = self;
        list.residual(input, Mode::Read);
        list.vector("norm weight", norm_weight, channels);
        list.matrix("down", down);
        list.matrix("up", up);
        inject.iter_mut().for_each(|inject| list.projection(inject));
        list.output("output", output, F16, width);
    }
}

/// Each output becomes `scale * matrix input`, where `input` is f16 `[T][columns]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub input: BufferId,
    pub projections: Vec<Projection>,
    pub scale: f32,
}

impl Operands for Linear {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { input, projections, scale: _ } = self;
        list.input("input", input, F16, projections.first().map_or(0, |first| first.matrix.shape.columns));
        projections.iter_mut().for_each(|projection| list.projection(projection));
    }
}

/// Adds `matrix input` to the residual, where `input` is f16 `[T][columns]`.
#[derive(Clone, Debug, PartialEq)]
pub struct LinearAdd {
    pub input: BufferId,
    pub matrix: Matrix,
    pub update: Update,
}

impl Operands for LinearAdd {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { input, matrix, update } = self;
        list.input("input", input, F16, matrix.shape.columns);
        list.matrix("matrix", matrix);
        list.update(update);
    }
}

/// A gated delta net, from its projected inputs to its gated and normalised heads.
///
/// A decode step may be rolled back, so it leaves its tokens in `pending` and not in `state`. Every run first commits the
/// first `min(position - start, count)` of those, each as `S[j][i] = decay S[j][i] + k[i] e[j]`. A decode step then
/// leaves its own from `start = position`; a chunk applies its tokens to the state, and leaves `start = position + T`
/// and `count = 0`.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaNet {
    pub key_heads: u32,
    pub value_heads: u32,
    pub head_width: u32,
    pub taps: u32,
    pub epsilon: f32,
    pub gate_activation: Activation,
    /// f32 `[T][channels]`: query heads, key heads, value heads. Value head `h` uses query and key head `h % key_heads`.
    pub qkv: BufferId,
    /// f32 `[T][value_heads][head_width]`, before its activation.
    pub gate: BufferId,
    /// f32 `[T][value_heads]` each, before their softplus and sigmoid.
    pub alpha: BufferId,
    pub beta: BufferId,
    /// `[channels][taps]`; the last tap meets the present token.
    pub convolution: BufferId,
    /// `[value_heads]` each: `decay = exp(decay_rate * softplus(alpha + decay_bias))`.
    pub decay_rate: BufferId,
    pub decay_bias: BufferId,
    /// `[head_width]`.
    pub norm_weight: BufferId,
    /// A ring of [`Self::ring_length`] rows of `qkv`.
    pub ring: BufferId,
    /// f32 `[value_heads][value component j][key component i]`.
    pub state: BufferId,
    /// For each value head, [`Self::pending_words`] 32-bit words: u32 `start`, u32 `count`, two unused, then
    /// `MAX_ROLLBACK` entries of f32 `k[head_width]`, `e[head_width]`, `decay` and three unused.
    pub pending: BufferId,
    /// f16 `[T][value_heads][head_width]`.
    pub output: BufferId,
}

impl DeltaNet {
    pub fn channels(&self) -> u32 {
        (2 * self.key_heads + self.value_heads) * self.head_width
    }

    pub fn ring_length(&self) -> u32 {
        self.taps - 1 + MAX_ROLLBACK
    }

    pub fn pending_words(&self) -> u32 {
        4 + MAX_ROLLBACK * (2 * self.head_width + 4)
    }
}

impl Operands for DeltaNet {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, ring_length, words) = (self.channels(), self.ring_length(), self.pending_words());
        let Self {
            key_heads: _,
            value_heads: heads,
            head_width,
            taps,
            epsilon: _,
            gate_activation: _,
            qkv,
            gate,
            alpha,
            beta,
            convolution,
            decay_rate,
            decay_bias,
            norm_weight,
            ring,
            state,
            pending,
            output,
        } = self;
        let values = *heads * *head_width;
        list.input("qkv", qkv, F32, channels);
        list.input("gate", gate, F32, values);
        list.input("alpha", alpha, F32, *heads);
        list.input("beta", beta, F32, *heads);
        list.vector("convolution", convolution, channels * *taps);
        list.vector("decay rate", decay_rate, *heads);
        list.vector("decay bias", decay_bias, *heads);
        list.vector("norm weight", norm_weight, *head_width);
        list.state("conv state", ring, F32, ring_length * channels);
        list.state("state", state, F32, values * *head_width);
        list.state("pending updates", pending, Element::Pending { words }, *heads * words);
        list.output("output", output, F16, values);
    }
}

/// Stores the run's keys and values, then attends, if there are queries.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub kv_heads: u32,
    pub head_width: u32,
    pub epsilon: f32,
    pub rope: Rope,
    /// f32 `[T][kv_heads][head_width]` each.
    pub keys: BufferId,
    pub values: BufferId,
    /// `[head_width]`; keys are not normalised if absent.
    pub key_norm: Option<BufferId>,
    /// `[position][kv_heads][key, value]`, each a row of [`KvFormat::row_bytes`].
    pub cache: BufferId,
    pub format: KvFormat,
    /// Without one, a token attends to every position up to its own.
    pub indexer: Option<Indexer>,
    pub queries: Option<Queries>,
    /// Only on a GPU, and with an indexer. It changes no result.
    pub paging: Option<Paging>,
}

/// The cache is in pinned memory, and the GPU reads copies. A *page* is a copy of one block's entries.
///
/// Whatever stores a position also takes its block out of the directory, so a listed page always equals the cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Paging {
    pub pages: u32,
    /// The pages, one after another. A decode step fetches the blocks that it selects, as far as they fit.
    pub pool: BufferId,
    /// u32: for each block of the KV pool, 0 or one more than its page; each page's last block; each page's last use,
    /// or 0 once the clock's hand has passed it; the hand; the count of runs.
    pub directory: BufferId,
    /// In a chunk with queries, which selects nearly every block: scratch for a copy of the whole cache.
    pub staged: Option<BufferId>,
}

impl Attention {
    /// The position at which a selection keeps half of the blocks, if the operation has one.
    pub fn half_selected_depth(&self) -> Option<u32> {
        let (selection, indexer) = self.queries.as_ref()?.selection.as_ref().zip(self.indexer.as_ref())?;
        Some(selection.kept.saturating_mul(indexer.block).saturating_mul(2))
    }

    /// What the cache holds of one position.
    pub fn entry_bytes(&self) -> u32 {
        2 * self.kv_heads * self.format.row_bytes(self.head_width)
    }
}

impl Operands for Attention {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (entry_bytes, index_width) = (self.entry_bytes(), self.indexer.as_ref().map_or(0, |indexer| indexer.width));
        // The copies of a paged cache are no part of the result.
        let Self {
            kv_heads,
            head_width,
            epsilon: _,
            rope,
            keys,
            values,
            key_norm,
            cache,
            format,
            indexer,
            queries,
            paging: _,
        } = self;
        let (width, Rope { pairs, interleaved: _, magnitude: _, factors }) = (*head_width, rope);
        list.input("keys", keys, F32, *kv_heads * width);
        list.input("values", values, F32, *kv_heads * width);
        list.vector("key norm weight", key_norm, width);
        list.vector("rope factors", factors, pairs.len() as u32);
        let entries = Size::PerSpan { bytes: entry_bytes, span: 1 };
        list.push("KV cache", cache, Mode::Update, Element::KvRow { format: *format, width }, entries);
        indexer.iter_mut().for_each(|indexer| indexer.list(list));

        let Some(Queries { heads, input, gated, norm_weight, scale: _, selection, output }) = queries else { return };
        list.input("queries", input, F32, *heads * width * (1 + u32::from(*gated)));
        list.vector("query norm weight", norm_weight, width);
        list.output("output", output, F16, *heads * width);

        let Some(Selection { heads, kept, queries, norm_weight, blocks }) = selection else { return };
        list.input("indexer queries", queries, F32, *heads * index_width);
        list.vector("indexer query norm weight", norm_weight, index_width);
        list.output("selected blocks", blocks, Element::Choice, *kept);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Queries {
    /// Head `h` reads key and value head `h / (heads / kv_heads)`.
    pub heads: u32,
    /// f32 `[T][heads][head_width]`, or if `gated` `[T][heads][query, gate][head_width]`.
    pub input: BufferId,
    /// Each output is multiplied by the sigmoid of its gate.
    pub gated: bool,
    pub norm_weight: Option<BufferId>,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// Present exactly when the attention has an indexer.
    pub selection: Option<Selection>,
    /// f16 `[T][heads][head_width]`.
    pub output: BufferId,
}

/// Keeps one key for each complete block of positions: the mean of its raw keys, normalised, then rotated as the
/// block's first token is.
#[derive(Clone, Debug, PartialEq)]
pub struct Indexer {
    pub width: u32,
    /// Positions in a block.
    pub block: u32,
    /// f32 `[T][width]`.
    pub raw_keys: BufferId,
    pub norm_weight: BufferId,
    /// A ring of [`Self::ring_length`] raw keys.
    pub ring: BufferId,
    /// A ring as long of u32 `[4]`: the rope positions, and an unused word. Without it they are the position itself.
    pub rope_ring: Option<BufferId>,
    /// f16 `[block index][width]`.
    pub block_keys: BufferId,
}

impl Indexer {
    pub fn ring_length(&self) -> u32 {
        self.block - 1 + MAX_ROLLBACK
    }
}

impl Operands for Indexer {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (length, Self { width, block, raw_keys, norm_weight, ring, rope_ring, block_keys }) =
            (self.ring_length(), self);
        list.input("raw keys", raw_keys, F32, *width);
        list.vector("block key norm weight", norm_weight, *width);
        list.state("raw key ring", ring, F32, length * *width);
        rope_ring.iter_mut().for_each(|ring| list.state("rope position ring", ring, Element::U32, 4 * length));
        list.push("block keys", block_keys, Mode::Update, F16, Size::PerSpan { bytes: 2 * *width, span: *block });
    }
}

/// A token attends to its `kept` best complete blocks, the lower first among equals, and to the incomplete one.
/// A block's score is the sum over heads of `max(0, <query, block key>)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub heads: u32,
    pub kept: u32,
    /// f32 `[T][heads][indexer width]`; they are normalised, rotated and rounded to f16.
    pub queries: BufferId,
    pub norm_weight: BufferId,
    /// Leaves u32 `[T][kept]`, ascending, and filled up with `u32::MAX`.
    pub blocks: BufferId,
}

/// Adds the routed experts and the dense network to the residual. Each is `down (silu(gate input) * (up input))`.
#[derive(Clone, Debug, PartialEq)]
pub struct FeedForward {
    /// f16 `[T][width]`.
    pub input: BufferId,
    pub routed: Option<Routed>,
    pub dense: Option<Dense>,
    pub update: Update,
}

impl Operands for FeedForward {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { input, routed, dense, update } = self;
        list.input("input", input, F16, update.residual.width);
        if let Some(Routed { router, used, experts, gate, up, down, chosen }) = routed {
            let blobs = Size::Experts { count: router.shape.rows, matrices: [*gate, *up, *down] };
            list.matrix("router", router);
            list.push("experts", experts, Mode::Read, Element::Blocks, blobs);
            list.output("chosen experts", chosen, Element::Choice, *used);
        }
        if let Some(Dense { gate, up, down, output_gate }) = dense {
            list.matrix("gate", gate);
            list.matrix("up", up);
            list.matrix("down", down);
            output_gate.iter_mut().for_each(|matrix| list.matrix("output gate", matrix));
        }
        list.update(update);
    }
}

/// The `used` experts with the largest router outputs, the lower first among equals, weighted by their softmax.
#[derive(Clone, Debug, PartialEq)]
pub struct Routed {
    /// A row for each expert.
    pub router: Matrix,
    pub used: u32,
    /// One blob after another, each an expert's gate, up and down matrices.
    pub experts: BufferId,
    pub gate: Shape,
    pub up: Shape,
    pub down: Shape,
    /// Leaves u32 `[T][used]`, best first.
    pub chosen: BufferId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    /// One row, the sigmoid of whose product multiplies the network's result.
    pub output_gate: Option<Matrix>,
}

/// Looks up each token's hashed n-grams. Runs on the host in every plan.
///
/// Going back from the present token, a token counts as `boundary` if it is before the start or if a `boundary` lies
/// between the two. The hash of order `n` is the xor of the last `n` tokens, each times its multiplier.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramGather {
    pub history: BufferId,
    /// Rows as GGUF stores them, not repacked.
    pub table: BufferId,
    pub format: WeightType,
    pub rows: u64,
    pub row_width: u32,
    /// One f32 that multiplies every value.
    pub table_scale: Option<BufferId>,
    pub boundary: u32,
    /// The present token's first.
    pub multipliers: Vec<u64>,
    pub heads: Vec<NgramHead>,
    /// f16 `[T][heads][row_width]`.
    pub output: BufferId,
}

impl Operands for NgramGather {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { history, table, format, rows, row_width, table_scale, boundary: _, multipliers: _, heads, output } =
            self;
        list.history(history);
        list.push(
            "table",
            table,
            Mode::Read,
            Element::Blocks,
            Size::Fixed(rows.saturating_mul(format.row_bytes(*row_width))),
        );
        list.vector("table scale", table_scale, 1);
        list.output("output", output, F16, heads.len() as u32 * *row_width);
    }
}

/// Reads row `offset + hash(order) % size`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NgramHead {
    pub order: u32,
    pub offset: u64,
    pub size: u64,
}

/// Gates one value into every stream. With `s = <rms(keys[c]), rms(x[c])> / sqrt(width)` and
/// `v[c] = sigmoid(sign(s) sqrt(max(|s|, 1e-6))) value`, adds `v` and the silu of the convolution of `rms(v)` over time.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramAdd {
    pub residual: Residual,
    pub epsilon: f32,
    /// f32 `[T][streams][width]`.
    pub keys: BufferId,
    /// f32 `[T][width]`.
    pub value: BufferId,
    /// `[streams][width]` each.
    pub key_norm: BufferId,
    pub query_norm: BufferId,
    pub convolution_norm: BufferId,
    /// `[streams][width][taps]`; taps are `dilation` positions apart, and the last meets the present token.
    pub convolution: BufferId,
    pub taps: u32,
    pub dilation: u32,
    /// A ring of [`Self::ring_length`] f32 rows of `rms(v)`.
    pub ring: BufferId,
}

impl NgramAdd {
    pub fn ring_length(&self) -> u32 {
        (self.taps - 1) * self.dilation + MAX_ROLLBACK
    }
}

impl Operands for NgramAdd {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, width, ring_length) = (self.residual.channels(), self.residual.width, self.ring_length());
        let Self {
            residual,
            epsilon: _,
            keys,
            value,
            key_norm,
            query_norm,
            convolution_norm,
            convolution,
            taps,
            dilation: _,
            ring,
        } = self;
        list.residual(residual, Mode::Update);
        list.input("keys", keys, F32, channels);
        list.input("value", value, F32, width);
        list.vector("key norm weight", key_norm, channels);
        list.vector("query norm weight", query_norm, channels);
        list.vector("convolution norm weight", convolution_norm, channels);
        list.vector("convolution", convolution, channels * *taps);
        list.state("conv state", ring, F32, ring_length * channels);
    }
}

/// Copies the rows that [`abi::Control`] names out of the `rows` that a chunk can leave in `input`.
#[derive(Clone, Debug, PartialEq)]
pub struct GatherRows {
    pub input: BufferId,
    pub rows: u32,
    pub output: Residual,
}

impl Operands for GatherRows {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { input, rows, output } = self;
        list.push("chunk", input, Mode::Read, F32, Size::Fixed(4 * u64::from(*rows) * u64::from(output.channels())));
        list.residual(output, Mode::Write);
    }
}

/// Leaves an [`abi::TopK`] for each row of f32 `[T][vocabulary]`.
#[derive(Clone, Debug, PartialEq)]
pub struct TopK {
    pub logits: BufferId,
    pub vocabulary: u32,
    pub output: BufferId,
}

impl Operands for TopK {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { logits, vocabulary, output } = self;
        list.input("logits", logits, F32, *vocabulary);
        list.push("top k", output, Mode::Write, Element::TopK, Size::PerRow(size_of::<abi::TopK>() as u32));
    }
}

/// Rows in the ring of residuals that a draft block reads.
pub const HIDDEN_RING_LENGTH: u32 = 1 + MAX_ROLLBACK;

/// The draft block's residual: stream `c` is `matrix` times `rms(embedding)` followed by `rms(h[c])`, where `h` is
/// the residual of the position before, and zero at position 0.
#[derive(Clone, Debug, PartialEq)]
pub struct DraftInput {
    pub history: BufferId,
    pub table: Matrix,
    /// As in [`Embed`].
    pub images: Option<BufferId>,
    pub epsilon: f32,
    /// `[width]` and `[streams][width]`.
    pub embedding_norm: BufferId,
    pub hidden_norm: BufferId,
    /// The ring that [`KeepHidden`] fills, which gives the first token's `h`.
    pub ring: BufferId,
    /// This run's final residual, which gives the other tokens' `h`. Absent in a program of one token.
    pub hidden: Option<BufferId>,
    pub matrix: Matrix,
    pub output: Residual,
}

impl Operands for DraftInput {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { history, table, images, epsilon: _, embedding_norm, hidden_norm, ring, hidden, matrix, output } =
            self;
        let channels = output.channels();
        list.history(history);
        list.matrix("table", table);
        images.iter_mut().for_each(|images| list.input("image embeddings", images, F16, output.width));
        list.vector("embedding norm weight", embedding_norm, output.width);
        list.vector("hidden norm weight", hidden_norm, channels);
        list.push(
            "hidden ring",
            ring,
            Mode::Read,
            F32,
            Size::PerSequence(4 * u64::from(HIDDEN_RING_LENGTH * channels)),
        );
        hidden.iter_mut().for_each(|hidden| list.input("hidden", hidden, F32, channels));
        list.matrix("matrix", matrix);
        list.residual(output, Mode::Write);
    }
}

/// Stores the residual in a ring of [`HIDDEN_RING_LENGTH`] rows.
#[derive(Clone, Debug, PartialEq)]
pub struct KeepHidden {
    pub input: Residual,
    pub ring: BufferId,
}

impl Operands for KeepHidden {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, Self { input, ring }) = (self.input.channels(), self);
        list.residual(input, Mode::Read);
        list.state("hidden ring", ring, F32, HIDDEN_RING_LENGTH * channels);
    }
}
