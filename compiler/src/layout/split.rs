//! Shares a program's operations among GPUs, and carries the residual from each to the next through pinned memory.
//!
//! A buffer belongs to the last GPU that uses it. An earlier one gets a twin: a second copy of a weight, or scratch
//! whose contents it sends on.

use super::Placement;
use super::lower::Lowered;
use super::operands::operands;
use crate::graph::{Graph, Node, Storage};
use std::ops::Range;
use strata_kernels::accesses;
use strata_plan::{Access, Action, BufferId, Extent, Mode, Operation, ProgramKind, Step};

/// The operations that one GPU carries out.
pub(super) struct Part {
    pub device: u32,
    pub operations: Range<usize>,
}

/// A buffer on its way to the next GPU.
pub(super) struct Parcel {
    /// As the graph knows it.
    buffer: BufferId,
    pinned: BufferId,
    extent: Extent,
    sent: u32,
}

pub(super) fn parts(kind: ProgramKind, operations: &[Operation], placement: &Placement) -> Vec<Part> {
    let trunk = matches!(kind, ProgramKind::Window | ProgramKind::Chunk);
    let mut parts = vec![Part { device: if trunk { 0 } else { placement.last_device() }, operations: 0..0 }];
    for (index, operation) in operations.iter().enumerate() {
        let last = parts.last_mut().expect("there is a first part");
        match operation.layer.map(|layer| placement.device_of(layer)) {
            Some(device) if device > last.device => parts.push(Part { device, operations: index..index + 1 }),
            _ => last.operations.end = index + 1,
        }
    }
    parts
}

/// The GPU that each of the graph's buffers belongs to.
pub(super) fn homes(graph: &Graph, placement: &Placement) -> Vec<u32> {
    let mut homes = vec![0; graph.buffers.len()];
    for routine in &graph.programs {
        for part in parts(routine.kind, &routine.operations, placement).iter().filter(|part| part.device > 0) {
            for access in routine.operations[part.operations.clone()].iter().flat_map(|each| accesses(&each.op)) {
                homes[access.buffer.index()] = homes[access.buffer.index()].max(part.device);
            }
        }
    }
    homes
}

impl Lowered {
    /// Makes the operations name the present GPU's buffers.
    pub(super) fn localise(&mut self, operations: &mut [Operation]) {
        for buffer in operations.iter_mut().flat_map(|operation| operands(&mut operation.op)) {
            *buffer = self.local(*buffer);
        }
    }

    fn local(&mut self, buffer: BufferId) -> BufferId {
        let Node { name, storage } = &self.buffers[buffer.index()];
        let storage = match storage {
            _ if self.homes[buffer.index()] == self.device => return buffer,
            Storage::Packed { .. } => storage.clone(),
            Storage::Scratch | Storage::Exchange => Storage::Scratch,
            // Ports serve every GPU. State that two of them shared would be refused by the verifier.
            _ => return buffer,
        };
        let key = (buffer, self.device);
        if !self.twins.contains_key(&key) {
            let twin = self.add(format!("{name} on GPU {}", self.device), storage);
            self.twins.insert(key, twin);
        }
        self.twins[&key]
    }

    /// Ends the present GPU's part by copying out what a later GPU goes on with. `written` is what the part wrote, by
    /// the graph's names. A graph copies the rows of `fixed_tokens`, whatever the run's count.
    pub(super) fn send(&mut self, written: &[Access], fixed_tokens: Option<u32>, steps: &mut Vec<Step>) -> Vec<Parcel> {
        let mut parcels: Vec<Parcel> = Vec::new();
        for &Access { buffer, extent, .. } in written {
            if self.homes[buffer.index()] <= self.device || parcels.iter().any(|parcel| parcel.buffer == buffer) {
                continue;
            }
            let extent = fixed_tokens.map_or(extent, |tokens| Extent::fixed(extent.at(0, tokens)));
            let name = format!("{} leaving GPU {}", self.buffers[buffer.index()].name, self.device);
            let (local, pinned, sent) = (self.local(buffer), self.add(name, Storage::HandOff), self.event());
            steps.push(self.copy(local, pinned, extent));
            steps.push(self.bare_step(Action::Signal { event: sent }));
            parcels.push(Parcel { buffer, pinned, extent, sent });
        }
        parcels
    }

    /// Opens the present GPU's part with what the one before it sent.
    pub(super) fn receive(&mut self, parcels: &[Parcel], steps: &mut Vec<Step>) {
        steps.extend(parcels.iter().map(|parcel| self.bare_step(Action::Wait { event: parcel.sent })));
        for parcel in parcels {
            let local = self.local(parcel.buffer);
            steps.push(self.copy(parcel.pinned, local, parcel.extent));
        }
    }

    fn copy(&self, from: BufferId, to: BufferId, extent: Extent) -> Step {
        let access = |buffer, mode| Access { buffer, mode, offset: 0, extent };
        Step { accesses: vec![access(from, Mode::Read), access(to, Mode::Write)], ..self.bare_step(Action::Copy) }
    }

    fn bare_step(&self, action: Action) -> Step {
        Step { operation: None, queue: self.queue(0), action, accesses: Vec::new() }
    }
}
