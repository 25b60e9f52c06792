//! Notices an answer that has fallen into repeating one token, or one short cycle of them.

const LONGEST_CYCLE: usize = 64;

/// The tokens that a repetition may span. Files are more repetitive than prose, and half of one is of no use, so a
/// call's arguments get longer.
fn patience(period: usize, in_call: bool) -> usize {
    match (period, in_call) {
        (1, false) => 256,
        (1, true) => 1024,
        (_, false) => (16 * period).max(512),
        (_, true) => 16_384,
    }
}

/// For each period, how many of the last tokens equal the one that far before.
pub(crate) struct LoopGuard([usize; LONGEST_CYCLE]);

impl LoopGuard {
    pub fn new() -> Self {
        Self([0; LONGEST_CYCLE])
    }

    /// Takes the answer after each of its tokens, and returns the period of a cycle that has gone on too long.
    pub fn check(&mut self, answer: &[u32], in_call: bool) -> Option<u32> {
        let (last, before) = answer.split_last()?;
        for (run, earlier) in self.0.iter_mut().zip(before.iter().rev()) {
            *run = if earlier == last { *run + 1 } else { 0 };
        }
        let mut periods = (1..).zip(self.0);
        periods.find(|&(period, run)| period + run >= patience(period, in_call)).map(|(period, _)| period as u32)
    }
}
