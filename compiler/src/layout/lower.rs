//! Makes each program's steps: one host step per operation on the CPU, or launches on a GPU.

use super::offload::{self, Offload};
use super::paging::Pools;
use super::{Options, split};
use crate::graph::{Node, Routine, Storage};
use crate::model::Model;
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ops::Range;
use strata_kernels::cuda::{self, Call, KernelSource, Pass, Unsupported};
use strata_kernels::{accesses, cpu};
use strata_plan::abi::MAX_WINDOW;
use strata_plan::op::{KvFormat, Op};
use strata_plan::{
    Access, Action, BufferId, ExpertStep, Launch, Mode, Operation, Program, ProgramKind, Queue, Step, Target,
};

pub(super) struct Lowered {
    /// The graph's buffers, then those that lowering added.
    pub buffers: Vec<Node>,
    /// The GPU that each buffer is on, or that it serves if it is on the host.
    pub homes: Vec<u32>,
    pub programs: Vec<Program>,
    /// Each with the architecture that it is assembled for.
    pub kernels: Vec<(KernelSource, u32)>,
    /// The most that any host step needs for itself.
    pub workspace_bytes: u64,
    /// The GPU whose steps are being made.
    pub device: u32,
    /// A GPU's stand-in for a buffer that belongs to a later one.
    pub twins: BTreeMap<(BufferId, u32), BufferId>,
    pub offload: Offload,
    pub pools: Pools,
    /// Each GPU's copy of the control record.
    controls: Vec<BufferId>,
    events: u32,
    kernels_by_source: BTreeMap<String, Vec<u32>>,
}

/// A step whose kernel may still change.
#[allow(clippy::large_enum_variant)]
pub(super) enum Pending {
    Call(Option<u32>, Call),
    Step(Step),
}

pub(super) fn lower(model: &Model, target: &Target, options: &Options, chunk: u32) -> Result<Lowered> {
    let graph = &model.graph;
    let mut lowered = Lowered {
        buffers: graph.buffers.clone(),
        homes: split::homes(graph, &options.placement),
        programs: Vec::new(),
        kernels: Vec::new(),
        workspace_bytes: 0,
        device: 0,
        twins: BTreeMap::new(),
        offload: Offload::new(&options.placement),
        pools: Pools::new(options),
        controls: Vec::new(),
        events: 0,
        kernels_by_source: BTreeMap::new(),
    };
    for device in 0..target.devices.len() as u32 {
        lowered.device = device;
        let control = lowered.add("device control".into(), Storage::Exchange);
        lowered.controls.push(control);
    }
    let unsupported = |device: u32, cause| {
        let (name, remedy) = (&target.devices[device as usize].name, "build for the CPU with --gpu none");
        Error::Unfit(format!("{} cannot run on the {name}: {cause}; {remedy}", model.name()))
    };
    for routine in &graph.programs {
        let (kind, capacity) = (routine.kind, routine.capacity.unwrap_or(chunk));
        let operations = specialise(routine, options.kv, chunk)?;
        let mut program = Program { kind, capacity, operations, steps: Vec::new(), stages: Vec::new() };
        if target.devices.is_empty() {
            program.steps.extend((0..).zip(&program.operations).map(|(index, each)| host_step(index, &each.op)));
        } else {
            lowered
                .gpu_program(&mut program, model, target, options)
                .map_err(|cause| unsupported(lowered.device, cause))?;
        }
        let on_cpu = |step: &&Step| matches!(step.action, Action::Host | Action::Experts(ExpertStep::Serve));
        for index in program.steps.iter().filter(on_cpu).filter_map(|step| step.operation) {
            let Operation { name, op, .. } = &program.operations[index as usize];
            cpu::check(op).map_err(|cause| model.file.error(format!("its {name} is not supported: {cause}")))?;
            let bytes = cpu::workspace_bytes(op, capacity, options.context);
            lowered.workspace_bytes = lowered.workspace_bytes.max(bytes);
        }
        lowered.programs.push(program);
    }
    if let Some((device, &control)) =
        target.devices.last().zip(lowered.controls.last()).filter(|_| options.placement.peer)
    {
        lowered.device = options.placement.last_device() + 1;
        let (checked, context) = (target.checked, options.context);
        let pass = Pass { device, checked, chunk: false, capacity: MAX_WINDOW, context, control };
        lowered.add_peer_programs(&pass, graph.ports.control).map_err(|cause| unsupported(lowered.device, cause))?;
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
    pub fn add(&mut self, name: String, storage: Storage) -> BufferId {
        self.buffers.push(Node { name, storage });
        self.homes.push(self.device);
        BufferId(self.buffers.len() as u32 - 1)
    }

    pub fn queue(&self, stream: u32) -> Queue {
        Queue::Gpu { device: self.device, stream }
    }

    /// An event that no other step uses yet.
    pub fn event(&mut self) -> u32 {
        self.events += 1;
        self.events - 1
    }

    /// Makes the steps of one GPU's part of the program after another's.
    fn gpu_program(
        &mut self,
        program: &mut Program,
        model: &Model,
        target: &Target,
        options: &Options,
    ) -> Result<(), Unsupported> {
        let Program { kind, capacity, ref mut operations, ref mut steps, ref mut stages } = *program;
        let (chunk, checked, context) = (kind == ProgramKind::Chunk, target.checked, options.context);
        let parts = split::parts(kind, operations, &options.placement);
        let mut parcels = Vec::new();
        for part in &parts {
            self.device = part.device;
            let (device, control) = (&target.devices[part.device as usize], self.controls[part.device as usize]);
            let pass = Pass { device, checked, chunk, capacity, context, control };
            self.receive(&parcels, steps);
            steps.push(self.launch(None, cuda::begin(&pass, model.graph.ports.control)?, &pass, false));
            let start = if part.device == 0 { 0 } else { steps.len() };

            let mut written = Vec::new();
            if part.device < options.placement.last_device() {
                let own = &mut operations[part.operations.clone()];
                written.extend(own.iter().flat_map(|each| accesses(&each.op)).filter(|each| each.mode != Mode::Read));
                self.localise(own);
            }
            self.gpu_steps(operations, part.operations.clone(), &pass, steps)?;
            parcels = self.send(&written, (!chunk).then_some(capacity), steps);
            if chunk && parts.len() > 1 {
                stages.push(start as u32..steps.len() as u32);
            }
        }
        Ok(())
    }

    /// Appends the steps of the operations in `own`, which are all the present GPU's.
    fn gpu_steps(
        &mut self,
        operations: &mut [Operation],
        own: Range<usize>,
        pass: &Pass,
        steps: &mut Vec<Step>,
    ) -> Result<(), Unsupported> {
        let mut pending = Vec::new();
        for (index, Operation { layer, op, .. }) in (own.start as u32..).zip(&mut operations[own]) {
            let prefix = layer.map_or_else(String::new, |layer| format!("blk.{layer}."));
            if let Op::NgramGather(gather) = op {
                let name = format!("{} on the host", self.buffers[gather.output.index()].name);
                let staged = self.add(name, Storage::Scratch);
                let on_device = std::mem::replace(&mut gather.output, staged);
                let step = host_step(index, op);
                let rows = *step.accesses.iter().find(|access| access.buffer == staged).expect("it writes its output");
                let accesses = vec![Access { mode: Mode::Read, ..rows }, Access { buffer: on_device, ..rows }];
                let copy = Step { operation: Some(index), queue: self.queue(0), action: Action::Copy, accesses };
                pending.extend([Pending::Step(step), Pending::Step(copy)]);
            } else if let Some(experts) = self.offloaded(op) {
                pending.extend(self.offloaded_steps(index, experts, &prefix, pass)?);
            } else {
                pending.extend(self.page_cache(index, op, pass).map(Pending::Step));
                let calls = cuda::lower(op, pass, &mut |name| self.add([&prefix, name].concat(), Storage::Scratch))?;
                pending.extend(calls.into_iter().map(|call| Pending::Call(Some(index), call)));
            }
        }

        offload::add_fetches(&mut pending);
        for entry in pending {
            let follows_launch = steps.last().is_some_and(|step| matches!(step.action, Action::Launch(_)));
            steps.push(match entry {
                Pending::Call(operation, call) => self.launch(operation, call, pass, follows_launch),
                Pending::Step(step) => step,
            });
        }
        Ok(())
    }

    pub fn launch(&mut self, operation: Option<u32>, call: Call, pass: &Pass, follows_launch: bool) -> Step {
        let Call { kernel, grid, scalars, early, traffic, flops_per_token, accesses, .. } = call;
        let launch = Launch {
            kernel: self.kernel((kernel, pass.device.cubin_arch)),
            grid,
            scalars,
            early: early && follows_launch,
            traffic,
            flops_per_token,
        };
        Step { operation, queue: self.queue(0), action: Action::Launch(launch), accesses }
    }

    /// The index of the one kernel that equals `kernel`.
    fn kernel(&mut self, kernel: (KernelSource, u32)) -> u32 {
        let alike = self.kernels_by_source.entry(kernel.0.source.clone()).or_default();
        alike.iter().copied().find(|&index| self.kernels[index as usize] == kernel).unwrap_or_else(|| {
            alike.push(self.kernels.len() as u32);
            self.kernels.push(kernel);
            self.kernels.len() as u32 - 1
        })
    }
}
