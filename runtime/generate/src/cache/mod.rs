//! The memory of conversations: the sequences of running requests, and the prefix cache of earlier ones.
//!
//! Either is a recurrent state and a list of [pages](pages) of KV entries. A sequence is *active* while it has a state
//! slot and a range of the pool. One that must make way is paused: its state is swapped out, and its pages move only as
//! far as they are overwritten. So a short request in the middle of a long one moves one page out and back.
//!
//! Snapshots are evicted when room runs out. A sequence never is: [admission] sees to it that there is room for all.

mod admission;
mod pages;
mod ranges;
mod snapshots;
mod space;

use crate::{Capacities, Fault, Model, RequestId};
use admission::Claim;
use pages::{PageId, Pages};
pub(crate) use snapshots::{SnapshotKind, common_prefix};
use snapshots::{Snapshots, State};
use std::collections::BTreeMap;

struct Sequence {
    /// Read and kept.
    tokens: Vec<u32>,
    /// For those, and for as many more as it has been granted.
    pages: Vec<PageId>,
    most_pages: usize,
    /// In a slot or swapped out, never both.
    state: State,
    /// The first frame of its range.
    base: Option<usize>,
    /// How many of its pages are in place there.
    claimed: usize,
    last_active: u64,
}

/// How a sequence ended, which says how far its state can be trusted.
pub(crate) enum Ending {
    Finite,
    /// Within its prompt, before there were any logits.
    Unknown,
    NonFinite,
}

pub(crate) struct Cache {
    capacities: Capacities,
    pages: Pages,
    snapshots: Snapshots,
    sequences: BTreeMap<RequestId, Sequence>,
    /// Offsets that are set aside for the states of sequences that will be paused.
    spare_states: Vec<u64>,
    activations: u64,
}

impl Cache {
    pub fn new(model: &dyn Model) -> Self {
        let capacities = model.capacities();
        Self {
            capacities,
            pages: Pages::new(model),
            snapshots: Snapshots::new(capacities.state_bytes),
            sequences: BTreeMap::new(),
            spare_states: Vec::new(),
            activations: 0,
        }
    }

    /// How many of a prompt's tokens need not be read. The last always must, for its logits.
    pub fn cached(&self, prompt: &[u32]) -> usize {
        self.snapshots.find(&prompt[..prompt.len() - 1], &self.pages).position
    }

    /// Starts a sequence for which [there is room](Self::has_room_for), as far into its prompt as it can go without
    /// reading. Returns how far the prompt agrees with anything remembered, or `None` if it must wait after all.
    pub fn admit(
        &mut self,
        model: &mut dyn Model,
        id: RequestId,
        prompt: &[u32],
        most: usize,
    ) -> Result<Option<u32>, Fault> {
        self.snapshots.count_request(&prompt[..self.cached(prompt)]);
        if !self.reserve_states(self.sequences.len() + 1) {
            self.reserve_states(self.sequences.len());
            return Ok(None);
        }
        let hit = self.snapshots.find(&prompt[..prompt.len() - 1], &self.pages);
        let (tokens, saved, matched) = (&prompt[..hit.position], hit.state, hit.matched);
        let mut pages = self.pages.share(hit.pages);
        pages.resize_with(self.pages.count(prompt.len()), || self.pages.create());
        let slot = saved.slot.map_or_else(|| self.free_a_slot(model, &[]), Ok)?;
        match saved.slot {
            Some(_) => {}
            None if tokens.is_empty() => model.reset(slot)?,
            None => model.resume(slot, tokens, saved.offset.unwrap_or_default())?,
        }
        self.snapshots.give_up_slot(slot, &mut self.pages);
        let sequence = Sequence {
            tokens: tokens.into(),
            pages,
            most_pages: self.pages.count(most),
            state: State { slot: Some(slot), offset: None },
            base: None,
            claimed: 0,
            last_active: self.activations,
        };
        self.sequences.insert(id, sequence);
        Ok(Some(matched as u32))
    }

    /// Grants the sequence the positions below `end`, unless that could leave another unable to finish.
    /// Returns up to where it has them.
    pub fn grow(&mut self, id: RequestId, end: u32) -> u32 {
        let (wanted, sequence) = (self.pages.count(end as usize), &self.sequences[&id]);
        if wanted > sequence.pages.len() && self.is_safe(Some(id), Claim { held: wanted, most: sequence.most_pages }) {
            let added: Vec<_> = (sequence.pages.len()..wanted).map(|_| self.pages.create()).collect();
            self.sequence(id).pages.extend(added);
            if self.sequences[&id].base.is_some_and(|base| !self.fits_at(id, base)) {
                self.unplace(id);
            }
        }
        end.min(self.sequences[&id].pages.len() as u32 * self.pages.positions)
    }

    /// Gives each of these a slot and a range. They must be no more than the slots, and [fit the pool](Self::pool_holds).
    pub fn activate(&mut self, model: &mut dyn Model, ids: &[RequestId]) -> Result<(), Fault> {
        self.activations += 1;
        for &id in ids {
            self.sequence(id).last_active = self.activations;
            let Some(offset) = self.sequences[&id].state.offset else { continue };
            let slot = self.free_a_slot(model, ids)?;
            self.snapshots.give_up_slot(slot, &mut self.pages);
            model.resume(slot, &self.sequences[&id].tokens, offset)?;
            self.sequence(id).state = State { slot: Some(slot), offset: None };
            self.spare_states.push(offset);
            self.reserve_states(self.sequences.len());
        }
        self.place(ids);
        Ok(())
    }

    /// Of an active sequence.
    pub fn slot(&self, id: RequestId) -> u32 {
        self.sequences[&id].state.slot.expect("it is active")
    }

    pub fn position(&self, id: RequestId) -> u32 {
        self.sequences[&id].tokens.len() as u32
    }

    /// Notes tokens that the model has read and kept.
    pub fn extend(&mut self, id: RequestId, tokens: &[u32]) {
        let sequence = self.sequences.get_mut(&id).expect("it has been admitted");
        let (start, size) = (sequence.tokens.len(), self.pages.positions as usize);
        sequence.tokens.extend(tokens);
        for index in start / size..sequence.tokens.len().div_ceil(size) {
            let filled = (sequence.tokens.len() - index * size).min(size);
            self.pages.fill(sequence.pages[index], sequence.base.expect("it is active") + index, filled as u32);
        }
    }

    /// Remembers where an active sequence is now, or was after any token of the decode step that has just run.
    pub fn snapshot(
        &mut self,
        model: &mut dyn Model,
        id: RequestId,
        position: u32,
        kind: SnapshotKind,
    ) -> Result<(), Fault> {
        self.snapshots.add(model, &mut self.pages, (&self.sequences[&id], position as usize), kind, false)
    }

    /// Frees all that the sequence has, or leaves it to the prefix cache.
    pub fn end(&mut self, model: &mut dyn Model, id: RequestId, ending: Ending) -> Result<(), Fault> {
        self.unplace(id);
        let sequence = self.sequences.remove(&id).expect("it has been admitted");
        self.reserve_states(self.sequences.len());
        match ending {
            // It has just run, so its state is in a slot, which the next sequence overwrites.
            Ending::NonFinite => self.snapshots.distrust(&sequence.tokens, &mut self.pages),
            _ => self.snapshots.add(
                model,
                &mut self.pages,
                (&sequence, sequence.tokens.len()),
                SnapshotKind::Turn,
                true,
            )?,
        }
        if matches!(ending, Ending::Finite) {
            self.snapshots.confirm(&sequence.tokens, &mut self.pages);
        }
        self.pages.release(&sequence.pages);
        Ok(())
    }

    /// The positions of the pool that active sequences have.
    pub fn pool_used(&self) -> u32 {
        let placed = self.sequences.values().filter(|sequence| sequence.base.is_some());
        let pages: usize = placed.map(|sequence| sequence.pages.len()).sum();
        (pages as u32 * self.pages.positions).min(self.capacities.pool)
    }

    /// The sequences that have no slot.
    pub fn paused(&self) -> usize {
        self.sequences.values().filter(|sequence| sequence.state.slot.is_none()).count()
    }

    /// Takes an idle slot if there is one, and otherwise pauses a sequence that is not `wanted`.
    fn free_a_slot(&mut self, model: &mut dyn Model, wanted: &[RequestId]) -> Result<u32, Fault> {
        let is_idle = |&slot: &u32| self.sequences.values().all(|sequence| sequence.state.slot != Some(slot));
        let idle = (0..self.capacities.sequences).filter(is_idle).min_by_key(|&slot| self.snapshots.loss_with(slot));
        if let Some(slot) = idle {
            return Ok(slot);
        }
        let others = self.sequences.iter().filter(|(id, other)| other.state.slot.is_some() && !wanted.contains(id));
        let id = self.least_recent(others.map(|(&id, _)| id)).expect("no more are wanted than there are slots");
        let (slot, offset) = (self.slot(id), self.spare_states.pop().expect("admission has set one aside"));
        if self.capacities.state_bytes > 0 {
            model.save_state(slot, offset)?;
        }
        self.unplace(id);
        self.sequence(id).state = State { slot: None, offset: Some(offset) };
        Ok(slot)
    }

    fn least_recent(&self, ids: impl Iterator<Item = RequestId>) -> Option<RequestId> {
        ids.min_by_key(|id| self.sequences[id].last_active)
    }

    fn sequence(&mut self, id: RequestId) -> &mut Sequence {
        self.sequences.get_mut(&id).expect("it has been admitted")
    }
}
