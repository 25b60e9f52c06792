//! Runs operations on the CPU.

use crate::error::{Error, Result};
use crate::memory::Memory;
use strata_kernels::cpu::{self, Cpu, InstructionSet};
use strata_plan::abi::Control;
use strata_plan::op::Op;
use strata_plan::{Access, Action, Plan, Precision, Program, ProgramKind};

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
        Ok(Self { cpu: cpu.map_err(|error| Error::Machine(error.to_string()))?, addresses: Vec::new() })
    }

    pub fn for_host_steps(plan: &Plan, options: CpuOptions) -> Result<Self> {
        let workspaces = plan.programs.iter().flat_map(|program| {
            let operations =
                program.steps.iter().filter(|step| step.action == Action::Host).filter_map(|step| step.operation);
            operations.map(|index| {
                cpu::workspace_bytes(&program.operations[index as usize].op, program.capacity, plan.model.context)
            })
        });
        Self::new(options, plan.target.precision, workspaces.max().unwrap_or(0))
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
