//! What generation needs from a running model.

use std::ops::Range;
use strata_plan::abi::Shortlist;

/// A failure of the model or its device. Nothing is run after one, and the process ends with exit code 5.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub String);

/// What a plan offers. It never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacities {
    pub context: u32,
    /// Logits in a row.
    pub vocabulary: u32,
    /// The most tokens for [`Model::feed`].
    pub chunk: u32,
    /// The most tokens for [`Model::window`].
    pub window: u32,
    /// Whether [`Model::draft`] may be called.
    pub drafts: bool,
    /// What [`Model::save_state`] writes. If 0, the model can resume at any position whose records it holds.
    pub state_bytes: u64,
    /// The size of the conversations buffer, into which all offsets point.
    pub conversation_bytes: u64,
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

/// One sequence of tokens in one model.
///
/// A conversation is *records*, which belong to positions, and *state*, which is valid for one position only.
/// Only [`Self::feed`], [`Self::window`], [`Self::draft`] and [`Self::load_records`] change records, and only those
/// that their own positions complete: the rest outlive a reset or a resume. Offsets are multiples of 256.
pub trait Model {
    fn capacities(&self) -> Capacities;

    /// How many tokens have been read and kept.
    fn position(&self) -> u32;

    /// Goes to position 0 and clears the state.
    fn reset(&mut self) -> Result<(), Fault>;

    /// Reads one chunk of a prompt for good, and leaves no logits.
    fn feed(&mut self, tokens: &[u32]) -> Result<(), Fault>;

    /// Reads a few tokens, moves past them all, and leaves logits and a shortlist in a row for each.
    fn window(&mut self, tokens: &[u32]) -> Result<(), Fault>;

    /// Takes back all but the first `count` tokens of the window that has just run.
    fn keep(&mut self, count: u32);

    fn shortlist(&self, row: u32) -> Shortlist;

    /// Copies a whole row into `out`, which is as long as the vocabulary.
    fn logits(&mut self, row: u32, out: &mut [f32]) -> Result<(), Fault>;

    /// Runs the draft block on `token` at `position() + ahead`, and leaves its guess at the next token in row 0.
    /// `ahead` counts up from 0 within one draft. The position stays.
    fn draft(&mut self, token: u32, ahead: u32) -> Result<(), Fault>;

    /// The bytes that the records of a range take: of every buffer, records `start / span .. end / span`.
    fn record_bytes(&self, positions: Range<u32>) -> u64;

    fn save_records(&mut self, positions: Range<u32>, offset: u64) -> Result<(), Fault>;

    /// Undoes a [`Self::save_records`] of the same range.
    fn load_records(&mut self, positions: Range<u32>, offset: u64) -> Result<(), Fault>;

    fn save_state(&mut self, offset: u64) -> Result<(), Fault>;

    /// Goes to the end of `tokens`, whose records are in place, with the state that was saved there.
    /// `offset` means nothing to a model without state.
    fn resume(&mut self, tokens: &[u32], offset: u64) -> Result<(), Fault>;

    /// Called between requests and about once a second during one.
    fn gauges(&mut self) -> Gauges;
}
