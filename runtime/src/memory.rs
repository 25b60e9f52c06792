//! The plan's arenas, allocated once, and copies between their buffers.

use crate::driver::Transfer;
use crate::files::OpenFile;
use crate::gpus::{Gpus, Lane};
use crate::machine::rebuild_advice;
use crate::{Error, Result};
use bytemuck::Pod;
use strata_command::units::size_and_bytes;
use strata_plan::{Arena, BufferId, Place, Plan, Role};
use strata_system::Pages;

/// From this size on, a pinned arena is ordinary memory that is pinned once all cores have touched it. The driver would
/// touch it on one, which takes ten seconds for a model's experts.
const LARGE_PINNED_BYTES: u64 = 2 << 20;
const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug)]
enum Base {
    Host { address: usize, writable: bool },
    Pinned { host: usize, device: u64 },
    Gpu { device: u32, address: u64 },
}

/// A run of bytes within one of [`Memory`]'s buffers.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    base: Base,
    pub bytes: u64,
}

impl Region {
    /// Panics if the part is not within the region. Callers hold verified plans, or test what comes from outside.
    pub fn part(self, offset: u64, bytes: u64) -> Self {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "{bytes} bytes at {offset} of {}", self.bytes);
        let base = match self.base {
            Base::Host { address, writable } => Base::Host { address: address + offset as usize, writable },
            Base::Pinned { host, device } => Base::Pinned { host: host + offset as usize, device: device + offset },
            Base::Gpu { device, address } => Base::Gpu { device, address: address + offset },
        };
        Self { base, bytes }
    }

    pub fn host_address(self) -> Option<usize> {
        match self.base {
            Base::Host { address, .. } | Base::Pinned { host: address, .. } => Some(address),
            Base::Gpu { .. } => None,
        }
    }

    pub fn device_address(self) -> Option<u64> {
        match self.base {
            Base::Gpu { address, .. } | Base::Pinned { device: address, .. } => Some(address),
            Base::Host { .. } => None,
        }
    }

    /// The planned device whose own memory this is.
    pub fn device(self) -> Option<u32> {
        if let Base::Gpu { device, .. } = self.base { Some(device) } else { None }
    }

    pub fn overlaps_on_host(self, other: Self) -> bool {
        let range = |region: Self| region.host_address().map(|start| start..start + region.bytes as usize);
        range(self).zip(range(other)).is_some_and(|(one, other)| one.start < other.end && other.start < one.end)
    }

    pub fn is_writable(self) -> bool {
        !matches!(self.base, Base::Host { writable: false, .. })
    }

    /// How a GPU copies this region to another. `None` if it can address neither.
    pub fn transfer_to(self, to: Self) -> Option<Transfer> {
        Some(match (self.base, to.base) {
            (Base::Gpu { address: from, .. }, Base::Gpu { address: to, .. }) => Transfer::OnDevice { from, to },
            (Base::Gpu { address: from, .. }, _) => Transfer::ToHost { from, to: to.host_address()? },
            _ => Transfer::ToDevice { from: self.host_address()?, to: to.device_address()? },
        })
    }

    fn of(bytes: *const [u8], writable: bool) -> Self {
        Self { base: Base::Host { address: bytes.cast::<u8>() as usize, writable }, bytes: bytes.len() as u64 }
    }
}

/// Every method expects the GPUs to be idle, and leaves them so.
pub struct Memory {
    buffers: Vec<Region>,
    /// Stream 0 of each planned device.
    lanes: Vec<Lane>,
    pub files: Vec<OpenFile>,
    _pages: Vec<Pages>,
}

impl Memory {
    /// Every arena starts as zeros, except mapped files.
    pub fn allocate(plan: &Plan, gpus: &Gpus, files: Vec<OpenFile>) -> Result<Self> {
        let lanes = (0..gpus.cards.len() as u32).map(|device| gpus.lane(device, 0).clone()).collect();
        let mut memory = Self { buffers: Vec::new(), lanes, files, _pages: Vec::new() };
        let mut arenas = Vec::new();
        for arena in &plan.arenas {
            let region = memory.allocate_arena(arena).map_err(|cause| {
                let (name, bytes, advice) =
                    (&arena.name, size_and_bytes(arena.bytes), rebuild_advice(&plan.target, "auto"));
                Error::Unfit(format!(
                    "cannot allocate {bytes} for the arena `{name}`: {cause}; free memory, or {advice}"
                ))
            })?;
            if region.device().is_some() || (arena.place == Place::Pinned && arena.bytes < LARGE_PINNED_BYTES) {
                memory.zero([region])?;
            }
            arenas.push(region);
        }
        memory.buffers = plan.buffers.iter().map(|b| arenas[b.arena as usize].part(b.offset, b.bytes)).collect();
        Ok(memory)
    }

    fn allocate_arena(&mut self, arena: &Arena) -> Result<Region, Box<dyn std::error::Error>> {
        // The driver refuses to allocate nothing.
        let bytes = arena.bytes.max(1);
        let base = match (arena.place, self.lanes.first()) {
            (Place::Mapped { file }, _) => return Ok(Region::of(&*self.files[file as usize].mapping, false)),
            (Place::Gpu { device }, _) => {
                Base::Gpu { device, address: self.lanes[device as usize].enter()?.allocate(bytes)? }
            }
            (Place::Pinned, Some(lane)) if bytes >= LARGE_PINNED_BYTES => {
                let mut pages = Pages::zeroed(bytes as usize)?;
                touch(&mut pages);
                // SAFETY: the pages last as long as the arenas that the GPUs work on.
                let pinned = unsafe { lane.enter()?.pin(pages.as_mut_ptr() as usize, bytes) }?;
                self._pages.push(pages);
                Base::Pinned { host: pinned.host, device: pinned.device }
            }
            (Place::Pinned, Some(lane)) => {
                let pinned = lane.enter()?.allocate_pinned(bytes)?;
                Base::Pinned { host: pinned.host, device: pinned.device }
            }
            (Place::Host | Place::Pinned, _) => {
                let mut pages = Pages::zeroed(bytes as usize)?;
                let address = pages.as_mut_ptr() as usize;
                self._pages.push(pages);
                Base::Host { address, writable: true }
            }
        };
        Ok(Region { base, bytes: arena.bytes })
    }

    pub fn buffer(&self, buffer: BufferId) -> Region {
        self.buffers[buffer.index()]
    }

    /// A weight's bytes in its file, wherever the plan keeps it.
    pub fn weight_in_file(&self, plan: &Plan, buffer: BufferId) -> Option<&[u8]> {
        let buffer = &plan.buffers[buffer.index()];
        let Role::Weight(contents) = &buffer.role else { return None };
        Some(&self.files[contents.file as usize].mapping[contents.offset as usize..][..buffer.bytes as usize])
    }

    /// Fills `out` from the start of the region.
    pub fn read<T: Pod>(&self, region: Region, out: &mut [T]) -> Result<()> {
        let out = Region::of(std::ptr::from_mut(bytemuck::cast_slice_mut::<T, u8>(out)), true);
        self.copy([(region.part(0, out.bytes), out)])
    }

    /// Item `index` of a port that the host can address.
    pub fn port<T: Pod>(&self, port: BufferId, index: u32) -> T {
        let item = self.buffer(port).part(u64::from(index) * size_of::<T>() as u64, size_of::<T>() as u64);
        let address = item.host_address().expect("the verifier keeps this port on the host");
        // SAFETY: the item lies within a live arena, and any bytes are a valid `T`.
        unsafe { (address as *const T).read_unaligned() }
    }

    /// Writes `values` from item `index` of the region on.
    pub fn write<T: Pod>(&self, region: Region, index: u32, values: &[T]) -> Result<()> {
        let values = Region::of(bytemuck::cast_slice::<T, u8>(values), false);
        self.copy([(values, region.part(u64::from(index) * size_of::<T>() as u64, values.bytes))])
    }

    /// Copies the first region of each pair to the second.
    pub fn copy(&self, pairs: impl IntoIterator<Item = (Region, Region)>) -> Result<()> {
        let mut queued = false;
        for (from, to) in pairs.into_iter().filter(|(from, _)| from.bytes > 0) {
            assert!(from.bytes == to.bytes && to.is_writable(), "a copy from {from:?} to {to:?}");
            if let (Some(source), Some(target)) = (from.host_address(), to.host_address()) {
                // SAFETY: both regions are live, and nothing else is using them.
                unsafe { std::ptr::copy(source as *const u8, target as *mut u8, from.bytes as usize) };
            } else if let (Some(device), Some(transfer)) = (from.device().or(to.device()), from.transfer_to(to)) {
                let lane = &self.lanes[device as usize];
                // SAFETY: as above, and the copy ends before this function does.
                unsafe { lane.enter()?.copy(lane.stream, transfer, from.bytes) }?;
                queued = true;
            }
        }
        if queued { self.finish() } else { Ok(()) }
    }

    pub fn zero(&self, regions: impl IntoIterator<Item = Region>) -> Result<()> {
        for region in regions.into_iter().filter(|region| region.bytes > 0) {
            assert!(region.is_writable(), "zeroing {region:?}");
            match region.base {
                Base::Gpu { device, address } => {
                    let lane = &self.lanes[device as usize];
                    lane.enter()?.zero(lane.stream, address, region.bytes)?;
                }
                // SAFETY: the region is live and writable, and nothing else is using it.
                Base::Host { address, .. } | Base::Pinned { host: address, .. } => unsafe {
                    (address as *mut u8).write_bytes(0, region.bytes as usize);
                },
            }
        }
        self.finish()
    }

    fn finish(&self) -> Result<()> {
        self.lanes.iter().try_for_each(Lane::finish)
    }
}

/// Makes the OS provide every page, on all cores.
fn touch(pages: &mut [u8]) {
    let share = pages.len().div_ceil(strata_system::physical_cores()).next_multiple_of(LARGE_PINNED_BYTES as usize);
    std::thread::scope(|scope| {
        for part in pages.chunks_mut(share) {
            scope.spawn(|| part.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = std::hint::black_box(0)));
        }
    });
}
