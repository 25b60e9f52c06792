//! Gives each running sequence a contiguous range of the pool's frames, and brings its pages there.

use super::Cache;
use crate::{Fault, Model, RequestId};
use std::ops::Range;

impl Cache {
    /// Whether sequences of so many pages in all can run in one step. One alone always can.
    pub fn pool_holds(&self, ids: &[RequestId]) -> bool {
        ids.len() == 1 || ids.iter().map(|id| self.sequences[id].pages.len()).sum::<usize>() <= self.pages.whole_frames
    }

    /// Finds ranges for those of `ids` that have none. Others give theirs up only if the pool cannot hold all.
    pub(super) fn place(&mut self, ids: &[RequestId]) {
        while let Some(&id) = ids.iter().find(|id| self.sequences[id].base.is_none()) {
            if let Some(base) = self.find_range(id) {
                self.sequence(id).base = Some(base);
                continue;
            }
            let placed = self.sequences.iter().filter(|(id, sequence)| sequence.base.is_some() || ids.contains(id));
            let all: Vec<_> = placed.map(|(&id, _)| id).collect();
            match self.least_recent(all.iter().copied().filter(|id| !ids.contains(id))) {
                Some(idle) if !self.pool_holds(&all) => self.unplace(idle),
                _ => self.spread(all),
            }
        }
    }

    /// Its pages stay where they are until something else needs the frames.
    pub(super) fn unplace(&mut self, id: RequestId) {
        let sequence = self.sequence(id);
        if let (Some(base), claimed) = (sequence.base.take(), std::mem::take(&mut sequence.claimed)) {
            self.pages.set_locked(base..base + claimed, false);
        }
    }

    /// Whether the sequence's pages fit from this frame on.
    pub(super) fn fits_at(&self, id: RequestId, base: usize) -> bool {
        let end = base + self.sequences[&id].pages.len();
        let is_inside = base == 0 || (self.capacities.sequences > 1 && end <= self.pages.whole_frames);
        is_inside && self.ranges_beside(id).all(|other| other.end <= base || end <= other.start)
    }

    fn ranges_beside(&self, id: RequestId) -> impl Iterator<Item = Range<usize>> {
        let others = self.sequences.iter().filter(move |(other, _)| **other != id);
        others.filter_map(|(_, other)| other.base.map(|base| base..base + other.pages.len()))
    }

    /// Where its pages already are, or else in the middle of the widest gap, which lets its neighbour grow too.
    fn find_range(&self, id: RequestId) -> Option<usize> {
        let sequence = &self.sequences[&id];
        let last_read = self.pages.count(sequence.tokens.len()).checked_sub(1);
        let present = last_read.into_iter().flat_map(|index| {
            self.pages.frames_of(sequence.pages[index]).iter().filter_map(move |frame| frame.checked_sub(index))
        });
        let mut taken: Vec<_> = self.ranges_beside(id).collect();
        taken.sort_by_key(|range| range.start);
        let starts = [0].into_iter().chain(taken.iter().map(|range| range.end));
        let ends = taken.iter().map(|range| range.start).chain([self.pages.whole_frames]);
        let widest = starts.zip(ends).map(|(start, end)| start..end).max_by_key(Range::len);
        let central = widest.map(|gap| match gap.start {
            0 => 0,
            start => start + gap.len().saturating_sub(sequence.pages.len()) / 2,
        });
        present.chain(central).find(|&base| self.fits_at(id, base))
    }

    /// Lays the sequences out afresh, each with the same room to grow.
    fn spread(&mut self, mut ids: Vec<RequestId>) {
        ids.sort_by_key(|id| self.sequences[id].base.unwrap_or(usize::MAX));
        let pages: usize = ids.iter().map(|id| self.sequences[id].pages.len()).sum();
        let (slack, mut base) = (self.pages.whole_frames.saturating_sub(pages) / ids.len(), 0);
        for id in ids {
            self.unplace(id);
            self.sequence(id).base = Some(base);
            base += self.sequences[&id].pages.len() + slack;
        }
    }

    /// Puts an active sequence's KV entries in place, and clears the frames of the positions below `end` for it to write.
    pub fn claim(&mut self, model: &mut dyn Model, id: RequestId, end: u32) -> Result<(), Fault> {
        let sequence = &self.sequences[&id];
        let (base, position, claimed) = (sequence.base.expect("it is active"), sequence.tokens.len(), sequence.claimed);
        if claimed == 0 {
            model.set_base(self.slot(id), base as u32 * self.pages.positions)?;
        }
        for index in claimed..self.pages.count(end as usize) {
            let (frame, page) = (base + index, self.sequences[&id].pages[index]);
            if !self.pages.holds(frame, page) {
                self.vacate(model, frame)?;
                self.pages.load(model, page, frame)?;
            }
            let filled = (position as u32).saturating_sub(index as u32 * self.pages.positions);
            if filled < self.pages.positions && !self.pages.may_append(page, filled) {
                // Another branch goes on within this page, so this one continues in a copy.
                self.pages.release(&[page]);
                self.vacate(model, frame)?;
                let copy = self.pages.create();
                self.pages.fill(copy, frame, filled);
                self.sequence(id).pages[index] = copy;
            }
            self.pages.set_locked(frame..frame + 1, true);
            self.sequence(id).claimed = index + 1;
        }
        Ok(())
    }

    fn vacate(&mut self, model: &mut dyn Model, frame: usize) -> Result<(), Fault> {
        while !self.pages.vacate(model, frame)? {
            let evicted = self.snapshots.evict(&mut self.pages);
            assert!(evicted, "admission leaves room for the pages of all open requests");
        }
        Ok(())
    }
}
