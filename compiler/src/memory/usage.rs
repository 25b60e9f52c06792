//! What the programs do with each buffer.

use crate::graph::Graph;
use crate::layout::Options;
use crate::lower::{Lowered, Region};
use strata_plan::abi::{Abi, Fault, TopK};
use strata_plan::{Access, Extent, Queue};

#[derive(Clone, Copy)]
pub(super) struct Usage {
    /// The most that is touched, at the end of the KV pool.
    pub bytes: u64,
    /// The one that grows fastest with the position.
    pub extent: Extent,
    pub by_host: bool,
    pub life: Option<Life>,
}

/// The last program to use a buffer, and its first and last step there.
#[derive(Clone, Copy)]
pub(super) struct Life {
    pub program: usize,
    pub first: usize,
    pub last: usize,
}

pub(super) fn survey(graph: &Graph, lowered: &Lowered, options: &Options) -> Vec<Usage> {
    let unused = Usage { bytes: 0, extent: Extent::fixed(0), by_host: false, life: None };
    let mut usages = vec![unused; lowered.buffers.iter().len()];
    let with_logits = lowered.programs.iter().filter(|program| program.kind.is_graph());
    let (ports, rows) = (&graph.ports, with_logits.map(|program| u64::from(program.capacity)).max().unwrap_or(0));
    let most_rows = lowered.programs.iter().map(|program| program.capacity).max().unwrap_or(0);
    for (port, bytes) in [
        (ports.control, Abi::CURRENT.control_bytes(most_rows)),
        (ports.history, 4 * u64::from(options.pool)),
        (ports.fault, size_of::<Fault>() as u64),
        (ports.top_k, rows * size_of::<TopK>() as u64),
        (ports.logits, rows * 4 * u64::from(graph.vocabulary)),
        (ports.conversations, options.conversation_bytes),
    ] {
        usages[port.index()].bytes = bytes;
    }

    for (program_index, program) in lowered.programs.iter().enumerate() {
        let last_position = options.pool.saturating_sub(program.capacity);
        for (step_index, step) in program.steps.iter().enumerate() {
            let mut note = |access: &Access| {
                let usage = &mut usages[access.buffer.index()];
                usage.bytes = usage.bytes.max(access.offset + access.extent.at(last_position, program.capacity));
                if access.extent.per_span > usage.extent.per_span {
                    usage.extent = access.extent;
                }
                usage.by_host |= step.queue == Queue::Host;
                let first =
                    usage.life.filter(|life| life.program == program_index).map_or(step_index, |life| life.first);
                usage.life = Some(Life { program: program_index, first, last: step_index });
            };
            for region in &step.regions {
                if let Region::Exact(access) | Region::IfPinned(access) = region {
                    note(access);
                }
            }
            // An operation's own buffers stay apart even where its launches leave one untouched, so that the CPU
            // can run any operation of a GPU plan as its reference.
            let opens = step_index == 0 || program.steps[step_index - 1].operation != step.operation;
            let closes = program.steps.get(step_index + 1).is_none_or(|next| next.operation != step.operation);
            if let Some(operation) = step.operation.filter(|_| step.queue != Queue::Host && (opens || closes)) {
                strata_quant::accesses(&program.operations[operation as usize].op, options.sequences)
                    .iter()
                    .for_each(note);
            }
        }
    }
    usages
}
