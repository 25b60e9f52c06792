//! The prefix cache: the points from which a prompt can resume, and which to evict first.

use super::pages::{PageId, Pages};
use crate::{Fault, Model};

const MAX_SNAPSHOTS: usize = 48;

/// Why a snapshot was taken, which says how likely it is to be used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SnapshotKind {
    /// In the middle of a long prompt.
    Interval,
    /// Between two messages, or where a request ended.
    Turn,
    /// Where other conversations are likely to branch off, such as after the first turn.
    Shared,
}

/// Where a state is: in a slot, at an offset of the conversations buffer, or both.
#[derive(Clone, Copy, Default)]
pub(super) struct State {
    pub slot: Option<u32>,
    pub offset: Option<u64>,
}

struct Snapshot {
    id: u64,
    tokens: Vec<u32>,
    pages: Vec<PageId>,
    state: State,
    kind: SnapshotKind,
    /// A request has gone through it and ended with finite logits. Prefill chunks leave none to look at.
    confirmed: bool,
    /// The number of the last request that made or used it.
    used: u64,
    /// How many of its tokens each other snapshot could stand in for.
    fallbacks: Vec<(u64, usize)>,
}

impl Snapshot {
    /// The tokens that would have to be read again without it.
    fn gain(&self) -> usize {
        self.tokens.len() - self.fallbacks.iter().map(|&(_, tokens)| tokens).max().unwrap_or(0)
    }
}

/// What the cache has for a prompt.
#[derive(Default)]
pub(super) struct Hit<'a> {
    pub position: usize,
    pub pages: &'a [PageId],
    pub state: State,
    /// How far the prompt agrees with any snapshot.
    pub matched: usize,
}

pub(super) struct Snapshots {
    state_bytes: u64,
    all: Vec<Snapshot>,
    last_id: u64,
    requests: u64,
}

impl Snapshots {
    pub fn new(state_bytes: u64) -> Self {
        Self { state_bytes, all: Vec::new(), last_id: 0, requests: 0 }
    }

    pub fn find(&self, tokens: &[u32], pages: &Pages) -> Hit<'_> {
        let mut hit = Hit::default();
        for snapshot in &self.all {
            let common = common_prefix(&snapshot.tokens, tokens);
            let (position, matched) = (self.reach(snapshot, common), hit.matched.max(common));
            if position > hit.position {
                let slot = snapshot.state.slot.filter(|_| position == snapshot.tokens.len());
                let state = State { slot, ..snapshot.state };
                hit = Hit { position, pages: &snapshot.pages[..pages.count(position)], state, matched };
            }
            hit.matched = matched;
        }
        hit
    }

    /// Counts a request, as a use of the snapshot of exactly these tokens.
    pub fn count_request(&mut self, tokens: &[u32]) {
        self.requests += 1;
        if let Some(snapshot) = self.all.iter_mut().find(|snapshot| snapshot.tokens == tokens) {
            (snapshot.used, snapshot.kind) = (self.requests, snapshot.kind.max(SnapshotKind::Turn));
        }
    }

    /// Remembers a sequence up to `position`, if there is room or something less useful to evict.
    ///
    /// A sequence that has ended `leaves` its state to the snapshot, wherever it is. One in a slot then serves until
    /// the slot is needed, even without room for a copy.
    pub fn add(
        &mut self,
        model: &mut dyn Model,
        pages: &mut Pages,
        (sequence, position): (&super::Sequence, usize),
        kind: SnapshotKind,
        leaves: bool,
    ) -> Result<(), Fault> {
        self.last_id += 1;
        let tokens = &sequence.tokens[..position];
        let common: Vec<_> = self.all.iter().map(|other| (other.id, common_prefix(&other.tokens, tokens))).collect();
        let fallbacks = self.all.iter().zip(&common).map(|(other, &(id, common))| (id, self.reach(other, common)));
        let mut new = Snapshot {
            id: self.last_id,
            tokens: tokens.into(),
            pages: Vec::new(),
            state: if leaves { sequence.state } else { State::default() },
            kind,
            confirmed: false,
            used: self.requests,
            fallbacks: fallbacks.collect(),
        };
        if new.gain() == 0 {
            new.state.offset.inspect(|&offset| pages.space.release(offset, self.state_bytes));
            return Ok(());
        }
        if let Some(slot) = sequence.state.slot {
            new.state.offset = self.make_room_for(&new, pages);
            match new.state.offset {
                Some(offset) if self.state_bytes > 0 => model.save_state(slot, offset)?,
                None if !leaves => return Ok(()),
                _ => {}
            }
        } else if self.all.len() >= MAX_SNAPSHOTS {
            self.evict(pages);
        }
        new.pages = pages.share(&sequence.pages[..pages.count(new.tokens.len())]);
        new.fallbacks.retain(|&(id, _)| self.all.iter().any(|other| other.id == id));
        for (id, common) in common {
            let reach = self.reach(&new, common);
            self.all.iter_mut().filter(|other| other.id == id).for_each(|other| other.fallbacks.push((new.id, reach)));
        }
        self.all.push(new);
        Ok(())
    }

    /// Notes that these tokens gave finite logits, so the snapshots on the way there are sound.
    pub fn confirm(&mut self, tokens: &[u32], pages: &mut Pages) {
        for snapshot in self.all.iter_mut().filter(|snapshot| !snapshot.confirmed) {
            snapshot.confirmed = tokens.starts_with(&snapshot.tokens);
        }
        while let Some(redundant) = self.all.iter().position(|snapshot| snapshot.gain() == 0) {
            self.remove(redundant, pages);
        }
    }

    /// Drops each snapshot that may be spoilt, since these tokens gave logits that were not finite: the request's own,
    /// and any unconfirmed one that it could have resumed from.
    pub fn distrust(&mut self, tokens: &[u32], pages: &mut Pages) {
        for index in (0..self.all.len()).rev() {
            let snapshot = &self.all[index];
            if !snapshot.confirmed && self.reach(snapshot, common_prefix(&snapshot.tokens, tokens)) > 0 {
                self.remove(index, pages);
            }
        }
    }

    /// Orders idle slots by what would be lost with their state.
    pub fn loss_with(&self, slot: u32) -> Option<(bool, u64)> {
        let snapshot = self.all.iter().find(|snapshot| snapshot.state.slot == Some(slot))?;
        Some((snapshot.state.offset.is_none(), snapshot.used))
    }

    /// The slot's state is about to change.
    pub fn give_up_slot(&mut self, slot: u32, pages: &mut Pages) {
        let Some(index) = self.all.iter().position(|snapshot| snapshot.state.slot == Some(slot)) else { return };
        self.all[index].state.slot = None;
        if self.all[index].state.offset.is_none() {
            self.remove(index, pages);
        }
    }

    /// Drops the least useful snapshot, if there is any.
    pub fn evict(&mut self, pages: &mut Pages) -> bool {
        self.least_useful(|_| true).inspect(|&index| self.remove(index, pages)).is_some()
    }

    /// How much of a sequence a snapshot can supply, given how far they agree. State cannot be rewound.
    fn reach(&self, snapshot: &Snapshot, common: usize) -> usize {
        if self.state_bytes == 0 || common == snapshot.tokens.len() { common } else { 0 }
    }

    fn make_room_for(&mut self, new: &Snapshot, pages: &mut Pages) -> Option<u64> {
        loop {
            if self.all.len() < MAX_SNAPSHOTS {
                if let Some(offset) = pages.space.take_state(self.state_bytes) {
                    return Some(offset);
                }
                if pages.discard_a_swapped_copy() {
                    continue;
                }
            }
            // One whose state is only in a slot takes no room from this one.
            let index = self.least_useful(|snapshot| snapshot.state.offset.is_some())?;
            let victim = &self.all[index];
            let is_a_whole_conversation =
                2 * victim.gain() > victim.tokens.len() && !new.tokens.starts_with(&victim.tokens);
            if is_a_whole_conversation && self.score(victim) > self.score(new) {
                return None;
            }
            self.remove(index, pages);
        }
    }

    /// The lowest is evicted first. Going by work saved and not by age alone keeps a long conversation safe from many
    /// short ones. The further a conversation has moved on from a snapshot, the less likely it is to come back.
    fn score(&self, snapshot: &Snapshot) -> f64 {
        let as_fallback = (snapshot.id, snapshot.tokens.len());
        let later = self.all.iter().filter(|other| other.fallbacks.contains(&as_fallback)).count();
        let odds = match snapshot.kind {
            SnapshotKind::Interval => 16 * (1 + later).pow(2),
            SnapshotKind::Turn => (1 + later).pow(2),
            SnapshotKind::Shared => 1,
        };
        snapshot.gain() as f64 / odds as f64 / (1 + self.requests - snapshot.used) as f64
    }

    fn least_useful(&self, is_candidate: impl Fn(&Snapshot) -> bool) -> Option<usize> {
        let candidates = self.all.iter().enumerate().filter(|(_, snapshot)| is_candidate(snapshot));
        let scores = candidates.map(|(index, snapshot)| (index, self.score(snapshot)));
        scores.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
    }

    fn remove(&mut self, index: usize, pages: &mut Pages) {
        let gone = self.all.remove(index);
        gone.state.offset.inspect(|&offset| pages.space.release(offset, self.state_bytes));
        pages.release(&gone.pages);
        for snapshot in &mut self.all {
            snapshot.fallbacks.retain(|&(id, _)| id != gone.id);
        }
    }
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    const STRIDE: usize = 256;
    let equal_blocks = a.chunks_exact(STRIDE).zip(b.chunks_exact(STRIDE)).take_while(|(a, b)| a == b).count();
    let start = equal_blocks * STRIDE;
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}
