//! Where bytes live: files, arenas and buffers.

pub type Hash = [u8; 32];

/// Weights are hashed in pieces of this size, so that loading can check them in parallel.
pub const HASH_PIECE_BYTES: u64 = 8 << 20;
/// Every buffer starts at a multiple of this, except in a mapped GGUF shard.
pub const BUFFER_ALIGNMENT: u64 = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct WeightFile {
    /// Relative to the plan's folder, with `/` between the parts.
    pub path: String,
    pub bytes: u64,
    /// BLAKE3 of the first `identity_bytes`, which tells this file from another of the same size.
    pub identity: Hash,
    pub identity_bytes: u64,
}

/// One allocation, made at start.
#[derive(Clone, Debug, PartialEq)]
pub struct Arena {
    pub name: String,
    pub place: Place,
    pub bytes: u64,
}

impl Arena {
    pub fn pinned_bytes(&self) -> u64 {
        match self.place {
            Place::Pinned => self.bytes,
            Place::PartlyPinned { bytes } => bytes,
            Place::Host | Place::Mapped { .. } | Place::Gpu { .. } => 0,
        }
    }

    pub fn pinned_share(&self) -> f64 {
        self.pinned_bytes() as f64 / self.bytes.max(1) as f64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// Ordinary host memory.
    Host,
    /// Page-locked host memory, which every GPU can address.
    Pinned,
    /// A whole file of [`crate::Plan::files`], mapped read-only on the host.
    Mapped { file: u32 },
    /// Memory of one of [`crate::Target::devices`].
    Gpu { device: u32 },
    /// Host memory for offloaded experts, of which `bytes` are page-locked: the same share of each buffer, from its start.
    PartlyPinned { bytes: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub u32);

impl BufferId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Buffer {
    pub name: String,
    pub arena: u32,
    pub offset: u64,
    pub bytes: u64,
    pub role: Role,
}

/// All that the runtime needs in order to load, reset, snapshot and roll back a model that it does not know.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// Never written after loading.
    Weight(Contents),
    /// Lives within one run of one program, from its first write to its last use. Others share its bytes.
    Scratch,
    /// Kept from one run to the next, but no part of a conversation: ports, and what a chunk leaves for the head.
    Exchange,
    /// An entry of `bytes` for every `span` positions of the KV pool. A run writes only the entries that its rows
    /// complete, and reads only those and its sequences' earlier ones.
    PerPosition { bytes: u32, span: u32 },
    /// An equal part for each sequence. It is zero at position 0, and valid for one position only, so going back needs a saved copy.
    Recurrent,
    /// On a GPU: copies of some of the experts in a weight on the host, each of `slot_bytes`. The runtime chooses which.
    /// A chunk's scratch may lie over them. If the weight is mapped, it is read from disk as far as RAM is short.
    Slots { experts: BufferId, slot_bytes: u32 },
    /// Lists the entries of a per-position buffer that have copies elsewhere; all zeros lists none. A step that writes
    /// that buffer updates this one, and the runtime zeroes this one when it writes that.
    Directory { of: BufferId },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Contents {
    pub file: u32,
    pub offset: u64,
    /// BLAKE3 of each [`HASH_PIECE_BYTES`] of the buffer. A format 1 plan has none for a table that is `in_place`.
    pub hashes: Vec<Hash>,
    /// A table whose rows are read from its GGUF shard as they are needed. It is never loaded, or hashed at start.
    pub in_place: bool,
}

impl Contents {
    /// The start, the length and the hash of each piece of a buffer of `bytes`.
    pub fn pieces(&self, bytes: u64) -> impl Iterator<Item = (u64, u64, &Hash)> {
        let starts = (0..bytes).step_by(HASH_PIECE_BYTES as usize);
        starts.zip(&self.hashes).map(move |(start, hash)| (start, HASH_PIECE_BYTES.min(bytes - start), hash))
    }
}
