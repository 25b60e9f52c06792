//! The points from which a prompt can resume, and what each is worth.

pub(super) type Id = u64;

/// Why a snapshot was taken, which says how likely it is to be used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mark {
    /// In the middle of a long prompt.
    Interval,
    /// Between two messages, or where a request ended.
    Turn,
    /// After the first turn, which other conversations may share.
    Opening,
}

pub(super) struct Snapshot {
    pub id: Id,
    pub tokens: Vec<u32>,
    /// The identity of each page of its records.
    pub pages: Vec<Id>,
    pub state_offset: u64,
    pub mark: Mark,
    /// The number of the last request that made or used it.
    pub used: u64,
    /// How many of its tokens each other snapshot could stand in for.
    pub fallbacks: Vec<(Id, usize)>,
}

impl Snapshot {
    /// The tokens that would have to be read again without it.
    pub fn gain(&self) -> usize {
        self.tokens.len() - self.fallbacks.iter().map(|&(_, tokens)| tokens).max().unwrap_or(0)
    }

    /// Going by work saved and not by age alone keeps a long conversation safe from many short ones.
    /// The further a conversation has moved on from a snapshot, the less likely it is to come back.
    pub fn worth(&self, now: u64, all: &[Self]) -> f64 {
        let later = all.iter().filter(|other| other.fallbacks.contains(&(self.id, self.tokens.len()))).count();
        let odds = match self.mark {
            Mark::Interval => 16 * (1 + later).pow(2),
            Mark::Turn => (1 + later).pow(2),
            Mark::Opening => 1,
        };
        self.gain() as f64 / odds as f64 / (1 + now - self.used) as f64
    }
}

pub(super) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    const STRIDE: usize = 256;
    let equal_blocks = a.chunks_exact(STRIDE).zip(b.chunks_exact(STRIDE)).take_while(|(a, b)| a == b).count();
    let start = equal_blocks * STRIDE;
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}
