//! Gives offloaded experts the memory that the rest of a plan leaves: a cache on each GPU, then pinned RAM, RAM and disk.

use super::arenas::Arenas;
use super::demand::{Demand, Home, SCRATCH, WEIGHTS};
use strata_plan::{BUFFER_ALIGNMENT, EXPERT_RELAY_BYTES, Place};

/// A layer that is not pinned gets slots for this part of its experts more than the others. At the measured hit rates, a
/// further slot then saves both kinds about as much time.
const UNPINNED_EXTRA_PART: u64 = 8;
/// What a pinned layer keeps even so: its prefetches and pulls each take a slot.
const LEAST_PULLING_SLOTS: u64 = 24;

/// In one arena.
pub(super) fn offloaded_bytes(demands: &[Demand]) -> u64 {
    let offloaded = demands.iter().filter(|demand| matches!(demand.home, Home::Offloaded(_)));
    offloaded.fold(0, |end: u64, demand| end.next_multiple_of(BUFFER_ALIGNMENT).saturating_add(demand.bytes))
}

/// A table leaves its VRAM to the expert cache if it can be pinned, and if that sends no expert to the disk.
///
/// `ram` is the host's budget for pinned arenas and experts together.
pub(super) fn place_embeddings(arenas: &mut Arenas, demands: &[Demand], ram: u64, pinned_budget: u64) {
    let most_pinned = ram.saturating_sub(offloaded_bytes(demands)).min(pinned_budget);
    for (id, demand) in demands.iter().enumerate() {
        let Home::Embeddings { device } = demand.home else { continue };
        match arenas.pinned_bytes().saturating_add(demand.bytes + BUFFER_ALIGNMENT) <= most_pinned {
            true => arenas.append(id, "embeddings", Place::Pinned, demand.bytes),
            false => arenas.append(id, WEIGHTS, Place::Gpu { device }, demand.bytes),
        }
    }
}

struct Cache {
    buffer: usize,
    slot_bytes: u64,
    experts: u64,
    /// No miss can cross the link, so each costs about twice as much.
    is_unpinned: bool,
}

/// Each of a GPU's layers gets `slots`, or else as many as fit in its scratch arena and `spare` more bytes.
///
/// The caches `start` where the scratch of the decode steps ends, so that a chunk's lies over the first layers'.
pub(super) fn place_caches(
    arenas: &mut Arenas,
    demands: &[Demand],
    gpu: u32,
    start: u64,
    spare: u64,
    slots: Option<u32>,
) {
    let caches = demands.iter().enumerate().filter_map(|(buffer, demand)| match demand.home {
        Home::ExpertCache { device, slot_bytes, trunk_experts } if device == gpu => {
            let is_unpinned = trunk_experts.is_some_and(|experts| !arenas.is_pinned(experts));
            Some(Cache { buffer, slot_bytes, experts: demand.bytes / slot_bytes, is_unpinned })
        }
        _ => None,
    });
    let (caches, place): (Vec<_>, _) = (caches.collect(), Place::Gpu { device: gpu });
    let padding = BUFFER_ALIGNMENT * caches.len() as u64;
    let room = (arenas.size_of(SCRATCH, place) + spare).saturating_sub(start + padding);
    let counts = slots.map_or_else(|| share_out(&caches, room), |slots| vec![slots.into(); caches.len()]);
    let mut end = start;
    for (cache, count) in caches.iter().zip(counts) {
        let (offset, bytes) = (end.next_multiple_of(BUFFER_ALIGNMENT), count.min(cache.experts) * cache.slot_bytes);
        arenas.put(cache.buffer, SCRATCH, place, offset, bytes);
        end = offset + bytes;
    }
}

/// How many slots each cache gets of `room` bytes.
fn share_out(caches: &[Cache], room: u64) -> Vec<u64> {
    let unpinned = || caches.iter().filter(|cache| cache.is_unpinned);
    let one_each = caches.iter().map(|cache| cache.slot_bytes).sum::<u64>().max(1);
    let one_each_unpinned = unpinned().map(|cache| cache.slot_bytes).sum::<u64>();
    let (equal, experts) = (room / one_each, unpinned().map(|cache| cache.experts).min().unwrap_or(0));
    let affordable = equal.saturating_sub(LEAST_PULLING_SLOTS) * one_each / one_each_unpinned.max(1);
    let extra = (experts / UNPINNED_EXTRA_PART).min(affordable).min(experts.saturating_sub(equal + 1));
    let rest = room - extra * one_each_unpinned;
    let mut left = rest % one_each;
    let count = |cache: &Cache| {
        let one_more = left >= cache.slot_bytes;
        left -= if one_more { cache.slot_bytes } else { 0 };
        rest / one_each + u64::from(one_more) + if cache.is_unpinned { extra } else { 0 }
    };
    caches.iter().map(count).collect()
}

/// RAM goes layer by layer, since only the runtime learns which experts are cold. The OS's file cache then keeps the warm
/// ones of the layers on disk. Pinning is spread over all that RAM holds, so that the link can work in every layer.
pub(super) fn place_offloaded(arenas: &mut Arenas, demands: &[Demand], ram: u64, pinnable: u64, gpus: usize) {
    let total = offloaded_bytes(demands);
    // What is not held leaves half its size to the file cache.
    let most_held = if total <= ram { u64::MAX } else { (2 * ram).saturating_sub(total) };
    let (mut held, mut held_bytes) = (Vec::new(), 0_u64);
    for (id, demand) in demands.iter().enumerate() {
        let Home::Offloaded(range) = demand.home else { continue };
        match held_bytes.next_multiple_of(BUFFER_ALIGNMENT).saturating_add(demand.bytes) {
            end if end > most_held => arenas.map(id, "experts on disk", range, demand.bytes),
            end => {
                held.push(id);
                held_bytes = end;
            }
        }
    }
    let relay_bytes = if total <= pinnable.min(ram) { 0 } else { gpus as u64 * EXPERT_RELAY_BYTES };
    let (name, place) = match pinnable.saturating_sub(relay_bytes) {
        0 => ("pageable experts", Place::Host),
        bytes if bytes < held_bytes => ("experts", Place::PartlyPinned { bytes }),
        _ => ("experts", Place::Pinned),
    };
    held.into_iter().for_each(|id| arenas.append(id, name, place, demands[id].bytes));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unpinned_layers_get_more_slots_while_the_others_keep_room_for_their_pulls() {
        let shares = |unpinned: [bool; 2], slots: u64| {
            let caches = unpinned.map(|is_unpinned| Cache { buffer: 0, slot_bytes: 10, experts: 512, is_unpinned });
            share_out(&caches, 10 * slots + 9)
        };
        assert_eq!([shares([false; 2], 121), shares([true; 2], 121)], [[61, 60]; 2]);
        let mixed = [40, 60, 120, 1000, 1024].map(|slots| shares([false, true], slots));
        assert_eq!(mixed, [[20, 20], [24, 36], [28, 92], [495, 505], [512, 512]]);
    }
}
