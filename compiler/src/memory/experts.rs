//! Gives offloaded experts the memory that the rest of a plan leaves: a cache on each GPU, then pinned RAM, RAM and disk.

use super::arenas::Arenas;
use super::demand::{Demand, Home, SCRATCH, WEIGHTS};
use strata_plan::{BUFFER_ALIGNMENT, EXPERT_RELAY_BYTES, Place};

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
        match arenas.bytes_in(Place::Pinned).saturating_add(demand.bytes + BUFFER_ALIGNMENT) <= most_pinned {
            true => arenas.append(id, "embeddings", Place::Pinned, demand.bytes),
            false => arenas.append(id, WEIGHTS, Place::Gpu { device }, demand.bytes),
        }
    }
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
    let caches = demands.iter().enumerate().filter_map(|(id, demand)| match demand.home {
        Home::ExpertCache { device, slot_bytes } if device == gpu => Some((id, slot_bytes, demand.bytes)),
        _ => None,
    });
    let (caches, place): (Vec<_>, _) = (caches.collect(), Place::Gpu { device: gpu });
    let padding = BUFFER_ALIGNMENT * caches.len() as u64;
    let room = (arenas.size_of(SCRATCH, place) + spare).saturating_sub(start + padding);
    let one_each = caches.iter().map(|(_, slot_bytes, _)| slot_bytes).sum::<u64>().max(1);
    let (each, mut left) = slots.map_or((room / one_each, room % one_each), |slots| (slots.into(), 0));
    let mut end = start;
    for (id, slot_bytes, most_bytes) in caches {
        let one_more = left >= slot_bytes;
        left -= if one_more { slot_bytes } else { 0 };
        let bytes = (each + u64::from(one_more)).min(most_bytes / slot_bytes) * slot_bytes;
        let offset = end.next_multiple_of(BUFFER_ALIGNMENT);
        arenas.put(id, SCRATCH, place, offset, bytes);
        end = offset + bytes;
    }
}

/// Layer by layer, since only the runtime learns which experts are cold. The OS's file cache then keeps the warm ones
/// of the layers on disk.
pub(super) fn place_offloaded(arenas: &mut Arenas, demands: &[Demand], ram: u64, pinnable: u64, gpus: usize) {
    let total = offloaded_bytes(demands);
    // What is not held leaves half its size to the file cache.
    let mut ram = if total <= ram { u64::MAX } else { (2 * ram).saturating_sub(total) };
    let mut pinnable = match total <= pinnable.min(ram) {
        true => u64::MAX,
        false => pinnable.saturating_sub(gpus as u64 * EXPERT_RELAY_BYTES),
    };
    for (id, demand) in demands.iter().enumerate() {
        let Home::Offloaded(range) = demand.home else { continue };
        let room = demand.bytes.next_multiple_of(BUFFER_ALIGNMENT);
        if room > ram {
            arenas.map(id, "experts on disk", range, demand.bytes);
            continue;
        }
        let (name, place) =
            if room <= pinnable { ("experts", Place::Pinned) } else { ("pageable experts", Place::Host) };
        arenas.append(id, name, place, demand.bytes);
        (ram, pinnable) = (ram - room, pinnable.saturating_sub(room));
    }
}
