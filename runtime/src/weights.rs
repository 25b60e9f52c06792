//! Loads the weights on all cores, and checks each piece's hash on the way.

use crate::driver::{Pinned, Transfer};
use crate::files::OpenFile;
use crate::gpu_stream::GpuStream;
use crate::gpus::Gpus;
use crate::memory::{Memory, Region};
use crate::{Error, Result};
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use strata_plan::{HASH_PIECE_BYTES, Hash, Place, Plan, Role};

/// Large enough to fill the link.
const SLOT_BYTES: u64 = 2 << 20;
/// Small enough to be hashed while still in the core's own cache.
const READ_BYTES: usize = 256 << 10;
/// One is filled while the other is on its way.
const SLOTS: u64 = 2;
/// More would only queue for the link.
const MAX_THREADS: usize = 16;

struct Piece<'a> {
    name: &'a str,
    file: &'a OpenFile,
    file_index: usize,
    offset: u64,
    hash: &'a Hash,
    target: Region,
    /// It goes to a GPU whose later allocations would compete with the file cache.
    shares_ram: bool,
}

/// A GPU that shares the host's memory cannot count on taking it from the file cache, which a build has just filled
/// with these very weights. If too little is free, they leave the cache first.
pub fn make_room(plan: &Plan, gpus: &Gpus, files: &[OpenFile]) -> Result<()> {
    for (device, _) in gpus.cards.iter().enumerate().filter(|(_, card)| card.info.integrated) {
        if gpus.free_bytes(device as u32)? < plan.bytes_in(Place::Gpu { device: device as u32 }) {
            files.iter().for_each(|each| strata_system::drop_file_cache(each.file()));
        }
    }
    Ok(())
}

/// For each thread, its pinned memory if there is a GPU.
pub struct Loader(Vec<Option<Staging>>);

impl Loader {
    /// Comes before the arenas are allocated, after which the system may pin no more.
    pub fn new(plan: &Plan, gpus: &Gpus, threads: usize) -> Result<Self> {
        let weights = plan.buffers.iter().filter(|each| matches!(&each.role, Role::Weight(own) if !own.in_place));
        let pieces = weights.map(|buffer| buffer.bytes).sum::<u64>().div_ceil(HASH_PIECE_BYTES);
        let staging = |_| (!gpus.cards.is_empty()).then(|| Staging::new(gpus)).transpose();
        (0..threads.min(MAX_THREADS).min(pieces as usize).max(1)).map(staging).collect::<Result<_>>().map(Self)
    }

    pub fn load(self, plan: &Plan, gpus: &Gpus, memory: &Memory) -> Result<()> {
        let (pieces, next) = (pieces(plan, gpus, memory), AtomicUsize::new(0));
        let work = |mut staging: Option<Staging>| {
            // On Windows, threads that share a handle read one at a time.
            let reopen = |each: &OpenFile| File::open(each.path()).map_err(|error| Error::file(each.path(), error));
            let handles = memory.files.iter().map(reopen).collect::<Result<Vec<_>>>()?;
            let mut queue = std::iter::from_fn(|| pieces.get(next.fetch_add(1, Ordering::Relaxed)));
            let loaded = queue.try_for_each(|piece| piece.load(&handles[piece.file_index], staging.as_mut()));
            next.store(pieces.len(), Ordering::Relaxed);
            loaded.and(staging.map_or(Ok(()), Staging::release))
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> = self.0.into_iter().map(|staging| scope.spawn(|| work(staging))).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

/// In the order of the files, which a cold disk reads fastest.
fn pieces<'a>(plan: &'a Plan, gpus: &Gpus, memory: &'a Memory) -> Vec<Piece<'a>> {
    let mut pieces = Vec::new();
    for (id, buffer) in (0..).map(strata_plan::BufferId).zip(&plan.buffers) {
        let Role::Weight(contents) = &buffer.role else { continue };
        for (start, bytes, hash) in contents.pieces(buffer.bytes).filter(|_| !contents.in_place) {
            let target = memory.buffer(id).part(start, bytes);
            let (name, file_index, offset) = (&buffer.name, contents.file as usize, contents.offset + start);
            let shares_ram = target.device().is_some_and(|device| gpus.cards[device as usize].info.integrated);
            pieces.push(Piece { name, file: &memory.files[file_index], file_index, offset, hash, target, shares_ram });
        }
    }
    pieces.sort_by_key(|piece| (piece.file_index, piece.offset));
    pieces
}

impl Piece<'_> {
    fn load(&self, handle: &File, staging: Option<&mut Staging>) -> Result<()> {
        let bytes = self.target.bytes() as usize;
        let mut hasher = blake3::Hasher::new();
        match self.target.host_address() {
            Some(_) if !self.target.is_writable() => {
                hasher.update(&self.file.mapping()[self.offset as usize..][..bytes]);
            }
            Some(address) => {
                // SAFETY: the piece lies in a live arena, and no other piece overlaps it.
                let target = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) };
                self.read(handle, target, &mut hasher)?;
            }
            None => {
                staging.expect("every thread has staging where there is a GPU").upload(self, handle, &mut hasher)?
            }
        }
        if self.shares_ram {
            strata_system::drop_cached_range(handle, self.offset, self.target.bytes());
        }
        if hasher.finalize() == *self.hash {
            return Ok(());
        }
        let (name, start, end) = (self.name, self.offset, self.offset + self.target.bytes());
        Err(Error::file(
            self.file.path(),
            format!(
                "the weights are damaged: bytes {start} to {end}, of `{name}`, do not have the plan's hash; \
                 delete this file and build the plan again"
            ),
        ))
    }

    /// Goes on from where the hasher is.
    fn read(&self, handle: &File, bytes: &mut [u8], hasher: &mut blake3::Hasher) -> Result<()> {
        for part in bytes.chunks_mut(READ_BYTES) {
            strata_system::read_at(handle, part, self.offset + hasher.count())
                .map_err(|error| Error::file(self.file.path(), format!("cannot read `{}`: {error}", self.name)))?;
            hasher.update(part);
        }
        Ok(())
    }
}

/// One thread's pinned memory.
struct Staging {
    memory: Pinned,
    /// For each slot, a stream on each device.
    gpu_streams: Vec<Vec<GpuStream>>,
    turn: u64,
}

impl Staging {
    fn new(gpus: &Gpus) -> Result<Self> {
        let slot = |_| (0..gpus.cards.len() as u32).map(|device| gpus.gpu_stream(device, 0).sibling()).collect();
        let gpu_streams = (0..SLOTS).map(slot).collect::<Result<_>>()?;
        Ok(Self { memory: gpus.gpu_stream(0, 0).allocate_staging(SLOTS * SLOT_BYTES)?, gpu_streams, turn: 0 })
    }

    fn upload(&mut self, piece: &Piece, handle: &File, hasher: &mut blake3::Hasher) -> Result<()> {
        let (device, address) = piece.target.device().zip(piece.target.device_address()).expect("a piece for a GPU");
        for start in (0..piece.target.bytes()).step_by(SLOT_BYTES as usize) {
            self.turn = (self.turn + 1) % SLOTS;
            let gpu_streams = &self.gpu_streams[self.turn as usize];
            gpu_streams.iter().try_for_each(GpuStream::finish)?;
            let bytes = SLOT_BYTES.min(piece.target.bytes() - start);
            let from = self.memory.host + (self.turn * SLOT_BYTES) as usize;
            // SAFETY: the slot is this thread's own, and its last copy has ended.
            let slot = unsafe { std::slice::from_raw_parts_mut(from as *mut u8, bytes as usize) };
            piece.read(handle, slot, hasher)?;
            let gpu_stream = &gpu_streams[device as usize];
            // SAFETY: the slot is left alone until the lane has finished, and no other piece overlaps this one.
            unsafe {
                gpu_stream.enter()?.copy(gpu_stream.stream, Transfer::ToDevice { from, to: address + start }, bytes)
            }?;
        }
        Ok(())
    }

    fn release(self) -> Result<()> {
        self.gpu_streams.iter().flatten().try_for_each(GpuStream::finish)?;
        // SAFETY: every copy from the memory has ended.
        Ok(unsafe { self.gpu_streams[0][0].enter()?.free_pinned(self.memory) }?)
    }
}
