//! The second pass: each program's steps, which are one host step for each operation on the CPU, or launches on a GPU.

mod encoder;
mod offload;
mod peer;
mod stream;

use crate::layout::Options;
use crate::model::Model;
use crate::partition::{self, Buffers, Partition, Site, Stage, Transfer};
use crate::{Error, Result};
use std::ops::Range;
use strata_cpu as cpu;
use strata_cuda::{self as cuda, KernelSource, Pass, Unsupported};
use strata_plan::op::{Attention, Op, Paging};
use strata_plan::{Access, Action, BufferId, Extent, Mode, Operation, ProgramKind, Queue, Target};
use strata_quant::accesses;
use stream::{Kernels, Stream, Work, prefix_of};

pub(crate) struct Lowered {
    /// The partition's, and the scratch of the kernels.
    pub buffers: Buffers,
    pub programs: Vec<Program>,
    /// Each with the architecture that it is assembled for.
    pub kernels: Vec<(KernelSource, u32)>,
    /// The most that any host step needs for itself.
    pub workspace_bytes: u64,
    /// An upper estimate.
    pub longest_launch_seconds: f64,
}

/// A [`strata_plan::Program`] whose steps hold wherever the buffers go.
pub(crate) struct Program {
    pub kind: ProgramKind,
    pub capacity: u32,
    pub operations: Vec<Operation>,
    pub steps: Vec<Step>,
    pub stages: Vec<Range<u32>>,
}

pub(crate) struct Step {
    pub operation: Option<u32>,
    pub queue: Queue,
    pub action: Action,
    pub regions: Vec<Region>,
}

/// What a step touches of one buffer.
#[derive(Clone, Copy)]
pub(crate) enum Region {
    Exact(Access),
    /// All of an expert cache, whose size depends on the memory that is left.
    Whole {
        buffer: BufferId,
        mode: Mode,
    },
    /// Offloaded experts, which a kernel can read only if there is room to pin them.
    IfPinned(Access),
}

pub(crate) fn lower(model: &Model, partition: Partition, target: &Target, options: &Options) -> Result<Lowered> {
    let Options { context, sequences, pool, .. } = *options;
    let Partition { mut buffers, programs: partitioned, controls, peer } = partition;
    let (mut kernels, mut programs, mut events) = (Kernels::default(), Vec::new(), 0);
    let pass = |device: u32, prefill, capacity| {
        let (device, control) = (&target.devices[device as usize], controls[device as usize]);
        Pass {
            device,
            tuning: &options.tuning,
            checked: target.checked,
            precision: target.precision,
            prefill,
            capacity,
            context,
            sequences,
            pool,
            control,
            finished_norm: None,
            next_norm: None,
        }
    };
    let unsupported = |device: u32, cause: Unsupported| {
        let (name, remedy) = (&target.devices[device as usize].name, "build for the CPU with --gpu none");
        Error::Unfit(format!("{} cannot run on the {name}: {cause}; {remedy}", model.name()))
    };
    let host_control = model.graph.ports.control;

    for partition::Program { kind, capacity, operations, stages } in partitioned {
        let (mut steps, mut pipeline, prefill) = (Vec::new(), Vec::new(), !kind.is_graph());
        let is_pipeline = prefill && stages.len() > 1 && options.placement.first_cpu_layer.is_none();
        let mut arriving: &[Transfer] = &[];
        for stage in &stages {
            let incoming = receive(arriving, events);
            events += arriving.len() as u32;
            if stage.device as usize == target.devices.len() {
                let compute = |index: usize| {
                    Work::Other(Some(index as u32), Action::Host, accesses(&operations[index].op, sequences))
                };
                steps.extend(incoming.chain(stage.operations.clone().map(compute)).map(on_the_host));
                continue;
            }
            let pass = pass(stage.device, prefill, capacity);
            let stream = &mut Stream::new(stage.device, pass, &mut buffers, &mut kernels, &mut steps);
            incoming.for_each(|work| stream.push(work));
            let begin = cuda::begin(&pass, host_control).map_err(|cause| unsupported(stage.device, cause))?;
            stream.push(Work::Launch(None, begin));
            // What comes ahead of a later GPU's stage hands the chunk over.
            let start = if stage.device == 0 { 0 } else { stream.position() };
            compute(stream, stage, &operations).map_err(|cause| unsupported(stage.device, cause))?;
            send(stream, &stage.sends, events);
            pipeline.extend(is_pipeline.then(|| start..stream.position()));
            arriving = &stage.sends;
        }
        programs.push(Program { kind, capacity, operations, steps, stages: pipeline });
    }
    if let Some(peer) = peer {
        let pass = pass(peer.device, false, strata_plan::Mailbox::ROWS);
        let more = peer::programs(&peer, pass, host_control, &mut buffers, &mut kernels);
        programs.extend(more.map_err(|cause| unsupported(peer.device, cause))?);
    }
    let workspace_bytes = cpu_workspace_bytes(model, &programs, context)?;
    let Kernels { sources, longest_launch_seconds, .. } = kernels;
    Ok(Lowered { buffers, programs, kernels: sources, workspace_bytes, longest_launch_seconds })
}

fn compute(stream: &mut Stream, stage: &Stage, operations: &[Operation]) -> Result<(), Unsupported> {
    let mut work = Vec::new();
    let sites = stage.operations.clone().zip(&stage.sites);
    let mut offloaded = sites.clone().filter_map(|(index, site)| match *site {
        Site::Offloaded { cache, .. } => Some((operations[index].op.routed()?, cache)),
        _ => None,
    });
    offloaded.next();
    let mut sites = sites.peekable();
    while let Some((index, &site)) = sites.next() {
        let (Operation { layer, op, .. }, index) = (&operations[index], Some(index as u32));
        let next = sites.peek().filter(|(_, next)| matches!(next, Site::Gpu));
        stream.begin_operation(op, next.map(|&(index, _)| &operations[index]));
        let (prefix, pass) = (prefix_of(*layer), stream.pass);
        match site {
            Site::Host { output, on_gpu } => {
                let accesses = accesses(op, pass.sequences);
                let written = accesses.iter().find(|access| access.buffer == output).expect("it writes its output");
                let copy = Work::copy(index, output, on_gpu, written.extent);
                work.extend([Work::Other(index, Action::Host, accesses), copy]);
            }
            Site::Offloaded { cache, ports } => {
                work.extend(offload::feed_forward(stream, index, op, (cache, ports), offloaded.next(), &prefix)?);
            }
            Site::Encoder => work.extend(encoder::lower(stream, index, op)?),
            Site::Gpu => {
                if let Op::Attention(op @ Attention { paging: Some(Paging { staged: Some(staged), .. }), .. }) = op {
                    work.push(Work::copy(index, op.cache, *staged, Extent::per_span(op.entry_bytes(), 1)));
                }
                let calls = cuda::lower(op, &pass, &mut |name| stream.scratch([&prefix, name].concat()))?;
                work.extend(calls.into_iter().map(|call| Work::Launch(index, call)));
            }
        }
    }
    offload::with_fetches(work).into_iter().for_each(|work| stream.push(work));
    Ok(())
}

fn send(stream: &mut Stream, transfers: &[Transfer], first_event: u32) {
    for (event, &Transfer { from, through, extent, .. }) in (first_event..).zip(transfers) {
        stream.push(Work::copy(None, from, through, extent));
        stream.push(Work::Other(None, Action::Signal { event }, Vec::new()));
    }
}

fn receive(transfers: &[Transfer], first_event: u32) -> impl Iterator<Item = Work> {
    let waits =
        (first_event..).take(transfers.len()).map(|event| Work::Other(None, Action::Wait { event }, Vec::new()));
    waits.chain(transfers.iter().map(|&Transfer { through, to, extent, .. }| Work::copy(None, through, to, extent)))
}

fn on_the_host(work: Work) -> Step {
    let Work::Other(operation, action, accesses) = work else { unreachable!("the CPU launches nothing") };
    Step { operation, queue: Queue::Host, action, regions: accesses.into_iter().map(Region::Exact).collect() }
}

/// Refuses an operation that the CPU has to run and cannot.
fn cpu_workspace_bytes(model: &Model, programs: &[Program], context: u32) -> Result<u64> {
    let mut most = 0;
    for program in programs {
        let on_cpu = |step: &Step| step.operation.zip(step.action.rows_on_cpu(program.capacity));
        for (index, rows) in program.steps.iter().filter_map(on_cpu) {
            let Operation { name, op, .. } = &program.operations[index as usize];
            cpu::check(op).map_err(|cause| model.file.error(format!("its {name} is not supported: {cause}")))?;
            most = most.max(cpu::workspace_bytes(op, rows, context));
        }
    }
    Ok(most)
}
