//! Gives every buffer its size, its role and its place in an arena.

use super::Options;
use super::files::Origin;
use super::liveness::{self, Lifetime};
use super::lower::Lowered;
use super::tiers::PINNED_ARENA;
use crate::graph::{Graph, Storage};
use crate::pack::{Index, piece_count};
use strata_plan::abi::{Control, Fault, MAX_WINDOW, Shortlist};
use strata_plan::{Access, Arena, BUFFER_ALIGNMENT, Buffer, BufferId, Contents, Extent, Place, Queue, Role};

#[derive(Default)]
pub(super) struct Memory {
    pub arenas: Vec<Arena>,
    pub buffers: Vec<Buffer>,
    /// What each of the plan's files is.
    pub origins: Vec<Origin>,
}

/// What the programs do with one buffer.
#[derive(Clone, Copy)]
struct Usage {
    bytes: u64,
    extent: Extent,
    by_host: bool,
    /// The last program to use it, and its first and last step there.
    life: Option<(usize, usize, usize)>,
}

pub(super) fn place(graph: &Graph, lowered: &Lowered, gpu: bool, options: &Options) -> Memory {
    let usages = survey(graph, lowered, options);
    let indexes: Vec<_> = graph.packs.iter().map(|weights| Index::of(weights)).collect();
    let shared = if gpu { Place::Pinned } else { Place::Host };
    let mut memory = Memory { origins: (0..indexes.len()).map(Origin::Pack).collect(), ..Memory::default() };

    for ((node, &home), usage) in lowered.buffers.iter().zip(&lowered.homes).zip(&usages) {
        let offloaded = lowered.offload.slots.contains_key(&BufferId(memory.buffers.len() as u32));
        let device = if gpu { Place::Gpu { device: home } } else { Place::Host };
        // GPUs work on different chunks at once, so no two share scratch on the host.
        let own = |name: &str| if home == 0 { name.into() } else { format!("{name} of GPU {home}") };
        let mut bytes = usage.bytes;
        let ((arena, offset), role) = match &node.storage {
            &Storage::Packed { pack, index } => {
                bytes = graph.packs[pack][index].bytes();
                let (file, offset) = (pack as u32, indexes[pack].offsets[index]);
                let at = match gpu && !usage.by_host {
                    true if offloaded => memory.append(PINNED_ARENA, shared, bytes),
                    true => memory.append("weights", device, bytes),
                    false => (memory.mapped(["weights", "draft weights"][pack], file, indexes[pack].bytes), offset),
                };
                (at, Role::Weight(Contents { file, offset, hashes: vec![[0; 32]; piece_count(bytes)] }))
            }
            Storage::InPlace(tensor) => {
                bytes = tensor.bytes;
                let (file, offset) = (memory.origins.len() as u32, tensor.offset);
                memory.origins.push(Origin::Shard(tensor.shard.clone()));
                let arena = memory.mapped("table", file, tensor.shard.bytes);
                ((arena, offset), Role::Weight(Contents { file, offset, hashes: Vec::new() }))
            }
            Storage::Scratch if gpu && usage.by_host => ((memory.arena(&own("staging"), shared), 0), Role::Scratch),
            Storage::HandOff => ((memory.arena(&own("hand-off"), shared), 0), Role::Scratch),
            Storage::Scratch => ((memory.arena("scratch", device), 0), Role::Scratch),
            &Storage::Slots { experts, slot_bytes } => {
                ((memory.arena("scratch", device), 0), Role::Slots { experts, slot_bytes })
            }
            Storage::Recurrent => (memory.append("state", device, bytes), Role::Recurrent),
            Storage::PerPosition | Storage::Paged => {
                let Extent { per_span, span, .. } = usage.extent;
                bytes = bytes.max(per_span.into());
                let place = if matches!(node.storage, Storage::Paged) { shared } else { device };
                (memory.append("cache", place, bytes), Role::PerPosition { bytes: per_span, span })
            }
            &Storage::Directory(of) => (memory.append("cache", device, bytes), Role::Directory { of }),
            Storage::Exchange => (memory.append("exchange", device, bytes), Role::Exchange),
            Storage::Port => (memory.append("ports", shared, bytes), Role::Exchange),
            // With no room asked for, it makes no arena of its own, since nothing can be allocated empty.
            Storage::Conversations if bytes == 0 => (memory.append("ports", shared, 0), Role::Exchange),
            Storage::Conversations => (memory.append("conversations", Place::Host, bytes), Role::Exchange),
        };
        memory.buffers.push(Buffer { name: node.name.clone(), arena, offset, bytes, role });
    }
    memory.overlay_scratch(&usages);
    memory
}

fn survey(graph: &Graph, lowered: &Lowered, options: &Options) -> Vec<Usage> {
    let unused = Usage { bytes: 0, extent: Extent::fixed(0), by_host: false, life: None };
    let mut usages = vec![unused; lowered.buffers.len()];
    let (ports, rows) = (&graph.ports, u64::from(MAX_WINDOW));
    for (port, bytes) in [
        (ports.control, size_of::<Control>() as u64),
        (ports.history, 4 * u64::from(options.context)),
        (ports.fault, size_of::<Fault>() as u64),
        (ports.shortlists, rows * size_of::<Shortlist>() as u64),
        (ports.logits, rows * 4 * u64::from(graph.vocabulary)),
        (ports.conversations, options.conversation_bytes),
    ] {
        usages[port.index()].bytes = bytes;
    }

    for (program_index, program) in lowered.programs.iter().enumerate() {
        let last_position = options.context - program.capacity;
        for (step_index, step) in program.steps.iter().enumerate() {
            let mut note = |access: &Access| {
                let usage = &mut usages[access.buffer.index()];
                usage.bytes = usage.bytes.max(access.offset + access.extent.at(last_position, program.capacity));
                if access.extent.per_span > usage.extent.per_span {
                    usage.extent = access.extent;
                }
                usage.by_host |= step.queue == Queue::Host;
                let first = usage.life.filter(|life| life.0 == program_index).map_or(step_index, |life| life.1);
                usage.life = Some((program_index, first, step_index));
            };
            step.accesses.iter().for_each(&mut note);
            // An operation's own buffers stay apart even where its launches leave one untouched, so that the CPU
            // can run any operation of a GPU plan as its reference.
            let opens = step_index == 0 || program.steps[step_index - 1].operation != step.operation;
            let closes = program.steps.get(step_index + 1).is_none_or(|next| next.operation != step.operation);
            if let Some(operation) = step.operation.filter(|_| step.queue != Queue::Host && (opens || closes)) {
                strata_kernels::accesses(&program.operations[operation as usize].op).iter().for_each(note);
            }
        }
    }
    usages
}

impl Memory {
    /// The arena of this name and place, made on its first use.
    fn arena(&mut self, name: &str, place: Place) -> u32 {
        let found = self.arenas.iter().position(|arena| arena.place == place && arena.name == name);
        found.unwrap_or_else(|| {
            self.arenas.push(Arena { name: name.into(), place, bytes: 0 });
            self.arenas.len() - 1
        }) as u32
    }

    fn mapped(&mut self, name: &str, file: u32, file_bytes: u64) -> u32 {
        let arena = self.arena(name, Place::Mapped { file });
        self.arenas[arena as usize].bytes = file_bytes;
        arena
    }

    fn append(&mut self, name: &str, place: Place, bytes: u64) -> (u32, u64) {
        let index = self.arena(name, place);
        let arena = &mut self.arenas[index as usize];
        let offset = arena.bytes.next_multiple_of(BUFFER_ALIGNMENT);
        arena.bytes = offset.saturating_add(bytes);
        (index, offset)
    }

    /// Programs run one at a time, so each has the whole of every scratch arena.
    fn overlay_scratch(&mut self, usages: &[Usage]) {
        let mut groups = std::collections::BTreeMap::<_, (Vec<usize>, Vec<Lifetime>)>::new();
        for (index, (buffer, usage)) in self.buffers.iter().zip(usages).enumerate() {
            if let (Role::Scratch, Some((program, first, last))) = (&buffer.role, usage.life) {
                let (members, lifetimes) = groups.entry((buffer.arena, program)).or_default();
                members.push(index);
                lifetimes.push(Lifetime { bytes: buffer.bytes, first, last });
            }
        }
        for ((arena, _), (members, lifetimes)) in groups {
            let arena = &mut self.arenas[arena as usize];
            for (index, offset) in members.into_iter().zip(liveness::overlay(&lifetimes)) {
                self.buffers[index].offset = offset;
                arena.bytes = arena.bytes.max(offset + self.buffers[index].bytes);
            }
        }
    }
}
