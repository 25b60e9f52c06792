//! The operations of a plan. The CPU runs them as they stand, and a GPU as one or a few launches each.
//!
//! Shapes are row-major, and `T` is the run's token count. Gains and other vectors are f32. `rms(x; g)` is
//! `g * x / sqrt(mean(x^2) + epsilon)`, stream by stream where there are several. A *ring* of length `n` keeps the
//! row of position `p` at `p % n`; its length is the history that it serves plus [`MAX_WINDOW`], so that a window
//! never overwrites what taking it back would need.
//!
//! Stored plans name operations by their order here: a released one never changes, and new ones go at the end.

use crate::abi::MAX_WINDOW;
use crate::{BufferId, WeightType};
use serde::{Deserialize, Serialize};

#[allow(clippy::large_enum_variant)]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    Embed(Embed),
    Norm(Norm),
    Mix(Mix),
    Project(Project),
    ProjectAdd(ProjectAdd),
    DeltaNet(DeltaNet),
    Attention(Attention),
    FeedForward(FeedForward),
    NgramGather(NgramGather),
    NgramAdd(NgramAdd),
    Pick(Pick),
    Shortlist(Shortlist),
    DraftInput(DraftInput),
    KeepHidden(KeepHidden),
}

impl Op {
    pub fn routed(&self) -> Option<&Routed> {
        if let Self::FeedForward(op) = self { op.routed.as_ref() } else { None }
    }
}

/// A repacked matrix's type and size. It maps `columns` inputs, a multiple of 32, to `rows` outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub format: WeightType,
    pub rows: u32,
    pub columns: u32,
    /// An f32 that multiplies every value follows the matrix.
    pub scaled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Matrix {
    pub buffer: BufferId,
    pub shape: Shape,
}

/// f32 `[T][streams][width]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Residual {
    pub buffer: BufferId,
    pub streams: u32,
    pub width: u32,
}

/// How a block's result `y` joins the residual: `x[c] += scale * weights[c] * y`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    pub residual: Residual,
    /// f32 `[T][streams]`; all 1 if absent.
    pub weights: Option<BufferId>,
    pub scale: f32,
}

/// A matrix and the f32 `[T][rows]` buffer that gets what comes of it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Product {
    pub matrix: Matrix,
    pub output: BufferId,
}

/// Every stream becomes `scale` times the table's row for the token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Embed {
    pub history: BufferId,
    pub table: Matrix,
    pub scale: f32,
    pub output: Residual,
}

/// `output = rms(input; gain)`, as f16 `[T][streams][width]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub input: Residual,
    pub gain: BufferId,
    pub epsilon: f32,
    pub output: BufferId,
}

/// A hyper-connection over `C` streams. With `z = rms(input; gain)` and `a = sigmoid(up silu(down z / C))`,
/// `output` is the mean over the streams of `a * z`, as f16 `[T][width]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mix {
    pub input: Residual,
    pub gain: BufferId,
    pub epsilon: f32,
    pub down: Matrix,
    pub up: Matrix,
    /// Leaves `2 sigmoid(matrix z / C)`, the weights of the next [`Update`].
    pub inject: Option<Product>,
    pub output: BufferId,
}

/// Each output becomes `scale * matrix input`, where `input` is f16 `[T][columns]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Project {
    pub input: BufferId,
    pub products: Vec<Product>,
    pub scale: f32,
}

/// Adds `matrix input` to the residual, where `input` is f16 `[T][columns]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProjectAdd {
    pub input: BufferId,
    pub matrix: Matrix,
    pub update: Update,
}

/// A gated delta net, from its projected inputs to its gated and normalised heads.
///
/// A window may be taken back, so it leaves its tokens in `journal` and not in `state`. Every run first settles the
/// journal: it applies the first `min(position - start, count)` entries, each as `S[j][i] = decay S[j][i] + k[i] e[j]`,
/// and stores that state. A window then journals its own tokens from `start = position`; a chunk applies its tokens
/// to the state, and leaves `start = position + T` and `count = 0`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeltaNet {
    pub key_heads: u32,
    pub value_heads: u32,
    pub head_width: u32,
    pub taps: u32,
    pub epsilon: f32,
    /// f32 `[T][channels]`: query heads, key heads, value heads. Value head `h` uses query and key head `h % key_heads`.
    pub mixed: BufferId,
    /// f32 `[T][value_heads][head_width]`, before its sigmoid.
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
    pub gain: BufferId,
    /// A ring of [`Self::recent_length`] rows of `mixed`.
    pub recent: BufferId,
    /// f32 `[value_heads][value component j][key component i]`.
    pub state: BufferId,
    /// For each value head, [`Self::journal_words`] 32-bit words: u32 `start`, u32 `count`, two unused, then
    /// `MAX_WINDOW` entries of f32 `k[head_width]`, `e[head_width]`, `decay` and three unused.
    pub journal: BufferId,
    /// f16 `[T][value_heads][head_width]`.
    pub output: BufferId,
}

impl DeltaNet {
    pub fn channels(&self) -> u32 {
        (2 * self.key_heads + self.value_heads) * self.head_width
    }

    pub fn recent_length(&self) -> u32 {
        self.taps - 1 + MAX_WINDOW
    }

    pub fn journal_words(&self) -> u32 {
        4 + MAX_WINDOW * (2 * self.head_width + 4)
    }
}

/// Stores the run's keys and values, then attends, if there are queries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub kv_heads: u32,
    pub head_width: u32,
    pub epsilon: f32,
    pub rope: Rope,
    /// f32 `[T][kv_heads][head_width]` each.
    pub keys: BufferId,
    pub values: BufferId,
    /// `[head_width]`; keys are not normalised if absent.
    pub key_gain: Option<BufferId>,
    /// `[position][kv_heads][key, value]`, each a row of [`KvFormat::row_bytes`].
    pub cache: BufferId,
    pub format: KvFormat,
    /// Without one, a token attends to every position up to its own.
    pub indexer: Option<Indexer>,
    pub queries: Option<Queries>,
    /// Only on a GPU, and with an indexer. It changes no result.
    pub paging: Option<Paging>,
}

/// The cache is in pinned memory, and the GPU reads copies. A *page* is a copy of one block's records.
///
/// Whatever stores a position also takes its block out of the directory, so a listed page always equals the cache.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Paging {
    pub pages: u32,
    /// The pages, one after another. A window fetches the blocks that it selects, as far as they fit.
    pub pool: BufferId,
    /// u32: for each block of the context, 0 or one more than its page; each page's last block; each page's last use,
    /// or 0 once the clock's hand has passed it; the hand; the count of runs.
    pub directory: BufferId,
    /// In a chunk with queries, which selects nearly every block: scratch for a copy of the whole cache.
    pub staged: Option<BufferId>,
}

impl Attention {
    /// What the cache holds of one position.
    pub fn record_bytes(&self) -> u32 {
        2 * self.kv_heads * self.format.row_bytes(self.head_width)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queries {
    /// Head `h` reads key and value head `h / (heads / kv_heads)`.
    pub heads: u32,
    /// f32 `[T][heads][head_width]`, or if `gated` `[T][heads][query, gate][head_width]`.
    pub input: BufferId,
    /// Each output is multiplied by the sigmoid of its gate.
    pub gated: bool,
    pub gain: Option<BufferId>,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// Present exactly when the attention has an indexer.
    pub selection: Option<Selection>,
    /// f16 `[T][heads][head_width]`.
    pub output: BufferId,
}

/// Keeps one key for each complete block of positions: the mean of its raw keys, normalised, then rotated to the
/// block's first position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Indexer {
    pub width: u32,
    /// Positions in a block.
    pub block: u32,
    /// f32 `[T][width]`.
    pub raw_keys: BufferId,
    pub gain: BufferId,
    /// A ring of [`Self::recent_length`] raw keys.
    pub recent: BufferId,
    /// f16 `[block index][width]`.
    pub block_keys: BufferId,
}

impl Indexer {
    pub fn recent_length(&self) -> u32 {
        self.block - 1 + MAX_WINDOW
    }
}

/// A token attends to its `kept` best complete blocks, the lower first among equals, and to the incomplete one.
/// A block's score is the sum over heads of `max(0, <query, block key>)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub heads: u32,
    pub kept: u32,
    /// f32 `[T][heads][indexer width]`; they are normalised, rotated and rounded to f16.
    pub queries: BufferId,
    pub gain: BufferId,
    /// Leaves u32 `[T][kept]`, ascending, and filled up with `u32::MAX`.
    pub blocks: BufferId,
}

/// Turns the first `width` components of a head: pair `i` by `position * base^(-2 i / width) / factors[i]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub width: u32,
    pub base: f32,
    /// Pairs are `(2 i, 2 i + 1)` and not `(i, i + width / 2)`.
    pub neighbours: bool,
    pub factors: Option<BufferId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum KvFormat {
    F16,
    /// Signed bytes, then for every 32 an f16 scale, their largest magnitude over 127.
    Int8,
    /// Nibbles, then for every 32 an f16 scale, their value of largest magnitude over -8. A value is the scale times
    /// its nibble less 8. Each 32-bit word holds eight: the even ones in its low half, and the odd ones in its high half.
    ///
    /// Keys and queries are first multiplied by the orthonormal Hadamard matrix, in runs of [`Self::spread_width`].
    /// That keeps their products, and spreads a key's few large components over all.
    Q4,
}

impl KvFormat {
    pub fn row_bytes(self, head_width: u32) -> u32 {
        match self {
            Self::F16 => 2 * head_width,
            Self::Int8 => (head_width + head_width / 16).next_multiple_of(16),
            Self::Q4 => (head_width / 2 + head_width / 16).next_multiple_of(4),
        }
    }

    /// The size of the Hadamard matrix for keys and queries, which is 1 if they are left alone.
    pub fn spread_width(self, head_width: u32) -> u32 {
        if self == Self::Q4 { head_width & head_width.wrapping_neg() } else { 1 }
    }
}

/// Adds the routed experts and the dense network to the residual. Each is `down (silu(gate input) * (up input))`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FeedForward {
    /// f16 `[T][width]`.
    pub input: BufferId,
    pub routed: Option<Routed>,
    pub dense: Option<Dense>,
    pub update: Update,
}

/// The `used` experts with the largest router outputs, the lower first among equals, weighted by their softmax.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

/// Reads row `offset + hash(order) % size`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NgramHead {
    pub order: u32,
    pub offset: u64,
    pub size: u64,
}

/// Gates one value into every stream. With `s = <rms(keys[c]), rms(x[c])> / sqrt(width)` and
/// `v[c] = sigmoid(sign(s) sqrt(max(|s|, 1e-6))) value`, adds `v` and the silu of the convolution of `rms(v)` over time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NgramAdd {
    pub residual: Residual,
    pub epsilon: f32,
    /// f32 `[T][streams][width]`.
    pub keys: BufferId,
    /// f32 `[T][width]`.
    pub value: BufferId,
    /// `[streams][width]` each.
    pub key_gain: BufferId,
    pub query_gain: BufferId,
    pub convolution_gain: BufferId,
    /// `[streams][width][taps]`; taps are `dilation` positions apart, and the last meets the present token.
    pub convolution: BufferId,
    pub taps: u32,
    pub dilation: u32,
    /// A ring of [`Self::recent_length`] f32 rows of `rms(v)`.
    pub recent: BufferId,
}

impl NgramAdd {
    pub fn recent_length(&self) -> u32 {
        (self.taps - 1) * self.dilation + MAX_WINDOW
    }
}

/// Copies the rows that [`crate::abi::Control`] names out of the `rows` that a chunk can leave in `input`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pick {
    pub input: BufferId,
    pub rows: u32,
    pub output: Residual,
}

/// Leaves an [`crate::abi::Shortlist`] for each row of f32 `[T][vocabulary]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortlist {
    pub logits: BufferId,
    pub vocabulary: u32,
    pub output: BufferId,
}

/// Rows in the ring of residuals that a draft block reads.
pub const HIDDEN_RING_LENGTH: u32 = 1 + MAX_WINDOW;

/// The draft block's residual: stream `c` is `matrix` times `rms(embedding)` followed by `rms(h[c])`, where `h` is
/// the residual of the position before, and zero at position 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DraftInput {
    pub history: BufferId,
    pub table: Matrix,
    pub epsilon: f32,
    /// `[width]` and `[streams][width]`.
    pub embedding_gain: BufferId,
    pub hidden_gain: BufferId,
    /// The ring that [`KeepHidden`] fills, which gives the first token's `h`.
    pub recent: BufferId,
    /// This run's final residual, which gives the other tokens' `h`. Absent in a program of one token.
    pub hidden: Option<BufferId>,
    pub matrix: Matrix,
    pub output: Residual,
}

/// Stores the residual in a ring of [`HIDDEN_RING_LENGTH`] rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeepHidden {
    pub input: Residual,
    pub recent: BufferId,
}
