//! What a plan takes of each kind of memory. Sums saturate, so these hold for unverified plans too.

use crate::{Arena, BufferId, Place, Plan, Role};

impl Plan {
    /// The device's arenas and the driver's overhead.
    pub fn device_bytes(&self, device: u32) -> u64 {
        let overhead = self.target.devices.get(device as usize).map_or(0, |device| device.overhead_bytes);
        self.bytes_in(Place::Gpu { device }).saturating_add(overhead)
    }

    /// The process's overhead, host and pinned arenas, and mapped weights, except a table and experts that stay on disk.
    pub fn host_bytes(&self) -> u64 {
        let offloaded: Vec<_> = self.offloaded_experts().collect();
        let others = (0..).zip(&self.buffers).filter(|(id, _)| !offloaded.contains(&BufferId(*id)));
        let resident = others.map(|(_, buffer)| buffer).filter(|buffer| {
            let place = self.arenas.get(buffer.arena as usize).map(|arena| arena.place);
            matches!((place, &buffer.role), (Some(Place::Mapped { .. }), Role::Weight(weight)) if !weight.in_place)
        });
        let is_allocated =
            |arena: &&Arena| matches!(arena.place, Place::Host | Place::Pinned | Place::PartlyPinned { .. });
        [self.target.host.overhead_bytes]
            .into_iter()
            .chain(self.arenas.iter().filter(is_allocated).map(|arena| arena.bytes))
            .chain(resident.map(|buffer| buffer.bytes))
            .fold(0, u64::saturating_add)
    }

    /// The part of [`Self::host_bytes`] that is page-locked.
    pub fn pinned_bytes(&self) -> u64 {
        self.arenas.iter().map(Arena::pinned_bytes).fold(0, u64::saturating_add)
    }

    /// The weights on the host that some GPU has slots for.
    pub fn offloaded_experts(&self) -> impl Iterator<Item = BufferId> {
        self.buffers.iter().filter_map(|buffer| match buffer.role {
            Role::Slots { experts, .. } => Some(experts),
            _ => None,
        })
    }

    /// The arenas in one place.
    pub fn bytes_in(&self, place: Place) -> u64 {
        self.arenas.iter().filter(|arena| arena.place == place).map(|arena| arena.bytes).fold(0, u64::saturating_add)
    }
}
