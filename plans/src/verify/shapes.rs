//! The tests that operations' sizes are put to.

use super::Verdict;
use crate::op::{Residual, Shape};

pub(super) fn channels(residual: Residual) -> u64 {
    u64::from(residual.streams) * u64::from(residual.width)
}

pub(super) fn residual(residual: Residual) -> Verdict {
    positive(&[("count of streams", residual.streams), ("width", residual.width)])
}

pub(super) fn positive(sizes: &[(&str, u32)]) -> Verdict {
    for (name, size) in sizes {
        require!(*size > 0, Operation, "its {name} is 0");
    }
    Ok(())
}

pub(super) fn grouped(name: &str, heads: u32, key_heads: u32) -> Verdict {
    require!(
        heads > 0 && heads.is_multiple_of(key_heads),
        Operation,
        "{heads} {name} cannot share {key_heads} key heads"
    );
    Ok(())
}

pub(super) fn takes(name: &str, shape: Shape, inputs: u64) -> Verdict {
    let Shape { format, rows, columns, .. } = shape;
    let block = format.block().0.max(32);
    require!(rows > 0 && columns > 0, Operation, "{name} has {rows} rows of {columns} columns");
    require!(
        columns % block == 0,
        Operation,
        "{name} has {columns} columns, and {format:?} needs a multiple of {block}"
    );
    require!(u64::from(columns) == inputs, Operation, "{name} has {columns} columns for {inputs} inputs");
    Ok(())
}

pub(super) fn maps(name: &str, shape: Shape, inputs: u64, outputs: u64) -> Verdict {
    takes(name, shape, inputs)?;
    require!(u64::from(shape.rows) == outputs, Operation, "{name} has {} rows for {outputs} outputs", shape.rows);
    Ok(())
}
