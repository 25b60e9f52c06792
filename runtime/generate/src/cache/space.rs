//! Hands out the bytes of the plan's conversations buffer.
//!
//! Pages come from the low end and states from the high end, which keeps the small from fragmenting room for the
//! large. Pages start at multiples of their size, so the room that is left for them can be told beforehand.

use std::collections::BTreeMap;
use strata_plan::BUFFER_ALIGNMENT;

pub(super) struct Space {
    bytes: u64,
    page_bytes: u64,
    /// Start and end of each free stretch. No two touch.
    free: BTreeMap<u64, u64>,
}

impl Space {
    pub fn new(bytes: u64, page_bytes: u64) -> Self {
        let bytes = bytes - bytes % BUFFER_ALIGNMENT;
        Self { bytes, page_bytes: aligned(page_bytes.max(1)), free: BTreeMap::from([(0, bytes)]) }
    }

    /// The pages that fit beside so many states, wherever those lie. `None` if the states alone do not.
    pub fn pages_beside(&self, states: usize, state_bytes: u64) -> Option<usize> {
        let (states, state_bytes) = (states as u64, aligned(state_bytes));
        let covered = if state_bytes == 0 { 0 } else { state_bytes.div_ceil(self.page_bytes) + 1 };
        let pages = (self.bytes / self.page_bytes).saturating_sub(states * covered);
        (states * state_bytes <= self.bytes).then_some(pages as usize)
    }

    pub fn take_page(&mut self) -> Option<u64> {
        let first_page = |start: u64| start.next_multiple_of(self.page_bytes);
        let (&start, _) = self.free.iter().find(|&(&start, &end)| first_page(start) + self.page_bytes <= end)?;
        Some(self.cut(start, first_page(start), self.page_bytes))
    }

    pub fn take_state(&mut self, bytes: u64) -> Option<u64> {
        let bytes = aligned(bytes);
        if bytes == 0 {
            return Some(0);
        }
        let (&start, &end) = self.free.iter().rfind(|&(start, end)| end - start >= bytes)?;
        Some(self.cut(start, end - bytes, bytes))
    }

    pub fn release_page(&mut self, offset: u64) {
        self.release(offset, self.page_bytes);
    }

    pub fn release(&mut self, offset: u64, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let end = offset + aligned(bytes);
        let end = self.free.remove(&end).unwrap_or(end);
        let before = self.free.range(..offset).next_back().filter(|&(_, &end)| end == offset);
        self.free.insert(before.map_or(offset, |(&start, _)| start), end);
    }

    fn cut(&mut self, start: u64, offset: u64, bytes: u64) -> u64 {
        let end = self.free.remove(&start).expect("the stretch is free");
        self.free.extend([(start, offset), (offset + bytes, end)].into_iter().filter(|(start, end)| start < end));
        offset
    }
}

fn aligned(bytes: u64) -> u64 {
    bytes.next_multiple_of(BUFFER_ALIGNMENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_join() {
        let mut space = Space::new(1100, 200);
        let taken = [space.take_page(), space.take_state(200), space.take_page(), space.take_page(), space.take_page()];
        assert_eq!(taken, [Some(0), Some(768), Some(256), Some(512), None]);
        space.release_page(0);
        space.release_page(512);
        assert_eq!(space.take_state(512), None);
        space.release_page(256);
        assert_eq!(space.take_state(768), Some(0));
    }

    #[test]
    fn the_promised_pages_fit_wherever_the_states_lie() {
        for kept in 0..1 << 8 {
            let mut space = Space::new(8 * 1280, 768);
            let offsets: Vec<_> = std::iter::from_fn(|| space.take_state(1280)).collect();
            let freed = offsets.iter().enumerate().filter(|(index, _)| kept >> index & 1 == 0);
            freed.for_each(|(_, &offset)| space.release(offset, 1280));
            let promised = space.pages_beside(u32::count_ones(kept) as usize, 1280).unwrap();
            assert!(std::iter::from_fn(|| space.take_page()).count() >= promised);
        }
    }
}
