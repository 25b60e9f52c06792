//! The plan's arenas, allocated once, and copies between their buffers.

mod arenas;
mod pinning;

pub use pinning::touch;

use crate::Result;
use crate::driver::Transfer;
use crate::files::OpenFile;
use crate::gpu_stream::GpuStream;
use crate::gpus::Gpus;
use bytemuck::Pod;
use std::sync::atomic::{AtomicU64, Ordering};
use strata_plan::abi::Fault;
use strata_plan::{BufferId, Plan, Role};

#[derive(Clone, Copy, Debug)]
enum Base {
    Host { address: usize, writable: bool },
    Pinned { host: usize, device: u64 },
    PartlyPinned { host: usize, device: u64, pinned: u64 },
    Gpu { device: u32, address: u64 },
}

/// A run of bytes within one of [`Memory`]'s buffers.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    base: Base,
    bytes: u64,
    /// A region may outlive its memory, so no other memory will use it. `None` only within this module.
    owner: Option<u64>,
}

impl Region {
    pub fn bytes(self) -> u64 {
        self.bytes
    }

    /// Panics if the part is not within the region. Callers hold verified plans, or test what comes from outside.
    pub fn part(self, offset: u64, bytes: u64) -> Self {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "{bytes} bytes at {offset} of {}", self.bytes);
        let base = match self.base {
            Base::Host { address, writable } => Base::Host { address: address + offset as usize, writable },
            Base::Pinned { host, device } => Base::Pinned { host: host + offset as usize, device: device + offset },
            Base::PartlyPinned { host, device, pinned } => {
                let (host, device) = (host + offset as usize, device + offset);
                match pinned.saturating_sub(offset) {
                    0 => Base::Host { address: host, writable: true },
                    pinned if pinned < bytes => Base::PartlyPinned { host, device, pinned },
                    _ => Base::Pinned { host, device },
                }
            }
            Base::Gpu { device, address } => Base::Gpu { device, address: address + offset },
        };
        Self { base, bytes, ..self }
    }

    /// How many bytes, from the start, are pinned.
    pub fn pinned_bytes(self) -> u64 {
        match self.base {
            Base::Pinned { .. } => self.bytes,
            Base::PartlyPinned { pinned, .. } => pinned,
            Base::Host { .. } | Base::Gpu { .. } => 0,
        }
    }

    pub fn host_address(self) -> Option<usize> {
        match self.base {
            Base::Host { address: host, .. } | Base::Pinned { host, .. } | Base::PartlyPinned { host, .. } => {
                Some(host)
            }
            Base::Gpu { .. } => None,
        }
    }

    /// `None` unless a GPU can address all of the region.
    pub fn device_address(self) -> Option<u64> {
        match self.base {
            Base::Gpu { address, .. } | Base::Pinned { device: address, .. } => Some(address),
            Base::Host { .. } | Base::PartlyPinned { .. } => None,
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
        Self {
            base: Base::Host { address: bytes.cast::<u8>() as usize, writable },
            bytes: bytes.len() as u64,
            owner: None,
        }
    }
}

/// Every method expects the GPUs to be idle, and leaves them so.
pub struct Memory {
    id: u64,
    buffers: Vec<Region>,
    /// Stream 0 of each planned device.
    gpu_streams: Vec<GpuStream>,
    pub files: Vec<OpenFile>,
    pages: arenas::HostPages,
}

impl Memory {
    /// Every arena starts as zeros, except mapped files.
    pub fn allocate(plan: &Plan, gpus: &Gpus, files: Vec<OpenFile>) -> Result<Self> {
        let gpu_streams = (0..gpus.cards.len() as u32).map(|device| gpus.gpu_stream(device, 0).clone()).collect();
        let (buffers, pages) = arenas::allocate(plan, gpus, &files)?;
        static ALLOCATED: AtomicU64 = AtomicU64::new(0);
        let id = ALLOCATED.fetch_add(1, Ordering::Relaxed);
        let buffers = buffers.into_iter().map(|region| Region { owner: Some(id), ..region }).collect();
        let memory = Self { id, buffers, gpu_streams, files, pages };
        if let Some(gpu_stream) = memory.gpu_streams.first() {
            let word = memory.buffer(plan.ports.fault).part(std::mem::offset_of!(Fault, steps_begun) as u64, 4);
            let address = word.host_address().expect("the verifier keeps this port on the host");
            // SAFETY: the word is aligned, and no stream is waited for once the memory has been dropped.
            gpu_stream.deadline.follow(move || unsafe { (address as *const u32).read_volatile() });
        }
        Ok(memory)
    }

    pub fn buffer(&self, buffer: BufferId) -> Region {
        self.buffers[buffer.index()]
    }

    /// A weight's bytes in its file, wherever the plan keeps it.
    pub fn weight_in_file(&self, plan: &Plan, buffer: BufferId) -> Option<&[u8]> {
        let buffer = &plan.buffers[buffer.index()];
        let Role::Weight(contents) = &buffer.role else { return None };
        Some(&self.files[contents.file as usize].mapping()[contents.offset as usize..][..buffer.bytes as usize])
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
            assert!(
                from.bytes == to.bytes && to.is_writable() && self.owns(from) && self.owns(to),
                "a copy from {from:?} to {to:?}"
            );
            if let (Some(source), Some(target)) = (from.host_address(), to.host_address()) {
                // SAFETY: both regions are live, and nothing else is using them.
                unsafe { std::ptr::copy(source as *const u8, target as *mut u8, from.bytes as usize) };
            } else if let (Some(device), Some(transfer)) = (from.device().or(to.device()), from.transfer_to(to)) {
                let gpu_stream = &self.gpu_streams[device as usize];
                // SAFETY: as above, and the copy ends before this function does.
                unsafe { gpu_stream.enter()?.copy(gpu_stream.stream, transfer, from.bytes) }?;
                queued = true;
            }
        }
        if queued { self.finish() } else { Ok(()) }
    }

    pub fn zero(&self, regions: impl IntoIterator<Item = Region>) -> Result<()> {
        for region in regions.into_iter().filter(|region| region.bytes > 0) {
            assert!(region.is_writable() && self.owns(region), "zeroing {region:?}");
            match region.base {
                Base::Gpu { device, address } => {
                    let gpu_stream = &self.gpu_streams[device as usize];
                    // SAFETY: the region is live, and the stream is waited for below.
                    unsafe { gpu_stream.enter()?.zero(gpu_stream.stream, address, region.bytes) }?;
                }
                // SAFETY: the region is live and writable, and nothing else is using it.
                Base::Host { address: host, .. } | Base::Pinned { host, .. } | Base::PartlyPinned { host, .. } => unsafe {
                    (host as *mut u8).write_bytes(0, region.bytes as usize);
                },
            }
        }
        self.finish()
    }

    fn owns(&self, region: Region) -> bool {
        region.owner.is_none_or(|owner| owner == self.id)
    }

    fn finish(&self) -> Result<()> {
        self.gpu_streams.iter().try_for_each(GpuStream::finish)
    }
}

/// The driver would otherwise take the next allocation at the same address for pinned, and copy to the old pages.
impl Drop for Memory {
    fn drop(&mut self) {
        // Unpinning waits for the GPUs. One that hangs or has failed ends the process anyway.
        let is_idle = |gpu_stream: &GpuStream| gpu_stream.enter().and_then(|driver| driver.is_idle(gpu_stream.stream));
        let all_idle = self.gpu_streams.iter().all(|gpu_stream| matches!(is_idle(gpu_stream), Ok(true)));
        let Some(Ok(driver)) = self.gpu_streams.first().filter(|_| all_idle).map(GpuStream::enter) else { return };
        for (pages, _) in self.pages.iter().filter(|(_, is_pinned)| *is_pinned) {
            // SAFETY: no GPU is using the pages, and no region of this memory is used after it.
            _ = unsafe { driver.unpin(pages.as_ptr() as usize) };
        }
    }
}
