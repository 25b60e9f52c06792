//! Who runs next. Prompts and answers share the time equally while there are both.
//!
//! Every switch costs something: a state is swapped, and on an offloaded plan part of the expert cache is refilled.
//! So turns are slices of time, and not single steps.

use std::time::Duration;

/// How long an answer keeps its slot while others need one.
const SLICE: Duration = Duration::from_secs(2);
/// A new answer goes ahead of those that have waited for less than this.
const HEAD_START: Duration = Duration::from_secs(8);
/// What decoding is owed at least when an answer begins, so that a short one ends before a long prompt goes on.
const FIRST_SLICE: Duration = Duration::from_secs(1);
/// Prefill goes on for this long before it gives way to decoding, or for one chunk if that takes longer.
const PREFILL_SLICE: Duration = Duration::from_millis(250);
/// Later prompts may overtake one until this many times its own length have been read.
const PATIENCE: u64 = 4;

#[derive(Default)]
pub(super) struct Turns {
    /// The clocks of prompts and of answers: the tokens read, and the time spent on decoding.
    read: u64,
    decoded: Duration,
    /// The time that prefill has taken from answers, and that they have yet to get back.
    owed: Duration,
    is_reading: bool,
}

/// An answer's place in the line. The lowest go first.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub place: Duration,
    used: Duration,
    /// When it last had rows, for plans with fewer rows than slots.
    pub stepped: Duration,
}

impl Turns {
    /// The prompt with the earliest deadline is read first. That favours short ones, and starves none.
    pub fn deadline(&self, unread: usize) -> u64 {
        self.read + PATIENCE * unread as u64
    }

    /// Whether a prompt goes before answers that could run. A short one may borrow time.
    pub fn prefers_prefill(&self, is_short: bool) -> bool {
        self.owed.is_zero() || (self.is_reading && self.owed < PREFILL_SLICE) || (is_short && self.owed < SLICE)
    }

    pub fn count_prefill(&mut self, tokens: u32, took: Duration) {
        self.read += u64::from(tokens);
        (self.owed, self.is_reading) = (self.owed + took, true);
    }

    /// No answer can run, so none is kept waiting.
    pub fn forgive(&mut self) {
        self.owed = Duration::ZERO;
    }

    /// Unless it is an interruption, further prompts follow at once and fill the other slots.
    pub fn begin_answer(&mut self, is_interruption: bool) -> Turn {
        if is_interruption {
            self.owed = self.owed.max(FIRST_SLICE);
        }
        Turn { place: self.decoded, used: Duration::ZERO, stepped: Duration::ZERO }
    }

    /// Takes the turns of the answers that had rows in the step.
    pub fn count_decode<'a>(&mut self, took: Duration, turns: impl Iterator<Item = &'a mut Turn>) {
        self.decoded += took;
        (self.owed, self.is_reading) = (self.owed.saturating_sub(took), false);
        for turn in turns {
            (turn.used, turn.stepped) = (turn.used + took, self.decoded);
            if turn.used >= SLICE {
                (turn.place, turn.used) = (self.decoded + HEAD_START, Duration::ZERO);
            }
        }
    }
}
