//! The third pass: each buffer's size, role and address.
//!
//! What the programs need comes first. The expert caches then take what is left of each GPU, offloaded experts what is
//! left of the host, and the conversations are pinned if there is still room. A buffer is placed once, and never moves.

mod arenas;
mod demand;
mod driver;
mod experts;
mod liveness;
mod usage;

use crate::gguf::Shard;
use crate::graph::{Graph, Pack};
use crate::layout::Options;
use crate::lower::{Lowered, Region};
use arenas::Arenas;
use demand::{Demand, Home};
use std::sync::Arc;
use strata_plan::{Access, Arena, Buffer, Extent, Place, Target, Vision};

/// The margin in each GPU's overhead has room for the page tables of this much.
const MOST_PINNED_CONVERSATION_BYTES: u64 = 16 << 30;

pub(crate) struct MemoryPlan {
    pub arenas: Vec<Arena>,
    pub buffers: Vec<Buffer>,
    /// What each of the plan's files is.
    pub files: Vec<Origin>,
    /// With what the kernels, the graphs and the CPU's workspace add to its overheads.
    pub target: Target,
}

pub(crate) enum Origin {
    Pack(Pack),
    Shard(Arc<Shard>),
}

pub(crate) fn plan(graph: &Graph, lowered: &Lowered, target: &Target, options: &Options) -> MemoryPlan {
    let usages = usage::survey(graph, lowered, options);
    let (demands, files) = demand::demands(graph, lowered, &usages, target.devices.len());
    let mut arenas = Arenas::new(demands.len());
    let mut host_bytes: u64 = 0;
    for (id, Demand { bytes, home, .. }) in demands.iter().enumerate() {
        match home {
            &Home::Own { arena, place } => arenas.append(id, arena, place, *bytes),
            &Home::Mapped { arena, range, resident } => {
                arenas.map(id, arena, range, *bytes);
                host_bytes += if resident { *bytes } else { 0 };
            }
            Home::Conversations => host_bytes += bytes,
            Home::Scratch { .. }
            | Home::AfterScratch { .. }
            | Home::ExpertCache { .. }
            | Home::Offloaded(_)
            | Home::Embeddings { .. } => {}
        }
    }
    arenas.overlay_scratch(&demands, &usages);
    for (id, demand) in demands.iter().enumerate() {
        if let Home::AfterScratch { device } = demand.home {
            arenas.append(id, demand::SCRATCH, Place::Gpu { device }, demand.bytes);
        }
    }
    let host_bytes = arenas.bytes_in(Place::Host).saturating_add(host_bytes);

    let mut target = target.clone();
    target.host.overhead_bytes +=
        lowered.workspace_bytes + graph.vision.as_ref().map_or(0, Vision::host_overhead_bytes);
    let ram = target.host.budget_bytes.saturating_sub(host_bytes.saturating_add(target.host.overhead_bytes));
    experts::place_embeddings(&mut arenas, &demands, ram, target.host.pinned_budget_bytes);
    let pinned = arenas.pinned_bytes();
    let most_pinned = pinned.saturating_add(experts::offloaded_bytes(&demands)).min(target.host.pinned_budget_bytes);
    let pinnable = target.host.pinned_budget_bytes.saturating_sub(pinned);
    experts::place_offloaded(&mut arenas, &demands, ram.saturating_sub(pinned), pinnable, target.devices.len());
    for (index, device) in (0..).zip(&mut target.devices) {
        device.overhead_bytes += driver::bytes(lowered, index, most_pinned);
        let taken = arenas.bytes_in(Place::Gpu { device: index }).saturating_add(device.overhead_bytes);
        let spare = device.budget_bytes.saturating_sub(taken);
        let start = decode_scratch_end(&arenas, lowered, &demands, &usages, index);
        experts::place_caches(&mut arenas, &demands, index, start, spare, options.placement.slots);
    }

    let host = &target.host;
    let conversations = graph.ports.conversations.index();
    if let Demand { bytes, home: Home::Conversations, .. } = demands[conversations] {
        // A GPU copies to pinned memory ten times as fast.
        let room = host.pinned_budget_bytes.saturating_sub(arenas.pinned_bytes());
        let pins = !target.devices.is_empty() && bytes <= room.min(MOST_PINNED_CONVERSATION_BYTES);
        arenas.append(conversations, "conversations", if pins { Place::Pinned } else { Place::Host }, bytes);
    }

    let (arenas, spans) = arenas.finish();
    let buffers = lowered.buffers.iter().zip(demands).zip(spans).map(|((buffer, demand), span)| Buffer {
        name: buffer.name.clone(),
        arena: span.arena,
        offset: span.offset,
        bytes: span.bytes,
        role: demand.role,
    });
    MemoryPlan { arenas, buffers: buffers.collect(), files, target }
}

/// How far into a GPU's scratch arena any program but a prefill chunk or the image encoder reaches.
fn decode_scratch_end(
    arenas: &Arenas,
    lowered: &Lowered,
    demands: &[Demand],
    usages: &[usage::Usage],
    device: u32,
) -> u64 {
    let is_decode = |program: usize| lowered.programs[program].kind.is_graph();
    let scratch = (0..usages.len()).filter(|&id| matches!(demands[id].home, Home::Scratch { .. }));
    let used = scratch.filter(|&id| usages[id].life.is_some_and(|life| is_decode(life.program)));
    used.filter_map(|id| arenas.end_in(id, demand::SCRATCH, Place::Gpu { device })).max().unwrap_or(0)
}

impl MemoryPlan {
    /// A step's accesses, now that its buffers have sizes and places.
    pub fn resolve(&self, regions: &[Region]) -> Vec<Access> {
        let arena = |access: Access| &self.arenas[self.buffers[access.buffer.index()].arena as usize];
        let access = |region: &Region| match *region {
            Region::Exact(access) => access,
            Region::Whole { buffer, mode } => {
                Access { buffer, mode, offset: 0, extent: Extent::fixed(self.buffers[buffer.index()].bytes) }
            }
            Region::IfPinned(access) if arena(access).pinned_bytes() > 0 => access,
            // The kernel keeps its parameter, which it is never told to read, so that gets none of the control record.
            Region::IfPinned(_) => Access { extent: Extent::fixed(0), ..self.resolve(&regions[..1])[0] },
        };
        regions.iter().map(access).collect()
    }
}
