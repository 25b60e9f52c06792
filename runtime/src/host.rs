//! Runs operations on the CPU.

use crate::memory::{Memory, Region};
use crate::{Error, Result};
use strata_kernels::cpu::{self, Cpu, ExpertJob, InstructionSet};
use strata_plan::abi::Control;
use strata_plan::op::{Op, Routed};
use strata_plan::{Access, Action, ExpertStep, Plan, Precision, Program, ProgramKind};

#[derive(Clone, Copy, Debug)]
pub struct CpuOptions {
    pub threads: usize,
    pub instructions: InstructionSet,
}

pub struct Processor {
    cpu: Cpu,
    addresses: Vec<*mut u8>,
}

impl Processor {
    pub fn new(options: CpuOptions, precision: Precision, workspace_bytes: u64) -> Result<Self> {
        let cpu = Cpu::new(options.threads, options.instructions, precision, workspace_bytes);
        Ok(Self { cpu: cpu.map_err(|error| Error::Unfit(error.to_string()))?, addresses: Vec::new() })
    }

    pub fn for_host_steps(plan: &Plan, options: CpuOptions) -> Result<Self> {
        let workspaces = plan.programs.iter().flat_map(|program| {
            let on_cpu = |action: &Action| matches!(action, Action::Host | Action::Experts(ExpertStep::Serve));
            let operations =
                program.steps.iter().filter(move |step| on_cpu(&step.action)).filter_map(|step| step.operation);
            operations.map(|index| {
                cpu::workspace_bytes(&program.operations[index as usize].op, program.capacity, plan.model.context)
            })
        });
        Self::new(options, plan.target.precision, workspaces.max().unwrap_or(0))
    }

    /// Gives each worker a physical core, as far as they go. The caller stays free, since its threads would inherit that.
    pub fn pin_workers(&mut self) {
        let cores = strata_system::physical_cores();
        // A refusal costs only speed.
        self.cpu.on_each_worker(|worker| _ = cores.get(worker).map(|&core| strata_system::pin_thread(core)));
    }

    /// As [`Cpu::run_experts`], where `experts` is a weight on the host.
    pub fn run_experts(
        &mut self,
        routed: &Routed,
        experts: Region,
        jobs: &[ExpertJob],
        inputs: &[u16],
        sums: &mut [f32],
    ) -> Result<()> {
        let address = experts.host_address().expect("the verifier keeps offloaded experts on the host");
        // SAFETY: the region is a live weight, which nothing writes.
        let blobs = unsafe { std::slice::from_raw_parts(address as *const u8, experts.bytes as usize) };
        self.cpu.run_experts(routed, blobs, jobs, inputs, sums).map_err(|fault| Error::Fault(fault.to_string()))
    }

    pub fn run_step(
        &mut self,
        plan: &Plan,
        program: &Program,
        step: usize,
        control: Control,
        memory: &Memory,
    ) -> Result<()> {
        let step = &program.steps[step];
        let operation = step.operation.expect("the verifier gives every host step an operation");
        let addresses = step.accesses.iter().map(|access| {
            let start =
                memory.buffer(access.buffer).host_address().expect("the verifier keeps a host step on the host");
            (start + access.offset as usize) as *mut u8
        });
        // SAFETY: the verifier found the accesses within their buffers, no weight written, and no other queue using them.
        unsafe {
            self.run(plan, &program.operations[operation as usize].op, program.kind, control, &step.accesses, addresses)
        }
    }

    /// # Safety
    /// As for [`cpu::Memory::new`].
    pub unsafe fn run(
        &mut self,
        plan: &Plan,
        op: &Op,
        kind: ProgramKind,
        control: Control,
        accesses: &[Access],
        addresses: impl Iterator<Item = *mut u8>,
    ) -> Result<()> {
        self.addresses.clear();
        self.addresses.extend(addresses);
        // SAFETY: the caller's promise.
        let memory = unsafe { cpu::Memory::new(accesses, &self.addresses) };
        self.cpu.run(op, control, kind == ProgramKind::Chunk, &memory).map_err(|fault| {
            let buffer = match &fault {
                cpu::Fault::Index { buffer, .. } | cpu::Fault::Bounds { buffer, .. } => {
                    plan.buffers.get(buffer.index())
                }
                _ => None,
            };
            Error::Fault(buffer.map_or(fault.to_string(), |buffer| format!("buffer `{}`: {fault}", buffer.name)))
        })
    }
}
