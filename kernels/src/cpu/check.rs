//! What the CPU code takes for granted about an operation's sizes.

use super::Fault;
use crate::weights::layout::{GROUP_VALUES, Layout};
use strata_plan::op::*;

// These keep a task's arrays within a thread's own space.
pub(super) const MAX_HEAD_WIDTH: usize = 1024;
const MAX_DELTA_HEAD_WIDTH: u64 = 256;
const MAX_EXPERTS_USED: u64 = 4096;
/// Keeps products of two sizes within 32 bits.
const MAX_COUNT: u64 = 1 << 15;

type Checked = Result<(), Fault>;

/// Whether the sizes in `op` agree with each other, and are within the CPU's limits.
pub fn check(op: &Op) -> Checked {
    match op {
        Op::Embed(op) => residual(op.output).and(matrix("table", op.table.shape, None, op.output.width)),
        Op::Norm(Norm { input, .. }) | Op::KeepHidden(KeepHidden { input, .. }) => residual(*input),
        Op::Pick(op) => residual(op.output),
        Op::Mix(op) => {
            residual(op.input)?;
            let channels = op.input.streams * op.input.width;
            matrix("down matrix", op.down.shape, None, channels)?;
            matrix("up matrix", op.up.shape, Some(channels), op.down.shape.rows)?;
            op.inject.iter().try_for_each(|inject| matrix("inject matrix", inject.matrix.shape, None, channels))
        }
        Op::Project(op) => {
            within("number of products", op.products.len() as u64, MAX_COUNT)?;
            let columns = op.products[0].matrix.shape.columns;
            op.products.iter().try_for_each(|product| matrix("matrix", product.matrix.shape, None, columns))
        }
        Op::ProjectAdd(op) => {
            residual(op.update.residual)?;
            matrix("matrix", op.matrix.shape, Some(op.update.residual.width), op.matrix.shape.columns)
        }
        Op::DeltaNet(op) => {
            within("head width", op.head_width, MAX_DELTA_HEAD_WIDTH)?;
            within("number of key heads", op.key_heads, MAX_COUNT)?;
            within("number of value heads", op.value_heads, MAX_COUNT)?;
            within("number of taps", op.taps, MAX_COUNT)
        }
        Op::Attention(op) => attention(op),
        Op::FeedForward(op) => {
            let width = op.update.residual.width;
            residual(op.update.residual)?;
            op.routed.iter().try_for_each(|op| routed(op, width))?;
            op.dense.iter().try_for_each(|op| {
                network([op.gate.shape, op.up.shape, op.down.shape], width)?;
                op.output_gate.iter().try_for_each(|gate| matrix("output gate", gate.shape, Some(1), width))
            })
        }
        Op::NgramGather(op) => {
            multiple("row width", op.row_width, op.format.block().0)?;
            within("number of heads", op.heads.len() as u64, MAX_COUNT)?;
            op.heads.iter().try_for_each(|head| {
                within("order of a head", head.order, op.multipliers.len() as u64)?;
                within("size of a head", head.size, u64::MAX)
            })
        }
        Op::NgramAdd(op) => {
            residual(op.residual)?;
            within("number of taps", op.taps, MAX_COUNT).and(within("dilation", op.dilation, MAX_COUNT))
        }
        Op::Shortlist(op) => within("vocabulary", op.vocabulary, u32::MAX.into()),
        Op::DraftInput(op) => {
            residual(op.output)?;
            matrix("table", op.table.shape, None, op.output.width)?;
            matrix("matrix", op.matrix.shape, Some(op.output.width), 2 * op.output.width)
        }
    }
}

pub(super) fn routed(op: &Routed, width: u32) -> Checked {
    matrix("router", op.router.shape, None, width)?;
    within("number of experts used", op.used, MAX_EXPERTS_USED.min(op.router.shape.rows.into()))?;
    network([op.gate, op.up, op.down], width)
}

fn network([gate, up, down]: [Shape; 3], width: u32) -> Checked {
    matrix("gate matrix", gate, None, width)?;
    matrix("up matrix", up, Some(gate.rows), width)?;
    matrix("down matrix", down, Some(width), gate.rows)
}

fn attention(op: &Attention) -> Checked {
    let head = |name, width: u32| {
        within(name, width, MAX_HEAD_WIDTH as u64)?;
        match op.rope.width {
            rotated if rotated > width => Err(Fault::Invalid(format!("it rotates {rotated} components of {width}"))),
            _ => Ok(()),
        }
    };
    head("head width", op.head_width)?;
    within("number of key heads", op.kv_heads, MAX_COUNT)?;
    if op.format != KvFormat::F16 {
        multiple("head width", op.head_width, GROUP_VALUES)?;
    }
    if let Some(indexer) = &op.indexer {
        head("indexer's width", indexer.width)?;
        within("indexer's block", indexer.block, MAX_COUNT)?;
    }
    let Some(queries) = &op.queries else { return Ok(()) };
    multiple("number of heads", queries.heads, op.kv_heads)?;
    match (&queries.selection, &op.indexer) {
        (Some(selection), Some(_)) => {
            within("number of indexer heads", selection.heads, MAX_COUNT)?;
            within("number of blocks kept", selection.kept, u32::MAX.into())
        }
        (None, None) => Ok(()),
        _ => Err(Fault::Invalid("it has only one of an indexer and a selection".into())),
    }
}

fn residual(residual: Residual) -> Checked {
    within("residual's size", u64::from(residual.streams) * u64::from(residual.width), MAX_COUNT * MAX_COUNT)
}

fn matrix(name: &str, shape: Shape, rows: Option<u32>, columns: u32) -> Checked {
    let rows = rows.unwrap_or(shape.rows);
    if (shape.rows, shape.columns) != (rows, columns) {
        let found = format!("{} by {}", shape.rows, shape.columns);
        return Err(Fault::Invalid(format!("its {name} is {found}, where {rows} by {columns} is needed")));
    }
    within("number of rows", rows, u32::MAX.into())?;
    multiple("number of columns", columns, Layout::of(shape.format).block_values)
}

fn within(name: &str, value: impl Into<u64>, most: u64) -> Checked {
    match value.into() {
        value if (1..=most).contains(&value) => Ok(()),
        value => Err(Fault::Invalid(format!("its {name} is {value}, and the CPU takes 1 to {most}"))),
    }
}

fn multiple(name: &str, value: u32, unit: u32) -> Checked {
    if value > 0 && value.is_multiple_of(unit) {
        return Ok(());
    }
    Err(Fault::Invalid(format!("its {name} is {value}, which is not a positive multiple of {unit}")))
}
