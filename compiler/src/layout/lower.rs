//! Makes each program's steps: one host step per operation on the CPU, or launches on a GPU.

use super::Options;
use crate::graph::{Node, Routine, Storage};
use crate::model::Model;
use crate::{Error, Result};
use std::collections::BTreeMap;
use strata_kernels::cuda::{self, Call, KernelSource, Pass, Unsupported};
use strata_kernels::{accesses, cpu};
use strata_plan::op::{KvFormat, Op};
use strata_plan::{Access, Action, BufferId, Launch, Mode, Operation, Program, ProgramKind, Queue, Step, Target};

const GPU_QUEUE: Queue = Queue::Gpu { device: 0, stream: 0 };

pub(super) struct Lowered {
    /// The graph's buffers, then those that lowering added.
    pub buffers: Vec<Node>,
    pub programs: Vec<Program>,
    pub kernels: Vec<KernelSource>,
    /// The most that any host step needs for itself.
    pub workspace_bytes: u64,
    kernels_by_source: BTreeMap<String, Vec<u32>>,
}

/// A step whose kernel may still change.
#[allow(clippy::large_enum_variant)]
enum Pending {
    Call(Option<u32>, Call),
    Step(Step),
}

pub(super) fn lower(model: &Model, target: &Target, options: &Options, chunk: u32) -> Result<Lowered> {
    let graph = &model.graph;
    let mut lowered = Lowered {
        buffers: graph.buffers.clone(),
        programs: Vec::new(),
        kernels: Vec::new(),
        workspace_bytes: 0,
        kernels_by_source: BTreeMap::new(),
    };
    let gpu = target.devices.first().map(|device| (device, lowered.add("device control".into(), Storage::Exchange)));
    for routine in &graph.programs {
        let (kind, capacity) = (routine.kind, routine.capacity.unwrap_or(chunk));
        let mut operations = specialise(routine, options.kv, chunk)?;
        let steps = match gpu {
            None => (0..).zip(&operations).map(|(index, operation)| host_step(index, &operation.op)).collect(),
            Some((device, control)) => {
                let (chunk, checked) = (kind == ProgramKind::Chunk, target.checked);
                let pass = Pass { device, checked, chunk, capacity, context: options.context, control };
                lowered.gpu_steps(&mut operations, &pass, graph.ports.control).map_err(|cause| {
                    let remedy = "build for the CPU with --gpu none";
                    Error::Unfit(format!("{} cannot run on the {}: {cause}; {remedy}", model.name(), device.name))
                })?
            }
        };
        for index in steps.iter().filter(|step| step.queue == Queue::Host).filter_map(|step| step.operation) {
            let Operation { name, op, .. } = &operations[index as usize];
            cpu::check(op).map_err(|cause| model.file.error(format!("its {name} is not supported: {cause}")))?;
            let bytes = cpu::workspace_bytes(op, capacity, options.context);
            lowered.workspace_bytes = lowered.workspace_bytes.max(bytes);
        }
        lowered.programs.push(Program { kind, capacity, operations, steps });
    }
    Ok(lowered)
}

/// The routine's operations, with what depends on the options filled in.
fn specialise(routine: &Routine, kv: KvFormat, chunk: u32) -> Result<Vec<Operation>> {
    let mut operations = routine.operations.clone();
    for operation in &mut operations {
        match &mut operation.op {
            Op::Attention(attention) if kv != KvFormat::F16 && !attention.head_width.is_multiple_of(32) => {
                let width = attention.head_width;
                let need = "a quantised cache needs a multiple of 32; use --kv f16";
                return Err(Error::Unfit(format!("this model's heads have {width} values, and {need}")));
            }
            Op::Attention(attention) => attention.format = kv,
            Op::Pick(pick) => pick.rows = chunk,
            _ => {}
        }
    }
    Ok(operations)
}

fn host_step(operation: u32, op: &Op) -> Step {
    Step { operation: Some(operation), queue: Queue::Host, action: Action::Host, accesses: accesses(op) }
}

impl Lowered {
    fn add(&mut self, name: String, storage: Storage) -> BufferId {
        self.buffers.push(Node { name, storage });
        BufferId(self.buffers.len() as u32 - 1)
    }

    fn gpu_steps(
        &mut self,
        operations: &mut [Operation],
        pass: &Pass,
        host_control: BufferId,
    ) -> Result<Vec<Step>, Unsupported> {
        let mut pending = vec![Pending::Call(None, cuda::begin(pass, host_control)?)];
        for (index, Operation { layer, op, .. }) in (0..).zip(operations) {
            if let Op::NgramGather(gather) = op {
                let name = format!("{} on the host", self.buffers[gather.output.index()].name);
                let staged = self.add(name, Storage::Scratch);
                let on_device = std::mem::replace(&mut gather.output, staged);
                let step = host_step(index, op);
                let rows = *step.accesses.iter().find(|access| access.buffer == staged).expect("it writes its output");
                let accesses = vec![Access { mode: Mode::Read, ..rows }, Access { buffer: on_device, ..rows }];
                let copy = Step { operation: Some(index), queue: GPU_QUEUE, action: Action::Copy, accesses };
                pending.extend([Pending::Step(step), Pending::Step(copy)]);
            } else {
                let prefix = layer.map_or_else(String::new, |layer| format!("blk.{layer}."));
                let calls = cuda::lower(op, pass, &mut |name| self.add([&prefix, name].concat(), Storage::Scratch))?;
                pending.extend(calls.into_iter().map(|call| Pending::Call(Some(index), call)));
            }
        }

        let calls = pending.iter_mut().filter_map(|entry| match entry {
            Pending::Call(_, call) => Some(call),
            Pending::Step(_) => None,
        });
        cuda::add_prefetches(&mut calls.collect::<Vec<_>>(), pass);

        let mut steps: Vec<Step> = Vec::with_capacity(pending.len());
        for entry in pending {
            let follows_launch = steps.last().is_some_and(|step| matches!(step.action, Action::Launch(_)));
            steps.push(match entry {
                Pending::Call(operation, call) => self.launch(operation, call, follows_launch),
                Pending::Step(step) => step,
            });
        }
        Ok(steps)
    }

    fn launch(&mut self, operation: Option<u32>, call: Call, follows_launch: bool) -> Step {
        let Call { kernel, grid, scalars, early, traffic, flops_per_token, accesses, .. } = call;
        let launch = Launch {
            kernel: self.kernel(kernel),
            grid,
            scalars,
            early: early && follows_launch,
            traffic,
            flops_per_token,
        };
        Step { operation, queue: GPU_QUEUE, action: Action::Launch(launch), accesses }
    }

    /// The index of the one kernel that equals `kernel`.
    fn kernel(&mut self, kernel: KernelSource) -> u32 {
        let alike = self.kernels_by_source.entry(kernel.source.clone()).or_default();
        alike.iter().copied().find(|&index| self.kernels[index as usize] == kernel).unwrap_or_else(|| {
            alike.push(self.kernels.len() as u32);
            self.kernels.push(kernel);
            self.kernels.len() as u32 - 1
        })
    }
}
