//! Attention over a KV cache, with its indexer and its paging.

use super::parts::*;
use crate::abi::MAX_ROLLBACK;
use crate::operands::{List, Operands};
use crate::{BufferId, Element, Mode, Size};
use Element::{F16, F32};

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
