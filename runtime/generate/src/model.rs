//! What generation needs from a running model.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use strata_image::Image;
use strata_plan::abi::TopK;

/// A failure of the model, its device or its files. Nothing is run after one, and the process ends with its exit code.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Fault(#[from] pub strata_command::Error);

impl Fault {
    /// One that ends the process with exit code 5.
    pub fn new(message: impl Into<String>) -> Self {
        Self(strata_command::Error::Fault(message.into()))
    }
}

/// What a plan offers. It never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacities {
    /// The most positions of any one sequence.
    pub context: u32,
    /// State slots, and so the sequences that the model holds at a time. If 1, that sequence's base is always 0.
    pub sequences: u32,
    /// Positions in the KV pool, which all sequences share. At least `context`.
    pub pool: u32,
    /// A multiple of the positions that any KV entry spans. Bases are multiples of it.
    pub alignment: u32,
    /// Logits in a row.
    pub vocabulary: u32,
    /// The most tokens for [`Model::prefill`].
    pub chunk: u32,
    /// The most tokens in one decode step, of all sequences together. There may be more sequences than rows.
    pub rows: u32,
    /// The most tokens of one sequence in one decode step. At most `rows`.
    pub rows_per_sequence: u32,
    /// Whether [`Model::draft`] may be called.
    pub drafts: bool,
    /// What [`Model::save_state`] writes. If 0, the model can resume at any position whose KV entries it holds.
    pub state_bytes: u64,
    /// The size of the conversations buffer, into which all offsets point.
    pub conversation_bytes: u64,
}

/// The rows of one sequence in a decode step.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub sequence: u32,
    pub tokens: &'a [u32],
}

/// Figures for people and for monitoring.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    pub memory: Vec<MemoryUse>,
    /// Routed experts found on the GPU, and those asked for. `None` if the plan never has to fetch one.
    pub expert_hits: Option<(u64, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryUse {
    /// `host`, `gpu0`.
    pub place: String,
    pub planned_bytes: u64,
    /// As the system or the driver reports it, if it does.
    pub used_bytes: Option<u64>,
}

/// How long there has been no request.
#[derive(Clone, Copy, Debug)]
pub enum Idle {
    /// The last has just ended, and another like it may follow at once.
    Briefly,
    Lastingly,
}

/// Several sequences of tokens in one model. A `sequence` is the number of a state slot.
///
/// A sequence is *state*, which is valid for one position only, and *KV entries*, which belong to positions. Its slot
/// holds the state, the position, the tokens so far and a *base*. Its entries lie in the pool, those of position `p` at
/// `base + p`. All slots start at position 0 and base 0.
///
/// The caller owns the pool. When a sequence runs, the entries below its position must be in place, what it writes must
/// lie within the pool, and no other sequence of that step may use the same part. In between, the caller may move,
/// overwrite and restore them as it likes. A run changes only the state of its own sequences and the entries that its
/// own positions complete, and never reads an entry past those. Offsets are multiples of 256.
pub trait Model {
    fn capacities(&self) -> Capacities;

    /// How many tokens have been read and kept.
    fn position(&self, sequence: u32) -> u32;

    /// Says where the sequence's KV entries lie from now on. It moves none, and outlasts a reset or a resume.
    fn set_base(&mut self, sequence: u32, base: u32) -> Result<(), Fault>;

    /// Goes to position 0 and clears the state.
    fn reset(&mut self, sequence: u32) -> Result<(), Fault>;

    /// Gives the images whose [rows](strata_image::Tile::tokens) may be among the tokens of the next runs, in place of
    /// those given before. A tile is encoded when a run reaches it. Only a model with an image encoder is given any.
    fn set_images(&mut self, _images: &[Arc<Image>]) {}

    /// Reads one chunk of a prompt for good. No row's logits are valid afterwards.
    fn prefill(&mut self, sequence: u32, tokens: &[u32]) -> Result<(), Fault>;

    /// Up to so many decode steps read a stretch of prompt sooner than one chunk does.
    fn steps_per_chunk(&self) -> u32 {
        3
    }

    /// A hint that these tokens will be read after the next run.
    fn expect(&mut self, _tokens: &[u32]) {}

    /// One decode step. Each segment's sequence reads its tokens and moves past them all. No segment is empty and no
    /// sequence comes twice, but they come in any order. Every token leaves logits and their top k in a row, and rows
    /// count up through the segments.
    ///
    /// Logits that are not finite are no fault, and harm no other sequence: see [`TopK::log_sum_exp`].
    fn decode(&mut self, segments: &[Segment]) -> Result<(), Fault>;

    /// A decode step of one sequence.
    fn decode_one(&mut self, sequence: u32, tokens: &[u32]) -> Result<(), Fault> {
        self.decode(&[Segment { sequence, tokens }])
    }

    /// Takes back all but the first `count` of a sequence's tokens in the decode step that has just run, and keeps at
    /// least one. It must come before any other run, save or copy.
    fn keep(&mut self, sequence: u32, count: u32);

    fn top_k(&self, row: u32) -> TopK;

    /// Copies a whole row into `out`, which is as long as the vocabulary.
    fn logits(&mut self, row: u32, out: &mut [f32]) -> Result<(), Fault>;

    /// Runs the draft block on `token` at `position + ahead`, and overwrites row 0 with its guess at the next token.
    /// `ahead` counts up from 0 within one draft, and no other run comes in between. The position stays. The
    /// sequence's last run may be long ago, with other sequences' runs or a resume since.
    fn draft(&mut self, sequence: u32, token: u32, ahead: u32) -> Result<(), Fault>;

    /// The bytes that a range of the pool takes: of every buffer, entries `start / span .. end / span`.
    fn kv_bytes(&self, range: Range<u32>) -> u64;

    /// Copies a range of the pool to another place in it. Both start at multiples of the alignment, and they do not
    /// overlap. This works in a plan for one sequence too.
    fn copy_kv(&mut self, from: Range<u32>, to: u32) -> Result<(), Fault>;

    /// Copies a range of the pool, which starts at a multiple of the alignment, to the conversations buffer.
    fn save_kv(&mut self, range: Range<u32>, offset: u64) -> Result<(), Fault>;

    /// Undoes a [`Self::save_kv`] of a range of the same length, which may have been elsewhere in the pool.
    fn load_kv(&mut self, range: Range<u32>, offset: u64) -> Result<(), Fault>;

    /// After a decode step, it serves for the position after any of the tokens that were kept.
    fn save_state(&mut self, sequence: u32, offset: u64) -> Result<(), Fault>;

    /// Goes to the end of `tokens`, with the state that was saved there, from this slot or from another. The KV entries
    /// need not be in place yet. `offset` means nothing to a model without state.
    fn resume(&mut self, sequence: u32, tokens: &[u32], offset: u64) -> Result<(), Fault>;

    /// No request is open, so work that was put off holds nobody up.
    fn idle(&mut self, _idle: Idle) -> Result<(), Fault> {
        Ok(())
    }

    /// Called about once a second, and whenever a request has ended.
    fn gauges(&mut self) -> Gauges;

    /// The clock by which runs are timed and turns are shared out. A simulated model has its own.
    fn now(&self) -> Instant {
        Instant::now()
    }
}
