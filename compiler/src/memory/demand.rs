//! What each buffer needs: its size, its role, and the kind of memory.

use super::Origin;
use super::arenas::FileRange;
use super::usage::Usage;
use crate::graph::{Graph, Pack, Storage};
use crate::lower::Lowered;
use crate::pack::{Index, piece_count};
use crate::partition::Kind;
use strata_plan::{Contents, Extent, Place, Role};

/// The arena that holds a device's scratch and its expert caches.
pub(super) const SCRATCH: &str = "scratch";
/// The arena that holds a GPU's weights.
pub(super) const WEIGHTS: &str = "weights";

pub(super) struct Demand {
    /// For an expert cache, the most that it can use.
    pub bytes: u64,
    pub role: Role,
    pub home: Home,
}

pub(super) enum Home {
    /// Bytes of its own in this arena.
    Own { arena: &'static str, place: Place },
    /// Bytes that it shares with buffers that are live at other times.
    Scratch { arena: String, place: Place },
    /// Bytes of its own at the end of a GPU's scratch, which an expert cache may use between chunks.
    AfterScratch { device: u32 },
    /// Its place in a mapped file. It counts against the RAM if it is `resident`.
    Mapped { arena: &'static str, range: FileRange, resident: bool },
    ExpertCache {
        device: u32,
        slot_bytes: u64,
        /// The index of the weight, unless it is the draft block's.
        trunk_experts: Option<usize>,
    },
    /// The best kind of host memory that is left, or else its place in the pack.
    Offloaded(FileRange),
    /// Pinned memory if the host has room, or else this GPU.
    Embeddings { device: u32 },
    /// Host memory, pinned if the experts leave room.
    Conversations,
}

/// Also gives the files that the weights are in.
pub(super) fn demands(graph: &Graph, lowered: &Lowered, usages: &[Usage], gpus: usize) -> (Vec<Demand>, Vec<Origin>) {
    let indexes: Vec<_> = graph.packs.iter().map(|(&pack, weights)| (pack, Index::of(weights))).collect();
    let mut files: Vec<_> = graph.packs.keys().copied().map(Origin::Pack).collect();
    let packed = |pack: Pack, index: usize| {
        let (file, (_, layout)) = (0..).zip(&indexes).find(|(_, (own, _))| *own == pack).expect("it has a weight");
        let (bytes, offset) = (graph.packs[&pack][index].bytes(), layout.offsets[index]);
        let contents = Contents { file, offset, hashes: vec![[0; 32]; piece_count(bytes)], in_place: false };
        (bytes, Role::Weight(contents), FileRange { file, file_bytes: layout.bytes, offset })
    };
    let shared = if gpus > 0 { Place::Pinned } else { Place::Host };

    let demands = lowered.buffers.iter().zip(usages).map(|(buffer, usage)| {
        let (bytes, owner) = (usage.bytes, buffer.device);
        let on_gpu = (owner as usize) < gpus;
        let device = if on_gpu { Place::Gpu { device: owner } } else { Place::Host };
        let own = |arena, place, role| Demand { bytes, role, home: Home::Own { arena, place } };
        let scratch = |arena, place| Demand { bytes, role: Role::Scratch, home: Home::Scratch { arena, place } };
        // GPUs work on different chunks at once, so no two share scratch on the host.
        let on_host =
            |name: &str| scratch(if owner == 0 { name.into() } else { format!("{name} of GPU {owner}") }, shared);
        let kv_cache = |place| {
            let Extent { per_span, span, .. } = usage.extent;
            Demand {
                bytes: bytes.max(per_span.into()),
                ..own("cache", place, Role::PerPosition { bytes: per_span, span })
            }
        };
        match buffer.kind {
            Kind::Plain(Storage::Packed { pack, index }) => {
                let (bytes, role, range) = packed(pack, index);
                let home = match on_gpu && !usage.by_host {
                    true => Home::Own { arena: WEIGHTS, place: device },
                    false => Home::Mapped { arena: pack.arena_name(), range, resident: true },
                };
                Demand { bytes, role, home }
            }
            Kind::Plain(Storage::InPlace(ref tensor)) => {
                let (file, offset) = (files.len() as u32, tensor.offset);
                files.push(Origin::Shard(tensor.shard.clone()));
                let range = FileRange { file, file_bytes: tensor.shard.bytes, offset };
                let role = Role::Weight(Contents { file, offset, hashes: Vec::new(), in_place: true });
                Demand { bytes: tensor.bytes, role, home: Home::Mapped { arena: "table", range, resident: false } }
            }
            Kind::Plain(Storage::Scratch) if on_gpu && usage.by_host => on_host("staging"),
            Kind::Plain(Storage::Scratch) => scratch(SCRATCH.into(), device),
            Kind::Plain(Storage::Recurrent) => own("state", device, Role::Recurrent),
            Kind::Plain(Storage::PerPosition) => kv_cache(device),
            Kind::Plain(Storage::ChunkResult) if on_gpu => {
                Demand { bytes, role: Role::Exchange, home: Home::AfterScratch { device: owner } }
            }
            Kind::Plain(Storage::Exchange | Storage::ChunkResult) => own("exchange", device, Role::Exchange),
            Kind::Plain(Storage::Conversations) if bytes > 0 => {
                Demand { bytes, role: Role::Exchange, home: Home::Conversations }
            }
            // Nothing can be allocated empty, so conversations without room have no arena of their own.
            Kind::Plain(Storage::Port | Storage::Conversations) => own("ports", shared, Role::Exchange),
            Kind::SendBuffer => on_host("hand-off"),
            Kind::PagedCache => kv_cache(shared),
            Kind::PageDirectory(of) => own("cache", device, Role::Directory { of }),
            Kind::OffloadedExperts { pack, index } => {
                let (bytes, role, range) = packed(pack, index);
                Demand { bytes, role, home: Home::Offloaded(range) }
            }
            Kind::Embeddings { pack, index } => {
                let (bytes, role, _) = packed(pack, index);
                Demand { bytes, role, home: Home::Embeddings { device: owner } }
            }
            Kind::StreamedWeight { pack, index } => {
                let (bytes, role, _) = packed(pack, index);
                // Pinned memory is worth more to the experts, which every token reads.
                Demand { bytes, role, home: Home::Own { arena: pack.arena_name(), place: Place::Host } }
            }
            Kind::ExpertCache { experts, slot_bytes } => Demand {
                bytes: usages[experts.index()].bytes,
                role: Role::Slots { experts, slot_bytes },
                home: Home::ExpertCache {
                    device: owner,
                    slot_bytes: slot_bytes.into(),
                    trunk_experts: matches!(lowered.buffers[experts].kind.packed(), Some((Pack::Model, _)))
                        .then_some(experts.index()),
                },
            },
        }
    });
    (demands.collect(), files)
}
