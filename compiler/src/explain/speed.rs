//! The speed that memory bandwidth would allow.

use serde::Serialize;
use strata_plan::op::Op;
use strata_plan::{Action, Plan, Program, Queue, Role, Step};

/// Two channels of DDR4-3200. A plan does not know its host's memory.
pub const ASSUMED_HOST_GIGABYTES_PER_SECOND: u32 = 50;

/// Decoding one token, if memory bandwidth were the only limit.
#[derive(Serialize)]
pub struct Speed {
    pub position: u32,
    pub bytes_per_token: u64,
    pub tokens_per_second: f64,
}

pub fn speed(plan: &Plan, decode: &Program, position: u32) -> Speed {
    let (mut bytes_per_token, mut nanoseconds) = (0u64, 0.0);
    for step in &decode.steps {
        let rate = match step.queue {
            Queue::Host => ASSUMED_HOST_GIGABYTES_PER_SECOND,
            Queue::Gpu { device, .. } => plan.target.devices[device as usize].gigabytes_per_second,
        };
        let bytes = traffic(plan, decode, step, position);
        bytes_per_token = bytes_per_token.saturating_add(bytes);
        nanoseconds += bytes as f64 / f64::from(rate);
    }
    Speed { position, bytes_per_token, tokens_per_second: (1e9 / nanoseconds).round() }
}

/// The bytes that a step moves for one token.
pub fn traffic(plan: &Plan, program: &Program, step: &Step, position: u32) -> u64 {
    if let Action::Launch(launch) = &step.action {
        return launch.traffic.at(position, 1);
    }
    // The launches count the experts, as though every pick were in a slot.
    if matches!(step.action, Action::Experts(_)) {
        return 0;
    }
    // A host step declares all that it may read, and of a table, the experts, a sparse cache or the state it reads a share.
    let op = step.operation.map(|index| &program.operations[index as usize].op);
    let bytes = step.accesses.iter().map(|access| {
        let (part, whole) = match op {
            Some(Op::Embed(embed)) if embed.table.buffer == access.buffer => (1, embed.table.shape.rows.into()),
            Some(Op::DraftInput(draft)) if draft.table.buffer == access.buffer => (1, draft.table.shape.rows.into()),
            Some(Op::NgramGather(gather)) if gather.table == access.buffer => (gather.heads.len() as u64, gather.rows),
            Some(Op::FeedForward(network)) => (network.routed.as_ref())
                .filter(|routed| routed.experts == access.buffer)
                .map_or((1, 1), |routed| (routed.used.into(), routed.router.shape.rows.into())),
            Some(Op::Attention(attention)) if attention.cache == access.buffer => {
                let seen = match (&attention.queries, &attention.indexer) {
                    (None, _) => 1,
                    (Some(queries), Some(indexer)) => (queries.selection.as_ref())
                        .map_or(u64::MAX, |selection| u64::from(selection.kept) * u64::from(indexer.block)),
                    (Some(_), None) => u64::MAX,
                };
                (seen.min(u64::from(position) + 1), u64::from(position) + 1)
            }
            _ => match plan.buffers[access.buffer.index()].role {
                Role::Exchange => (0, 1),
                Role::Recurrent => (1, plan.model.sequences.into()),
                _ => (1, 1),
            },
        };
        (u128::from(access.extent.at(position, 1)) * u128::from(part) / u128::from(whole.max(1))) as u64
    });
    bytes.fold(0, u64::saturating_add)
}
