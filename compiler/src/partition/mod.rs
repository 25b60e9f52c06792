//! The first pass: where each operation runs, and which device each buffer belongs to.

mod batch;
mod buffers;
mod offload;
mod paging;
mod placement;
mod split;

pub(crate) use buffers::{Buffer, Buffers, Kind};
pub(crate) use offload::{ExpertPorts, Peer};
pub use placement::Placement;
pub(crate) use split::Transfer;

use crate::graph::{Graph, Routine, Storage};
use crate::layout::Options;
use crate::{Error, Result};
use std::ops::Range;
use strata_plan::op::{GatherRows, KvFormat, Op};
use strata_plan::{BufferId, Operation, ProgramKind, Target};

/// A graph for one target. Each operation names only buffers that its device can reach.
pub(crate) struct Partition {
    pub buffers: Buffers,
    pub programs: Vec<Program>,
    /// Each GPU's copy of the control record.
    pub controls: Vec<BufferId>,
    pub peer: Option<Peer>,
}

pub(crate) struct Program {
    pub kind: ProgramKind,
    pub capacity: u32,
    pub operations: Vec<Operation>,
    pub stages: Vec<Stage>,
}

/// One device's run of a program's operations.
pub(crate) struct Stage {
    /// The CPU counts as the one after the last GPU.
    pub device: u32,
    pub operations: Range<usize>,
    /// For each of a GPU's operations.
    pub sites: Vec<Site>,
    /// What the next stage goes on with.
    pub sends: Vec<Transfer>,
}

/// Where an operation of a GPU's stage runs.
#[derive(Clone, Copy)]
pub(crate) enum Site {
    Gpu,
    /// On the GPU, in the image encoder, whose ports and perhaps weights are on the host.
    Encoder,
    /// The host writes `output`, which is then copied to the GPU.
    Host {
        output: BufferId,
        on_gpu: BufferId,
    },
    /// On the GPU, with its routed experts on the host.
    Offloaded {
        cache: BufferId,
        ports: ExpertPorts,
    },
}

pub(crate) fn partition(
    graph: &Graph,
    target: &Target,
    options: &Options,
    chunk: u32,
    streams_encoder: bool,
) -> Result<Partition> {
    let placement = &options.placement;
    let programs = graph.programs.iter().map(|routine| instantiate(routine, options.kv, chunk));
    let mut programs = programs.collect::<Result<Vec<_>>>()?;
    programs.iter_mut().for_each(|program| gather_ahead_of_experts(&mut program.operations, placement));
    let mut buffers = Buffers::new(graph, split::owners(graph.buffers.len(), &programs, placement));
    batch::add_widest_step(&mut programs, &mut buffers, options);
    if streams_encoder {
        buffers.stream_encoder();
    }
    let control = |device| buffers.add("device control".into(), Storage::Exchange, device);
    let controls = (0..target.devices.len() as u32).map(control).collect();

    let (mut replicas, mut pools) = (split::Replicas::default(), paging::Pools::new(options));
    let mut caches = offload::ExpertCaches::new(placement);
    for program in &mut programs {
        let prefill = program.kind == ProgramKind::Prefill;
        for (device, range) in split::shares(program, placement) {
            let Some(gpu) = target.devices.get(device as usize) else {
                program.stages.push(Stage { device, operations: range, sites: Vec::new(), sends: Vec::new() });
                continue;
            };
            let operations = &mut program.operations[range.clone()];
            // A CUDA graph copies the same bytes in every run, whatever its count of tokens.
            let fixed_tokens = (!prefill).then_some(program.capacity);
            let sends = match device < placement.last_device() {
                true => replicas.localise(&mut buffers, operations, device, fixed_tokens, placement),
                false => Vec::new(),
            };
            let site = |operation: &mut Operation| match &mut operation.op {
                _ if program.kind == ProgramKind::Encode => Ok(Site::Encoder),
                op if placement.looks_up_on_host(op) => {
                    let on_gpu = looked_up(op);
                    let output =
                        buffers.add(format!("{} on the host", buffers[*on_gpu].name), Storage::Scratch, device);
                    Ok(Site::Host { output, on_gpu: std::mem::replace(on_gpu, output) })
                }
                Op::Attention(attention) if !gpu.unified => {
                    attention.paging = pools.page(&mut buffers, attention, device, prefill);
                    Ok(Site::Gpu)
                }
                _ => caches.site(&mut buffers, operation, device),
            };
            let sites = operations.iter_mut().map(site).collect::<Result<_>>()?;
            program.stages.push(Stage { device, operations: range, sites, sends });
        }
    }
    caches.mark_embeddings(&mut buffers, &programs);
    let peer = placement.peer.then(|| caches.peer(&mut buffers, &programs[0].operations, placement.last_device() + 1));
    Ok(Partition { buffers, programs, controls, peer })
}

/// The host looks up n-gram rows while the GPU works. Once it serves experts, the GPU waits for it instead.
fn gather_ahead_of_experts(operations: &mut [Operation], placement: &Placement) {
    let first = operations.iter().position(|operation| operation.op.routed().is_some());
    let gather = operations.iter().position(|operation| matches!(operation.op, Op::NgramGather(_)));
    let Some((first, gather)) = first.zip(gather) else { return };
    let on_first_gpu = operations[gather].layer.is_some_and(|layer| placement.device_of(layer) == 0);
    if first < gather && on_first_gpu && placement.offloading.contains(&0) {
        operations[gather].layer = operations[first].layer;
        operations[first..=gather].rotate_right(1);
    }
}

/// The output of an operation that only looks up rows of a table.
fn looked_up(op: &mut Op) -> &mut BufferId {
    match op {
        Op::NgramGather(gather) => &mut gather.output,
        Op::Embed(embed) => &mut embed.output.buffer,
        _ => unreachable!("it has no table"),
    }
}

/// The routine for this format of KV cache and this size of prefill chunk.
fn instantiate(routine: &Routine, kv: KvFormat, chunk: u32) -> Result<Program> {
    let gather = routine.chunk_rows.map(|(input, output)| Operation {
        name: "pick".into(),
        layer: None,
        op: Op::GatherRows(GatherRows { input, rows: chunk, output }),
    });
    let mut operations: Vec<_> = gather.into_iter().chain(routine.operations.iter().cloned()).collect();
    for operation in &mut operations {
        let Op::Attention(attention) = &mut operation.op else { continue };
        let width = attention.head_width;
        if kv != KvFormat::F16 && !width.is_multiple_of(32) {
            let need = "a quantised cache needs a multiple of 32; use --kv f16";
            return Err(Error::Unfit(format!("this model's heads have {width} values, and {need}")));
        }
        attention.format = kv;
    }
    Ok(Program { kind: routine.kind, capacity: routine.capacity.unwrap_or(chunk), operations, stages: Vec::new() })
}
