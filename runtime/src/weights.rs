//! Loads the weights on all cores, and checks each piece's hash on the way.

use crate::driver::{Pinned, Transfer};
use crate::files::OpenFile;
use crate::gpus::{Gpus, Lane};
use crate::memory::{Memory, Region};
use crate::{Error, Result};
use std::sync::atomic::{AtomicUsize, Ordering};
use strata_plan::{HASH_PIECE_BYTES, Hash, Place, Plan, Role};

/// Small enough to be hashed while still in the core's cache, and large enough to fill the link.
const SLOT_BYTES: u64 = 2 << 20;
/// One is filled while the other is on its way.
const SLOTS: u64 = 2;
/// More would only queue for the link.
const MAX_THREADS: usize = 16;

struct Piece<'a> {
    name: &'a str,
    file: &'a OpenFile,
    offset: u64,
    hash: &'a Hash,
    target: Region,
}

/// A GPU that shares the host's memory cannot count on taking it from the file cache, which a build has just filled
/// with these very weights. If too little is free, they leave the cache first.
pub fn make_room(plan: &Plan, gpus: &Gpus, files: &[OpenFile]) -> Result<()> {
    for (device, _) in gpus.cards.iter().enumerate().filter(|(_, card)| card.info.integrated) {
        if gpus.free_bytes(device as u32)? < plan.bytes_in(Place::Gpu { device: device as u32 }) {
            files.iter().for_each(|each| strata_system::drop_file_cache(&each.file));
        }
    }
    Ok(())
}

pub fn load(plan: &Plan, gpus: &Gpus, memory: &Memory, threads: usize) -> Result<()> {
    let pieces = pieces(plan, memory);
    let total_bytes: u64 = pieces.iter().map(|piece| piece.target.bytes).sum();
    let threads = threads.min(MAX_THREADS).min(total_bytes.div_ceil(HASH_PIECE_BYTES) as usize).max(1);
    let next = AtomicUsize::new(0);
    let work = || {
        let mut staging = None;
        let mut queue = std::iter::from_fn(|| pieces.get(next.fetch_add(1, Ordering::Relaxed)));
        let loaded = queue.try_for_each(|piece| piece.load(gpus, &mut staging));
        next.store(pieces.len(), Ordering::Relaxed);
        loaded.and(staging.map_or(Ok(()), Staging::release))
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// In the order of the files, which a cold disk reads fastest.
fn pieces<'a>(plan: &'a Plan, memory: &'a Memory) -> Vec<Piece<'a>> {
    let mut pieces = Vec::new();
    for (id, buffer) in (0..).map(strata_plan::BufferId).zip(&plan.buffers) {
        let Role::Weight(contents) = &buffer.role else { continue };
        for (start, bytes, hash) in contents.pieces(buffer.bytes) {
            let target = memory.buffer(id).part(start, bytes);
            let file = &memory.files[contents.file as usize];
            pieces.push(Piece { name: &buffer.name, file, offset: contents.offset + start, hash, target });
        }
    }
    pieces.sort_by_key(|piece| (piece.file.path.as_os_str(), piece.offset));
    pieces
}

impl Piece<'_> {
    fn load(&self, gpus: &Gpus, staging: &mut Option<Staging>) -> Result<()> {
        let bytes = self.target.bytes as usize;
        let hash = match self.target.host_address() {
            Some(_) if !self.target.is_writable() => blake3::hash(&self.file.mapping[self.offset as usize..][..bytes]),
            Some(address) => {
                // SAFETY: the piece lies in a live arena, and no other piece overlaps it.
                let target = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) };
                self.read(0, target)?;
                blake3::hash(target)
            }
            None => match staging {
                Some(staging) => staging.upload(self)?,
                None => staging.insert(Staging::new(gpus)?).upload(self)?,
            },
        };
        if hash == *self.hash {
            return Ok(());
        }
        let (name, start, end) = (self.name, self.offset, self.offset + self.target.bytes);
        Err(Error::file(
            &self.file.path,
            format!(
                "the weights are damaged: bytes {start} to {end}, of `{name}`, do not have the plan's hash; \
                 delete this file and build the plan again"
            ),
        ))
    }

    fn read(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        strata_system::read_at(&self.file.file, bytes, self.offset + start)
            .map_err(|error| Error::file(&self.file.path, format!("cannot read `{}`: {error}", self.name)))
    }
}

/// One thread's pinned memory.
struct Staging {
    memory: Pinned,
    /// For each slot, a stream on each device.
    lanes: Vec<Vec<Lane>>,
    turn: u64,
}

impl Staging {
    fn new(gpus: &Gpus) -> Result<Self> {
        let slot = |_| (0..gpus.cards.len() as u32).map(|device| gpus.lane(device, 0).sibling()).collect();
        let lanes = (0..SLOTS).map(slot).collect::<Result<_>>()?;
        Ok(Self { memory: gpus.lane(0, 0).enter()?.allocate_pinned(SLOTS * SLOT_BYTES)?, lanes, turn: 0 })
    }

    fn upload(&mut self, piece: &Piece) -> Result<blake3::Hash> {
        let (device, address) = piece.target.device().zip(piece.target.device_address()).expect("a piece for a GPU");
        let mut hasher = blake3::Hasher::new();
        for start in (0..piece.target.bytes).step_by(SLOT_BYTES as usize) {
            self.turn = (self.turn + 1) % SLOTS;
            let lanes = &self.lanes[self.turn as usize];
            lanes.iter().try_for_each(Lane::finish)?;
            let bytes = SLOT_BYTES.min(piece.target.bytes - start);
            let from = self.memory.host + (self.turn * SLOT_BYTES) as usize;
            // SAFETY: the slot is this thread's own, and its last copy has ended.
            let slot = unsafe { std::slice::from_raw_parts_mut(from as *mut u8, bytes as usize) };
            piece.read(start, slot)?;
            hasher.update(slot);
            let lane = &lanes[device as usize];
            // SAFETY: the slot is left alone until the lane has finished, and no other piece overlaps this one.
            unsafe { lane.enter()?.copy(lane.stream, Transfer::ToDevice { from, to: address + start }, bytes) }?;
        }
        Ok(hasher.finalize())
    }

    fn release(self) -> Result<()> {
        self.lanes.iter().flatten().try_for_each(Lane::finish)?;
        // SAFETY: every copy from the memory has ended.
        Ok(unsafe { self.lanes[0][0].enter()?.free_pinned(self.memory) }?)
    }
}
