//! An operation's operands in bytes. Buffers get their sizes from these, and steps their declarations.

use crate::layout::matrix_bytes;
use strata_plan::op::Op;
use strata_plan::{Access, Extent, Operand, Size};

/// One access for each operand, in a plan with this many sequences.
pub fn accesses(op: &Op, sequences: u32) -> Vec<Access> {
    op.operands().iter().map(|operand| access(operand, sequences)).collect()
}

pub fn access(operand: &Operand, sequences: u32) -> Access {
    let extent = match operand.size {
        Size::Fixed(bytes) => Extent::fixed(bytes),
        Size::PerRow(bytes) => Extent::per_token(bytes),
        Size::PerSequence(bytes) => Extent::fixed(bytes * u64::from(sequences)),
        Size::PerSpan { bytes, span } => Extent::per_span(bytes, span),
        Size::Matrix(shape) => Extent::fixed(matrix_bytes(shape)),
        Size::Experts { count, matrices } => {
            Extent::fixed(u64::from(count) * matrices.into_iter().map(matrix_bytes).sum::<u64>())
        }
    };
    Access { buffer: operand.buffer, mode: operand.mode, offset: 0, extent }
}
