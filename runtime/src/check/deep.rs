//! Attention deep in a context, where it scores and selects blocks, walks over many tiles and merges their parts.
//!
//! Reading that far would take seconds, so the operation runs by itself, on random caches and inputs.

use super::coding::Coding;
use super::script::Base;
use super::{Checker, Observer, kernel_of};
use crate::Result;
use crate::executor::{Executor, Run};
use std::ops::Range;
use strata_plan::abi::MAX_ROLLBACK;
use strata_plan::op::Op;
use strata_plan::{Mode, ProgramKind, Segment, Size, Step};

/// More positions than a dense decode step's blocks take in their first turn.
const DENSE_DEPTH: u32 = 4200;

/// Where selection keeps half of the blocks, and the last is incomplete.
pub fn depth(op: &Op) -> Option<u32> {
    let Op::Attention(op) = op else { return None };
    op.queries.as_ref().map(|_| op.half_selected_depth().map_or(DENSE_DEPTH, |depth| depth | 1))
}

/// Compares each attention that `observer` wants, on up to `most_tokens`. `salt` picks other values.
pub fn compare(
    checker: &mut Checker,
    executor: &mut Executor,
    most_tokens: u32,
    salt: u32,
    observer: &mut dyn Observer,
) -> Result<()> {
    let plan = executor.plan.clone();
    for program in &plan.programs {
        for (index, operation) in (0..).zip(&program.operations) {
            let Some(depth) = depth(&operation.op) else { continue };
            let is_own = |step: &Step| step.operation == Some(index);
            let (first, last) = (program.steps.iter().position(is_own), program.steps.iter().rposition(is_own));
            let Some((first, last)) = first.zip(last) else { continue };
            if !observer.wants(program, first..last + 1) {
                continue;
            }
            let run = ready(executor, program.kind, program.capacity.min(most_tokens), depth)?;
            prepare(executor, &run, first..last + 1, &operation.op, salt)?;
            observer.observe(&plan, checker.compare(executor, &run, index as usize, first..last + 1)?)?;
        }
    }
    executor.clear_state()
}

fn ready(executor: &Executor, kind: ProgramKind, rows: u32, depth: u32) -> Result<Run> {
    let (limits, tokens) = (executor.plan.row_limits(), vec![0; rows as usize]);
    // A chunk takes one kernel up to that depth, and another beyond.
    let depth = if kind == ProgramKind::Prefill { depth.saturating_sub(rows / 2) } else { depth };
    if kind != ProgramKind::Decode || rows <= MAX_ROLLBACK {
        return executor.set_tokens(kind, depth.min(limits.context.saturating_sub(rows)), &tokens);
    }
    // One sequence cannot fill such a step.
    let ((first, rest), base) = (tokens.split_at(rows as usize / 2), Base::Near.in_pool(limits));
    let position = depth.min(limits.context.min(limits.pool - base).saturating_sub(rows));
    executor.set_segments(
        kind,
        &[Segment::alone(0, first), Segment { sequence: 1, base, ..Segment::alone(position, rest) }],
    )
}

fn prepare(executor: &mut Executor, run: &Run, steps: Range<usize>, op: &Op, salt: u32) -> Result<()> {
    let plan = executor.plan.clone();
    // These launches give each GPU its copy of the control record.
    for (index, step) in plan.programs[run.program()].steps[..steps.start].iter().enumerate() {
        if step.operation.is_none() && kernel_of(&step.action).is_some() {
            executor.run_step(run, index)?;
        }
    }
    executor.clear_directories()?;
    for operand in op.operands() {
        let is_input =
            matches!((operand.size, operand.mode), (Size::PerSpan { .. }, _) | (Size::PerRow(_), Mode::Read));
        let Some(coding) = Coding::of(&operand).filter(|_| is_input) else { continue };
        let access = strata_quant::access(&operand, plan.model.sequences);
        let region = executor.memory.buffer(access.buffer);
        let bytes = access.extent.at(run.control().start, run.control().tokens).min(region.bytes());
        executor.memory.write(region, 0, &coding.random(bytes as usize, &[salt, access.buffer.0]))?;
    }
    Ok(())
}
