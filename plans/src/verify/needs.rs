//! What an operation needs of its buffers, and whether its steps together declare that much.

use super::{Scope, Verdict, buffer, operations};
use crate::op::{Matrix, Op, Projection, Residual, Routed, Shape, Update};
use crate::{Access, Buffer, BufferId, Mode, Role, Step};

/// Every buffer exists and has the role that its use implies, and every size that is derived in 32 bits fits them.
pub(super) fn check_operation(scope: Scope, op: &Op) -> Verdict {
    let (Needs(needs), model) = (operations::needs(op), &scope.plan.model);
    for need in &needs {
        let Buffer { name, role, bytes: held, .. } = buffer(scope.plan, need.buffer)?;
        let bytes = match need.extent {
            Extent::Weight(_) => {
                require!(matches!(role, Role::Weight(_)), Role, "{name} is not a weight");
                continue;
            }
            Extent::PerSequence(bytes) => {
                // The runtime finds a sequence's state by the buffer's size, and a kernel by the operation's.
                let all = bytes!(bytes, model.sequences);
                require!(*role == Role::Recurrent, Role, "{name} holds state, and its role does not say so");
                require!(*held == all, Role, "{name} has {held} bytes, and its sequences take {all}");
                all
            }
            Extent::Fixed(bytes) | Extent::PerRow(bytes) | Extent::PerSpan(bytes, _) => bytes,
        };
        require!(bytes <= u32::MAX.into(), Wrap, "an entry of {name} has {bytes} bytes, more than 32 bits count");
    }
    if let Op::TopK(op) = op {
        let (ranked, logits) = (op.vocabulary, model.vocabulary);
        require!(ranked == logits, Operation, "it ranks {ranked} logits, and the model has {logits}");
    }
    let listed = op.operands().into_iter().all(|operand| needs.iter().any(|need| need.buffer == operand.buffer));
    require!(listed, Operation, "it has an operand that the verifier does not know; please report this");
    Ok(())
}

/// An operation's launches share its work, so they are judged together.
pub(super) fn check_program(scope: Scope) -> Verdict {
    let mut steps_of = vec![Vec::new(); scope.program.operations.len()];
    for (index, step) in scope.program.steps.iter().enumerate() {
        let Some(operation) = step.operation else { continue };
        let fused = scope.program.fused_step(index).map(|before| &scope.program.steps[before]);
        steps_of[operation as usize].extend(fused.into_iter().chain([step]));
    }
    for (index, (operation, steps)) in scope.program.operations.iter().zip(steps_of).enumerate() {
        check_covered(scope, &operation.op, &steps)
            .map_err(|error| error.within(format!("operation {index} ({})", operation.name)))?;
    }
    Ok(())
}

pub(super) fn check_covered(scope: Scope, op: &Op, steps: &[&Step]) -> Verdict {
    for Need { buffer, mode, extent } in operations::needs(op).0 {
        let accesses = || steps.iter().flat_map(|step| &step.accesses).filter(|access| access.buffer == buffer);
        let declares = |mode: Mode| {
            let suiting = || accesses().filter(|access| [mode, Mode::Update].contains(&access.mode));
            match extent {
                Extent::Weight(bytes) => covered_in_pieces(suiting()) >= bytes,
                _ => suiting().any(|access| covers(scope, access, extent)),
            }
        };
        let name = &scope.plan.buffers[buffer.index()].name;
        require!(declares(mode), Operation, "no step of it declares its {mode:?} of {name}: {extent:?} bytes");
    }
    Ok(())
}

/// How far from the start the accesses reach without a gap. A chunk takes offloaded experts group by group.
fn covered_in_pieces<'a>(accesses: impl Iterator<Item = &'a Access>) -> u64 {
    let reach = |end: u64, access: &Access| match access.offset <= end {
        true => end.max(access.offset.saturating_add(access.extent.fixed)),
        false => end,
    };
    accesses.fold(0, reach)
}

fn covers(scope: Scope, access: &Access, needed: Extent) -> bool {
    let crate::Extent { fixed, per_token, per_span, span } = access.extent;
    access.offset == 0
        && match needed {
            Extent::Weight(bytes) | Extent::Fixed(bytes) => fixed >= bytes,
            Extent::PerSequence(bytes) => fixed >= bytes!(bytes, scope.plan.model.sequences),
            // Both sides are linear in the row count, so the ends decide.
            Extent::PerRow(bytes) => [1, scope.program.capacity]
                .into_iter()
                .all(|rows| fixed.saturating_add(bytes!(per_token, rows)) >= bytes!(bytes, rows)),
            Extent::PerSpan(bytes, needed_span) => u64::from(per_span) >= bytes && span == needed_span,
        }
}

struct Need {
    buffer: BufferId,
    mode: Mode,
    extent: Extent,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Extent {
    /// A lower bound.
    Weight(u64),
    Fixed(u64),
    PerRow(u64),
    PerSequence(u64),
    PerSpan(u64, u32),
}

pub(super) const HALF: u64 = 2;
pub(super) const WORD: u64 = 4;

/// A product that saturates.
macro_rules! bytes {
    ($($factor:expr),+) => { 1u64$(.saturating_mul(u64::from($factor)))+ };
}
pub(super) use bytes;

/// Repacking is lossless, so a matrix is no smaller than in its GGUF file.
fn matrix_bytes(shape: Shape) -> u64 {
    bytes!(shape.rows, shape.format.row_bytes(shape.columns))
}

pub(super) fn expert_bytes(routed: &Routed) -> u64 {
    [routed.gate, routed.up, routed.down].map(matrix_bytes).into_iter().fold(0, u64::saturating_add)
}

pub(super) fn row_bytes(residual: Residual) -> u64 {
    bytes!(WORD, residual.streams, residual.width)
}

#[derive(Default)]
pub(super) struct Needs(Vec<Need>);

impl Needs {
    pub fn add(&mut self, buffer: BufferId, mode: Mode, extent: Extent) {
        self.0.push(Need { buffer, mode, extent });
    }

    pub fn input(&mut self, buffer: BufferId, bytes: u64) {
        self.add(buffer, Mode::Read, Extent::PerRow(bytes));
    }

    pub fn output(&mut self, buffer: BufferId, bytes: u64) {
        self.add(buffer, Mode::Write, Extent::PerRow(bytes));
    }

    pub fn state(&mut self, buffer: BufferId, bytes: u64) {
        self.add(buffer, Mode::Update, Extent::PerSequence(bytes));
    }

    pub fn history(&mut self, buffer: BufferId) {
        self.add(buffer, Mode::Read, Extent::PerSpan(WORD, 1));
    }

    pub fn weights(&mut self, buffers: impl IntoIterator<Item = BufferId>, bytes: u64) {
        buffers.into_iter().for_each(|buffer| self.add(buffer, Mode::Read, Extent::Weight(bytes)));
    }

    pub fn matrices(&mut self, matrices: impl IntoIterator<Item = Matrix>) {
        matrices.into_iter().for_each(|matrix| self.weights([matrix.buffer], matrix_bytes(matrix.shape)));
    }

    pub fn projections(&mut self, projections: &[Projection]) {
        for &Projection { matrix, output } in projections {
            self.matrices([matrix]);
            self.output(output, bytes!(WORD, matrix.shape.rows));
        }
    }

    pub fn update(&mut self, update: Update) {
        self.add(update.residual.buffer, Mode::Update, Extent::PerRow(row_bytes(update.residual)));
        update.weights.iter().for_each(|&weights| self.input(weights, bytes!(WORD, update.residual.streams)));
    }
}
