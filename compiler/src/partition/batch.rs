//! The decode program for more sequences than the graph's own programs have rows.

use super::{Buffers, Kind, Program};
use crate::graph::Storage;
use crate::layout::Options;
use std::collections::BTreeMap;
use strata_plan::abi::MAX_ROWS;
use strata_plan::{Operand, ProgramKind};

/// The start-up checks need room for two sequences of a few steps each.
const LEAST_CONTEXT: u32 = 8 * MAX_ROWS;

/// Adds it if the options call for it. Offloaded experts take fewer rows, since their misses would leave no gain.
pub(super) fn add_widest_step(programs: &mut Vec<Program>, buffers: &mut Buffers, options: &Options) {
    let Some(index) = programs.iter().rposition(|program| program.kind == ProgramKind::Decode) else { return };
    let is_offloaded = !options.placement.offloading.is_empty();
    if options.sequences <= programs[index].capacity || is_offloaded || options.context < LEAST_CONTEXT {
        return;
    }
    let (mut operations, mut own) = (programs[index].operations.clone(), BTreeMap::new());
    for Operand { buffer, .. } in operations.iter_mut().flat_map(|operation| operation.op.operands_mut()) {
        // Scratch belongs to one program.
        if matches!(buffers[*buffer].kind, Kind::Plain(Storage::Scratch)) {
            let (name, device) = (buffers[*buffer].name.clone(), buffers[*buffer].device);
            *buffer = *own.entry(*buffer).or_insert_with(|| buffers.add(name, Storage::Scratch, device));
        }
    }
    programs
        .insert(index + 1, Program { kind: ProgramKind::Decode, capacity: MAX_ROWS, operations, stages: Vec::new() });
}
