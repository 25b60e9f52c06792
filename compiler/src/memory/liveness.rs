//! Lets buffers that are never live together share bytes.

use std::cmp::Reverse;
use strata_plan::BUFFER_ALIGNMENT;

/// A buffer that is live from step `first` to step `last`, both included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub bytes: u64,
    pub first: usize,
    pub last: usize,
}

/// Gives each buffer an offset: the largest first, each in the lowest gap that it fits for its whole life.
pub(super) fn overlay(lifetimes: &[Lifetime]) -> Vec<u64> {
    let mut order: Vec<usize> = (0..lifetimes.len()).collect();
    order.sort_by_key(|&index| Reverse(lifetimes[index].bytes));
    // Most lives are a few steps long, so rivals are found by step and not by comparing every pair.
    let mut taken_at = vec![Vec::new(); lifetimes.iter().map(|life| life.last + 1).max().unwrap_or(0)];
    let mut taken_from = taken_at.clone();
    let mut offsets = vec![0; lifetimes.len()];
    for index in order {
        let Lifetime { bytes, first, last } = lifetimes[index];
        // A rival is either live at the first step or starts at a later one, so none is counted twice.
        let mut taken: Vec<(u64, u64)> = taken_from[first + 1..last + 1].concat();
        taken.extend_from_slice(&taken_at[first]);
        taken.sort_unstable();
        let mut offset = 0;
        for (start, end) in taken {
            if offset + bytes <= start {
                break;
            }
            offset = offset.max(end);
        }
        let range = (offset, (offset + bytes).next_multiple_of(BUFFER_ALIGNMENT));
        taken_at[first..=last].iter_mut().for_each(|taken| taken.push(range));
        taken_from[first].push(range);
        offsets[index] = offset;
    }
    offsets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_needs_room_for_two_links() {
        let chain: Vec<_> = (0..50).map(|step| Lifetime { bytes: 1024, first: step, last: step + 1 }).collect();
        assert_eq!(overlay(&chain).into_iter().max(), Some(1024));
    }

    #[test]
    fn buffers_that_are_live_together_never_share_bytes() {
        let mut noise = blake3::Hasher::new().finalize_xof();
        let lifetimes: Vec<_> = (0..300)
            .map(|_| {
                let mut bytes = [0; 3];
                noise.fill(&mut bytes);
                let [size, first, length] = bytes.map(usize::from);
                Lifetime { bytes: 1 + 37 * size as u64, first, last: first + length % 20 }
            })
            .collect();
        let placed: Vec<_> = lifetimes.iter().zip(overlay(&lifetimes)).collect();
        for (index, &(one, at)) in placed.iter().enumerate() {
            assert_eq!(at % BUFFER_ALIGNMENT, 0);
            for &(other, other_at) in &placed[..index] {
                let together = one.first <= other.last && other.first <= one.last;
                assert!(!together || at + one.bytes <= other_at || other_at + other.bytes <= at, "{one:?} {other:?}");
            }
        }
    }
}
