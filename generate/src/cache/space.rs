//! Hands out the bytes of the plan's conversations buffer.

use std::collections::BTreeMap;
use strata_plan::BUFFER_ALIGNMENT;

/// There are two sizes of block. Taking them from opposite ends keeps the small from fragmenting room for the large.
#[derive(Clone, Copy)]
pub(super) enum End {
    Low,
    High,
}

pub(super) struct Space {
    /// Start and end of each free stretch. No two touch.
    free: BTreeMap<u64, u64>,
}

impl Space {
    pub fn new(bytes: u64) -> Self {
        Self { free: BTreeMap::from([(0, bytes - bytes % BUFFER_ALIGNMENT)]) }
    }

    pub fn take(&mut self, bytes: u64, from: End) -> Option<u64> {
        let bytes = bytes.next_multiple_of(BUFFER_ALIGNMENT);
        if bytes == 0 {
            return Some(0);
        }
        let mut fitting =
            self.free.iter().map(|(&start, &end)| (start, end)).filter(|(start, end)| end - start >= bytes);
        let (start, end, offset) = match from {
            End::Low => fitting.next().map(|(start, end)| (start, end, start))?,
            End::High => fitting.next_back().map(|(start, end)| (start, end, end - bytes))?,
        };
        self.free.remove(&start);
        self.free.extend([(start, offset), (offset + bytes, end)].into_iter().filter(|(start, end)| start < end));
        Some(offset)
    }

    pub fn release(&mut self, offset: u64, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let end = offset + bytes.next_multiple_of(BUFFER_ALIGNMENT);
        let end = self.free.remove(&end).unwrap_or(end);
        let before = self.free.range(..offset).next_back().filter(|&(_, &end)| end == offset);
        self.free.insert(before.map_or(offset, |(&start, _)| start), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_join() {
        let mut space = Space::new(1100);
        let taken = [End::Low, End::High, End::Low, End::Low, End::Low].map(|end| space.take(200, end));
        assert_eq!(taken, [Some(0), Some(768), Some(256), Some(512), None]);
        space.release(0, 200);
        space.release(512, 200);
        assert_eq!(space.take(512, End::High), None);
        space.release(256, 200);
        assert_eq!(space.take(768, End::High), Some(0));
    }
}
