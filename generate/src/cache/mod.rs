//! Remembers conversations, so that a prompt is read only from where it is new.
//!
//! A snapshot is a copy of the recurrent state and a list of *pages*: the records of equal stretches of positions.
//! A page only ever grows at its end, so snapshots of one conversation share their pages. It stays in the model until
//! something is about to overwrite it, and only then is it parked in the conversations buffer. So a short request
//! between two turns of a long conversation moves one page out and back, not the whole conversation.

mod snapshots;
mod space;

use crate::{Fault, Model};
pub(crate) use snapshots::Mark;
use snapshots::{Id, Snapshot, common_prefix};
use space::{End, Space};
use std::collections::BTreeMap;

const MAX_SNAPSHOTS: usize = 48;

struct Parked {
    index: usize,
    offset: u64,
    /// The position up to which it was saved.
    end: u32,
}

pub(crate) struct Cache {
    page_positions: u32,
    page_bytes: u64,
    state_bytes: u64,
    space: Space,
    snapshots: Vec<Snapshot>,
    parked: BTreeMap<Id, Parked>,
    /// The page that the model holds at each index.
    resident: Vec<Id>,
    /// The tokens that the model has read, and how many of the resident pages are theirs to write to.
    live: Vec<u32>,
    claimed: usize,
    /// The snapshot that is being resumed, and so cannot be given up.
    pinned: Option<Id>,
    last_id: Id,
    requests: u64,
}

impl Cache {
    pub fn new(model: &dyn Model) -> Self {
        let capacities = model.capacities();
        let page_positions = (capacities.context / 64).clamp(16, 1024).next_power_of_two();
        let starts = (0..capacities.context).step_by(page_positions as usize);
        let sizes = starts.map(|start| model.record_bytes(start..(start + page_positions).min(capacities.context)));
        let sizes: Vec<_> = sizes.collect();
        Self {
            page_positions,
            page_bytes: sizes.iter().copied().max().unwrap_or(0),
            state_bytes: capacities.state_bytes,
            space: Space::new(capacities.conversation_bytes),
            snapshots: Vec::new(),
            parked: BTreeMap::new(),
            resident: vec![0; sizes.len()],
            live: Vec::new(),
            claimed: 0,
            pinned: None,
            last_id: 0,
            requests: 0,
        }
    }

    /// Takes the model as far into the prompt as it can go without reading, leaving at least one token.
    /// Returns that position, and how far the prompt agrees with anything remembered.
    pub fn resume(&mut self, model: &mut dyn Model, prompt: &[u32]) -> Result<(u32, u32), Fault> {
        self.requests += 1;
        let prompt = &prompt[..prompt.len() - 1];
        let mut matched = common_prefix(&self.live, prompt);
        let live = if matched == self.live.len() { matched } else { 0 };
        let (mut position, mut best) = (0, None);
        for (index, snapshot) in self.snapshots.iter().enumerate() {
            let common = common_prefix(&snapshot.tokens, prompt);
            matched = matched.max(common);
            if self.reach(snapshot, common) > position {
                (position, best) = (self.reach(snapshot, common), Some(index));
            }
        }
        if let Some(snapshot) =
            best.map(|index| &mut self.snapshots[index]).filter(|best| best.tokens.len() == position)
        {
            (snapshot.used, snapshot.mark) = (self.requests, snapshot.mark.max(Mark::Turn));
        }
        match best {
            _ if live >= position.max(1) => {}
            Some(index) => self.restore(model, index, &prompt[..position])?,
            None => {
                model.reset()?;
                self.live.clear();
                self.claimed = 0;
            }
        }
        Ok((self.live.len() as u32, matched as u32))
    }

    /// Must come before anything writes the records of the positions below `end`.
    pub fn claim(&mut self, model: &mut dyn Model, end: u32) -> Result<(), Fault> {
        while self.claimed < end.div_ceil(self.page_positions) as usize {
            self.vacate(model, self.claimed)?;
            self.claimed += 1;
        }
        Ok(())
    }

    /// Notes tokens that the model has read and kept.
    pub fn extend(&mut self, tokens: &[u32]) {
        self.live.extend(tokens);
    }

    /// Remembers where the model is now, if there is room or something of less worth to give up.
    pub fn snapshot(&mut self, model: &mut dyn Model, mark: Mark) -> Result<(), Fault> {
        let common: Vec<_> =
            self.snapshots.iter().map(|other| (other.id, common_prefix(&other.tokens, &self.live))).collect();
        let fallbacks =
            self.snapshots.iter().zip(&common).map(|(other, &(id, common))| (id, self.reach(other, common)));
        let mut new = Snapshot {
            fallbacks: fallbacks.collect(),
            id: self.fresh_id(),
            tokens: self.live.clone(),
            pages: self.resident[..self.live.len().div_ceil(self.page_positions as usize)].into(),
            state_offset: 0,
            mark,
            used: self.requests,
        };
        if new.gain() == 0 {
            return Ok(());
        }
        let Some(offset) = self.make_room_for(&new) else { return Ok(()) };
        if self.state_bytes > 0 {
            model.save_state(offset)?;
        }
        new.state_offset = offset;
        new.fallbacks.retain(|&(id, _)| self.index_of(id).is_some());
        for (id, common) in common {
            if let Some(index) = self.index_of(id) {
                let reach = self.reach(&new, common);
                self.snapshots[index].fallbacks.push((new.id, reach));
            }
        }
        self.snapshots.push(new);
        while let Some(redundant) = self.snapshots.iter().position(|snapshot| snapshot.gain() == 0) {
            self.forget(redundant);
        }
        Ok(())
    }

    /// How much of a sequence a snapshot can supply, given how far they agree. State cannot be rewound.
    fn reach(&self, snapshot: &Snapshot, common: usize) -> usize {
        if self.state_bytes == 0 || common == snapshot.tokens.len() { common } else { 0 }
    }

    fn fresh_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    fn index_of(&self, id: Id) -> Option<usize> {
        self.snapshots.iter().position(|snapshot| snapshot.id == id)
    }

    fn restore(&mut self, model: &mut dyn Model, snapshot: usize, tokens: &[u32]) -> Result<(), Fault> {
        let Snapshot { id, ref pages, state_offset, .. } = self.snapshots[snapshot];
        let pages = pages[..tokens.len().div_ceil(self.page_positions as usize)].to_vec();
        self.pinned = Some(id);
        for (index, &page) in pages.iter().enumerate() {
            if self.resident[index] != page {
                self.vacate(model, index)?;
                let parked = &self.parked[&page];
                model.load_records(index as u32 * self.page_positions..parked.end, parked.offset)?;
                self.resident[index] = page;
            }
        }
        model.resume(tokens, state_offset)?;
        self.pinned = None;
        self.live = tokens.into();
        self.claimed = pages.len();

        let last = pages.len() - 1;
        if self.needed_end(last).is_some_and(|end| end as usize > tokens.len()) {
            // Another branch goes on within this page, so this one continues under a new identity.
            self.vacate(model, last)?;
        } else if !tokens.len().is_multiple_of(self.page_positions as usize) {
            self.discard_copy(pages[last]);
        }
        Ok(())
    }

    /// The position up to which snapshots depend on the resident page at `index`.
    fn needed_end(&self, index: usize) -> Option<u32> {
        let users = self.snapshots.iter().filter(|snapshot| snapshot.pages.get(index) == Some(&self.resident[index]));
        users.map(|snapshot| (snapshot.tokens.len() as u32).min((index as u32 + 1) * self.page_positions)).max()
    }

    /// Parks the resident page at `index` if it is needed, and starts a new one there.
    fn vacate(&mut self, model: &mut dyn Model, index: usize) -> Result<(), Fault> {
        let page = self.resident[index];
        while let Some(end) = self.needed_end(index) {
            if self.parked.get(&page).is_some_and(|parked| parked.end >= end) {
                break;
            }
            self.discard_copy(page);
            if let Some(offset) = self.space.take(self.page_bytes, End::Low) {
                model.save_records(index as u32 * self.page_positions..end, offset)?;
                self.parked.insert(page, Parked { index, offset, end });
            } else if !self.discard_a_spare_copy() {
                self.forget(self.least_worth().expect("a snapshot that is not pinned needs this page"));
            }
        }
        self.resident[index] = self.fresh_id();
        Ok(())
    }

    fn make_room_for(&mut self, new: &Snapshot) -> Option<u64> {
        loop {
            if self.snapshots.len() < MAX_SNAPSHOTS {
                if let Some(offset) = self.space.take(self.state_bytes, End::High) {
                    return Some(offset);
                }
                if self.discard_a_spare_copy() {
                    continue;
                }
            }
            let index = self.least_worth()?;
            let victim = &self.snapshots[index];
            let is_a_whole_conversation =
                2 * victim.gain() > victim.tokens.len() && !new.tokens.starts_with(&victim.tokens);
            if is_a_whole_conversation && self.worth(victim) > self.worth(new) {
                return None;
            }
            self.forget(index);
        }
    }

    fn worth(&self, snapshot: &Snapshot) -> f64 {
        snapshot.worth(self.requests, &self.snapshots)
    }

    fn least_worth(&self) -> Option<usize> {
        let candidates = self.snapshots.iter().enumerate().filter(|(_, snapshot)| Some(snapshot.id) != self.pinned);
        let worths = candidates.map(|(index, snapshot)| (index, self.worth(snapshot)));
        worths.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
    }

    fn forget(&mut self, index: usize) {
        let gone = self.snapshots.remove(index);
        self.space.release(gone.state_offset, self.state_bytes);
        for snapshot in &mut self.snapshots {
            snapshot.fallbacks.retain(|&(id, _)| id != gone.id);
        }
        for (index, page) in gone.pages.iter().enumerate() {
            if !self.snapshots.iter().any(|snapshot| snapshot.pages.get(index) == Some(page)) {
                self.discard_copy(*page);
            }
        }
    }

    /// Frees the parked copy of a page that the model also holds, if there is one.
    fn discard_a_spare_copy(&mut self) -> bool {
        let spare = self.parked.iter().find(|&(&page, parked)| self.resident[parked.index] == page);
        spare.map(|(&page, _)| page).inspect(|&page| self.discard_copy(page)).is_some()
    }

    fn discard_copy(&mut self, page: Id) {
        if let Some(parked) = self.parked.remove(&page) {
            self.space.release(parked.offset, self.page_bytes);
        }
    }
}
