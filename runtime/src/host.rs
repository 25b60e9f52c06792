//! Runs operations on the CPU.

use crate::memory::{Memory, Region};
use crate::{Error, Result};
use strata_cpu::{self as cpu, Cpu, ExpertJob, InstructionSet, Poll};
use strata_plan::op::{Op, Routed};
use strata_plan::{Access, Plan, Precision, Program, ProgramKind, RowTable};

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
        let mut cpu = cpu.map_err(|error| Error::Unfit(error.to_string()))?;
        // The first share is left to the caller, unpinned: the server's and the loader's threads would inherit it.
        if let Some(shares) = strata_system::cpu_shares(options.threads) {
            // A refusal costs only speed.
            cpu.on_each_worker(|worker| _ = strata_system::pin_thread(&shares[worker]));
        }
        Ok(Self { cpu, addresses: Vec::new() })
    }

    pub fn for_host_steps(plan: &Plan, options: CpuOptions) -> Result<Self> {
        let workspaces = plan.programs.iter().flat_map(|program| {
            program.steps.iter().filter_map(|step| {
                let (index, rows) = step.operation.zip(step.action.rows_on_cpu(program.capacity))?;
                Some(cpu::workspace_bytes(&program.operations[index as usize].op, rows, plan.model.context))
            })
        });
        Ok(Self::new(options, plan.target.precision, workspaces.max().unwrap_or(0))?.beside(plan))
    }

    /// Has the CPU saturate where the plan's GPUs do.
    pub fn beside(mut self, plan: &Plan) -> Self {
        if !plan.target.devices.is_empty() {
            self.cpu.saturate_hidden();
        }
        self
    }

    /// As [`Cpu::largest_hidden`], for any operation.
    pub fn largest_hidden(&mut self, op: &Op, tokens: u32) -> Result<[Option<f32>; 2]> {
        let Op::FeedForward(op) = op else { return Ok([None; 2]) };
        self.cpu.largest_hidden(op, tokens).map_err(|fault| Error::Fault(fault.to_string()))
    }

    /// As [`Cpu::run_experts`], where `experts` is a weight on the host.
    pub fn run_experts(
        &mut self,
        routed: &Routed,
        experts: Region,
        jobs: &[ExpertJob],
        inputs: &[u16],
        sums: &mut [f32],
        poll: Poll,
    ) -> Result<()> {
        let address = experts.host_address().expect("the verifier keeps offloaded experts on the host");
        // SAFETY: the region is a live weight, which nothing writes.
        let blobs = unsafe { std::slice::from_raw_parts(address as *const u8, experts.bytes() as usize) };
        self.cpu.run_experts(routed, blobs, jobs, inputs, sums, poll).map_err(|fault| Error::Fault(fault.to_string()))
    }

    pub fn run_step(
        &mut self,
        plan: &Plan,
        program: &Program,
        step: usize,
        table: &RowTable,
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
            self.run(plan, &program.operations[operation as usize].op, program.kind, table, &step.accesses, addresses)
        }
    }

    /// # Safety
    /// As for [`cpu::Memory::new`].
    pub unsafe fn run(
        &mut self,
        plan: &Plan,
        op: &Op,
        kind: ProgramKind,
        table: &RowTable,
        accesses: &[Access],
        addresses: impl Iterator<Item = *mut u8>,
    ) -> Result<()> {
        self.addresses.clear();
        self.addresses.extend(addresses);
        // SAFETY: the caller's promise.
        let memory = unsafe { cpu::Memory::new(accesses, &self.addresses) };
        self.cpu.run(op, table, !kind.is_graph(), &memory).map_err(|fault| {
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

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Mutex;

    #[test]
    fn workers_are_pinned_apart_unless_they_outnumber_the_cpus() {
        let own_cpus = || strata_system::cpu_shares(1).unwrap().remove(0);
        let cpus_of_workers = |threads| {
            let options = CpuOptions { threads, instructions: InstructionSet::Portable };
            let (mut processor, found) = (Processor::new(options, Precision::Fast, 0).unwrap(), Mutex::new(Vec::new()));
            processor.cpu.on_each_worker(|_| found.lock().unwrap().push(own_cpus()));
            found.into_inner().unwrap()
        };
        let all = own_cpus();
        let (mut found, mut shares) = (cpus_of_workers(all.len()), strata_system::cpu_shares(all.len()).unwrap());
        shares.remove(0);
        shares.sort();
        found.sort();
        assert_eq!(found, shares);
        assert_eq!(cpus_of_workers(all.len() + 1), vec![all.clone(); all.len()]);
        assert_eq!(own_cpus(), all);
    }
}
