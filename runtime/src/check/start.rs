//! What a GPU plan proves before it reports ready.

use super::script::{self, Base, Move};
use super::{Checker, Comparison, Observer, deep, kernel_of, peer, report};
use crate::executor::{Executor, Run};
use crate::host::CpuOptions;
use crate::{Error, Result};
use std::collections::BTreeSet;
use std::ops::Range;
use strata_plan::op::Op;
use strata_plan::{Plan, Program, ProgramKind, Queue, Step};

/// More than one tile of 16, and not a whole number of them.
const CHUNK_TOKENS: u32 = 19;
/// A near-tie leaves a kernel untested, and other tokens will not tie.
const ATTEMPTS: u32 = 3;

/// Each GPU proves its own kernels, even those that it shares with another.
struct Untested(BTreeSet<Proof>);

/// What a comparison shows of a kernel.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Proof {
    device: u32,
    kernel: u32,
    /// As a [fused step](Program::fused_step), of which its own operation's comparison sees only a part.
    is_fused: bool,
}

/// What comparing the operation of these steps shows.
fn proofs(program: &Program, steps: Range<usize>) -> impl Iterator<Item = Proof> {
    let fused = program.fused_step(steps.start).map(|index| (index, true));
    steps.map(|index| (index, false)).chain(fused).filter_map(|(index, is_fused)| {
        let step = &program.steps[index];
        let Queue::Gpu { device, .. } = step.queue else { return None };
        Some(Proof { device, kernel: kernel_of(&step.action)?, is_fused })
    })
}

impl Observer for Untested {
    fn wants(&self, program: &Program, steps: Range<usize>) -> bool {
        proofs(program, steps).any(|proof| self.0.contains(&proof))
    }

    fn observe(&mut self, plan: &Plan, comparison: Comparison) -> Result<()> {
        if comparison.failed() {
            return Err(Error::Fault(format!(
                "a known-answer test failed: this GPU and the CPU disagree.\n{}\
                 Run the plan with --self-test, and report what that prints",
                report::comparison(plan, &comparison)
            )));
        }
        if 2 * comparison.tied <= comparison.run.control().tokens as usize {
            proofs(&plan.programs[comparison.run.program()], comparison.steps)
                .for_each(|proof| _ = self.0.remove(&proof));
        }
        Ok(())
    }
}

/// Compares every distinct kernel with the CPU, in the first operation that uses it, and attention's again at depth.
pub fn known_answers(executor: &mut Executor, options: CpuOptions) -> Result<()> {
    let plan = executor.plan.clone();
    let steps = script::decode_capacities(&plan);
    let mut moves = vec![Move::Chunk(CHUNK_TOKENS)];
    moves.extend(steps.iter().map(|&tokens| Move::Decode { tokens, kept: tokens - tokens / 3 }));
    moves.extend([Move::Draft, Move::Encode(script::IMAGE_TOKENS)]);
    let operations = plan.programs.iter().flat_map(|program| &program.operations);
    let deepest = operations.filter_map(|operation| deep::depth(&operation.op)).max().unwrap_or(0);
    let depth = CHUNK_TOKENS + deepest.max(steps.iter().sum::<u32>() + 2).min(plan.model.context);
    let mut checker = Checker::new(&plan, options, CHUNK_TOKENS, depth)?;

    // The peer comes first, or a step that uses it would be blamed for its faults.
    peer::compare(&mut checker, executor)?;
    prove(
        &plan,
        |_| true,
        |attempt, untested| {
            script::play(executor, &moves, Base::Near, attempt, |executor, run| {
                checker.run(executor, run, untested)?;
                executor.check_logits(run)
            })
        },
    )?;
    prove(
        &plan,
        |op| deep::depth(op).is_some(),
        |attempt, untested| deep::compare(&mut checker, executor, CHUNK_TOKENS, attempt, untested),
    )
}

/// Has `compare` try until it has tested every kernel of the operations that are `wanted`.
fn prove(
    plan: &Plan,
    wanted: fn(&Op) -> bool,
    mut compare: impl FnMut(u32, &mut Untested) -> Result<()>,
) -> Result<()> {
    let all = plan.programs.iter().flat_map(|program| {
        let is_wanted =
            |step: &Step| step.operation.is_some_and(|index| wanted(&program.operations[index as usize].op));
        let steps = program.steps.iter().enumerate().filter(move |(_, step)| is_wanted(step));
        steps.flat_map(|(index, _)| proofs(program, index..index + 1))
    });
    let mut untested = Untested(all.collect());
    for attempt in 0..ATTEMPTS {
        compare(attempt, &mut untested)?;
        if untested.0.is_empty() {
            return Ok(());
        }
    }
    let names: Vec<_> = untested.0.iter().map(|proof| plan.kernels[proof.kernel as usize].to_string()).collect();
    Err(Error::Fault(format!(
        "a known-answer test failed: in {ATTEMPTS} attempts, the operations that use {} never chose the experts or \
         blocks that the CPU chose. Run the plan with --self-test, and report what that prints",
        names.join(", ")
    )))
}

/// Runs every program at its largest, at the end of the context, so that the worst case does not wait for hours.
pub fn rehearse(executor: &mut Executor) -> Result<()> {
    let context = executor.plan.model.context;
    let at_the_end = |tokens: u32| Move::Restart(context.saturating_sub(tokens));
    let chunk = executor.capacity(ProgramKind::Prefill);
    let mut moves = vec![at_the_end(chunk), Move::Chunk(chunk)];
    for tokens in script::decode_capacities(&executor.plan) {
        moves.extend([at_the_end(tokens), Move::Decode { tokens, kept: tokens }]);
    }
    moves.extend([at_the_end(1), Move::Draft, Move::Encode(u32::MAX)]);
    let plan = executor.plan.clone();
    let run = |executor: &mut Executor, run: &Run| {
        let program = &plan.programs[run.program()];
        let on_gpus = program.steps.iter().rposition(|step| step.queue != Queue::Host).map_or(0, |last| last + 1);
        // Last layers that run on the CPU would take minutes over such a chunk.
        if program.kind == ProgramKind::Prefill && on_gpus < program.steps.len() {
            return (0..on_gpus).try_for_each(|step| executor.run_step(run, step));
        }
        executor.run(run).and_then(|()| executor.check_logits(run))
    };
    script::play(executor, &moves, Base::Far, 0, run).map_err(|error| match error {
        Error::Fault(cause) => Error::Fault(format!("the rehearsal at the end of the context failed: {cause}")),
        other => other,
    })
}
