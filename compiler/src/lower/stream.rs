//! Turns one GPU's work into steps, in order.

use super::{Region, Step};
use crate::graph::Storage;
use crate::partition::{Buffer, Buffers, Kind};
use std::collections::BTreeMap;
use strata_cuda::{Call, KernelSource, Pass, fusable_norm};
use strata_plan::op::Op;
use strata_plan::{Access, Action, BufferId, Extent, Launch, Mode, Operation, Queue};

/// A step whose place in its stream is still open, with the index of its operation.
#[allow(clippy::large_enum_variant)]
pub(super) enum Work {
    Launch(Option<u32>, Call),
    Other(Option<u32>, Action, Vec<Access>),
}

impl Work {
    pub fn copy(operation: Option<u32>, from: BufferId, to: BufferId, extent: Extent) -> Self {
        let access = |buffer, mode| Access { buffer, mode, offset: 0, extent };
        Self::Other(operation, Action::Copy, vec![access(from, Mode::Read), access(to, Mode::Write)])
    }
}

/// For the names of a layer's scratch buffers.
pub(super) fn prefix_of(layer: Option<u32>) -> String {
    layer.map_or_else(String::new, |layer| format!("blk.{layer}."))
}

/// The distinct kernels of all programs.
#[derive(Default)]
pub(super) struct Kernels {
    pub sources: Vec<(KernelSource, u32)>,
    pub longest_launch_seconds: f64,
    by_text: BTreeMap<String, Vec<u32>>,
}

impl Kernels {
    fn index_of(&mut self, kernel: (KernelSource, u32)) -> u32 {
        let alike = self.by_text.entry(kernel.0.source.clone()).or_default();
        alike.iter().copied().find(|&index| self.sources[index as usize] == kernel).unwrap_or_else(|| {
            alike.push(self.sources.len() as u32);
            self.sources.push(kernel);
            self.sources.len() as u32 - 1
        })
    }
}

pub(super) struct Stream<'a> {
    device: u32,
    pub pass: Pass<'a>,
    buffers: &'a mut Buffers,
    kernels: &'a mut Kernels,
    steps: &'a mut Vec<Step>,
    follows_launch: bool,
}

impl<'a> Stream<'a> {
    pub fn new(
        device: u32,
        pass: Pass<'a>,
        buffers: &'a mut Buffers,
        kernels: &'a mut Kernels,
        steps: &'a mut Vec<Step>,
    ) -> Self {
        Self { device, pass, buffers, kernels, steps, follows_launch: false }
    }

    /// Has the pass say which norms `op` shares with its neighbours. `next` is on the same GPU.
    pub fn begin_operation(&mut self, op: &Op, next: Option<&Operation>) {
        let pass = self.pass;
        let next_norm = next
            .and_then(|next| fusable_norm(op, &next.op, &pass, &mut |name| self.scratch(prefix_of(next.layer) + name)));
        self.pass = Pass { finished_norm: pass.next_norm, next_norm, ..pass };
    }

    pub fn scratch(&mut self, name: String) -> BufferId {
        self.buffers.add(name, Storage::Scratch, self.device)
    }

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id]
    }

    /// The index that the next step will have in its program.
    pub fn position(&self) -> u32 {
        self.steps.len() as u32
    }

    pub fn push(&mut self, work: Work) {
        let (operation, action, accesses) = match work {
            Work::Other(operation, action, accesses) => (operation, action, accesses),
            Work::Launch(operation, call) => {
                let Call { kernel, grid, scalars, dependent, traffic, flops_per_token, seconds, accesses } = call;
                self.kernels.longest_launch_seconds = self.kernels.longest_launch_seconds.max(seconds);
                let kernel = self.kernels.index_of((kernel, self.pass.device.cubin_arch));
                let dependent = dependent && self.follows_launch;
                let launch = Launch { kernel, grid, scalars, dependent, traffic, flops_per_token };
                (operation, Action::Launch(launch), accesses)
            }
        };
        let is_launch = matches!(action, Action::Launch(_));
        let region = |access: Access| match self.buffers[access.buffer].kind {
            Kind::ExpertCache { .. } => Region::Whole { buffer: access.buffer, mode: access.mode },
            Kind::OffloadedExperts { .. } if is_launch => Region::IfPinned(access),
            _ => Region::Exact(access),
        };
        let queue = if action == Action::Host { Queue::Host } else { Queue::Gpu { device: self.device, stream: 0 } };
        self.steps.push(Step { operation, queue, action, regions: accesses.into_iter().map(region).collect() });
        self.follows_launch = is_launch;
    }
}
