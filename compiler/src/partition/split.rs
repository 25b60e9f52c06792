//! Shares a program's operations among devices, and carries the residual from each to the next through pinned memory.
//!
//! A buffer belongs to the last device that uses it. An earlier one gets a replica: a second copy of a weight, or scratch
//! whose contents it sends on.

use super::{Buffers, Kind, Placement, Program, looked_up};
use crate::graph::Storage;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use strata_plan::{Access, BufferId, Extent, Mode, Operation, ProgramKind};
use strata_quant::accesses;

/// A buffer's way from a GPU to the next device.
pub(crate) struct Transfer {
    pub from: BufferId,
    pub through: BufferId,
    pub to: BufferId,
    pub extent: Extent,
}

/// Each device that takes part in the program, with its operations.
pub(super) fn shares(program: &Program, placement: &Placement) -> Vec<(u32, Range<usize>)> {
    let first = match program.kind {
        ProgramKind::Decode | ProgramKind::Prefill => 0,
        ProgramKind::Encode => placement.encoder_device(),
        ProgramKind::Head | ProgramKind::Draft | ProgramKind::Peer => placement.last_device(),
    };
    let mut shares = vec![(first, 0..0)];
    for (index, operation) in program.operations.iter().enumerate() {
        let (last, range) = shares.last_mut().expect("there is a first share");
        match operation.layer.map(|layer| placement.device_of(layer)) {
            Some(device) if device > *last => shares.push((device, index..index + 1)),
            _ => range.end = index + 1,
        }
    }
    shares
}

/// The device that each of the graph's buffers belongs to.
pub(super) fn owners(buffers: usize, programs: &[Program], placement: &Placement) -> Vec<u32> {
    let mut owners = vec![0; buffers];
    for program in programs {
        for (device, range) in shares(program, placement).into_iter().filter(|&(device, _)| device > 0) {
            for operand in program.operations[range].iter().flat_map(|each| each.op.operands()) {
                owners[operand.buffer.index()] = owners[operand.buffer.index()].max(device);
            }
        }
    }
    owners
}

/// By the graph's buffer and the GPU.
#[derive(Default)]
pub(super) struct Replicas(BTreeMap<(BufferId, u32), BufferId>);

impl Replicas {
    /// Makes the operations name `device`'s buffers, and returns what they write that a later device goes on with.
    pub fn localise(
        &mut self,
        buffers: &mut Buffers,
        operations: &mut [Operation],
        device: u32,
        fixed_tokens: Option<u32>,
        placement: &Placement,
    ) -> Vec<Transfer> {
        let mut seen = BTreeSet::new();
        let mut leaving: Vec<_> = operations.iter().flat_map(|each| accesses(&each.op, 1)).collect();
        leaving
            .retain(|each| each.mode != Mode::Read && buffers[each.buffer].device > device && seen.insert(each.buffer));
        for Operation { op, .. } in operations {
            // A table on the host serves every device.
            let local = match placement.looks_up_on_host(op) {
                true => vec![looked_up(op)],
                false => op.operands_mut().into_iter().map(|operand| operand.buffer).collect(),
            };
            local.into_iter().for_each(|buffer| *buffer = self.on(buffers, *buffer, device));
        }
        let transfer = |Access { buffer, extent, .. }| Transfer {
            from: self.on(buffers, buffer, device),
            through: buffers.add(format!("{} leaving GPU {device}", buffers[buffer].name), Kind::SendBuffer, device),
            to: self.on(buffers, buffer, device + 1),
            extent: fixed_tokens.map_or(extent, |tokens| Extent::fixed(extent.at(0, tokens))),
        };
        leaving.into_iter().map(transfer).collect()
    }

    fn on(&mut self, buffers: &mut Buffers, buffer: BufferId, device: u32) -> BufferId {
        let storage = match &buffers[buffer].kind {
            _ if buffers[buffer].device == device => return buffer,
            Kind::Plain(weight @ Storage::Packed { .. }) => weight.clone(),
            Kind::Plain(Storage::Scratch | Storage::Exchange | Storage::ChunkResult) => Storage::Scratch,
            // Ports serve every GPU. State that two of them shared would be refused by the verifier.
            _ => return buffer,
        };
        let add = || buffers.add(format!("{} on GPU {device}", buffers[buffer].name), storage, device);
        *self.0.entry((buffer, device)).or_insert_with(add)
    }
}
