//! What a GPU plan proves before it reports ready.

use super::tour::{self, Move};
use super::{Checker, Comparison, Judge, kernel_of, report};
use crate::executor::Executor;
use crate::host::CpuOptions;
use crate::{Error, Result};
use std::collections::BTreeSet;
use strata_plan::{Plan, ProgramKind, Queue, Step};

/// More than one tile of 16, and not a whole number of them.
const CHUNK_TOKENS: u32 = 19;
/// A near-tie leaves a kernel untested, and other tokens will not tie.
const ATTEMPTS: u32 = 3;

/// Each GPU proves its own kernels, even those that it shares with another.
struct Untested(BTreeSet<(u32, u32)>);

/// The GPU and the kernel of a launch.
fn launch_of(step: &Step) -> Option<(u32, u32)> {
    let Queue::Gpu { device, .. } = step.queue else { return None };
    Some((device, kernel_of(&step.action)?))
}

impl Judge for Untested {
    fn wants(&self, steps: &[Step]) -> bool {
        steps.iter().filter_map(launch_of).any(|launch| self.0.contains(&launch))
    }

    fn hear(&mut self, plan: &Plan, comparison: Comparison) -> Result<()> {
        if comparison.failed() {
            return Err(Error::Fault(format!(
                "a known-answer test failed: this GPU and the CPU disagree.\n{}\
                 Run the plan with --self-test, and report what that prints",
                report::comparison(plan, &comparison)
            )));
        }
        if 2 * comparison.tied <= comparison.run.control.tokens as usize {
            let steps = &plan.programs[comparison.run.program].steps[comparison.steps];
            steps.iter().filter_map(launch_of).for_each(|launch| _ = self.0.remove(&launch));
        }
        Ok(())
    }
}

/// Compares every distinct kernel with the CPU, in the first operation that uses it.
pub fn known_answers(executor: &mut Executor, options: CpuOptions) -> Result<()> {
    let plan = executor.plan.clone();
    let windows = tour::window_capacities(&plan);
    let mut moves = vec![Move::Chunk(CHUNK_TOKENS)];
    moves.extend(windows.iter().map(|&tokens| Move::Window { tokens, kept: tokens - tokens / 3 }));
    moves.push(Move::Draft);
    let mut checker = Checker::new(&plan, options, CHUNK_TOKENS, CHUNK_TOKENS + windows.iter().sum::<u32>() + 2)?;
    let steps = plan.programs.iter().flat_map(|program| &program.steps).filter(|step| step.operation.is_some());
    let mut untested = Untested(steps.filter_map(launch_of).collect());
    for attempt in 0..ATTEMPTS {
        tour::play(executor, &moves, attempt, |executor, run| {
            checker.run(executor, run, &mut untested)?;
            executor.check_logits(run)
        })?;
        if untested.0.is_empty() {
            return Ok(());
        }
    }
    let names: Vec<_> = untested.0.iter().map(|&(_, kernel)| plan.kernels[kernel as usize].to_string()).collect();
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
    let chunk = executor.capacity(ProgramKind::Chunk);
    let mut moves = vec![at_the_end(chunk), Move::Chunk(chunk)];
    for tokens in tour::window_capacities(&executor.plan) {
        moves.extend([at_the_end(tokens), Move::Window { tokens, kept: tokens }]);
    }
    moves.extend([at_the_end(1), Move::Draft]);
    tour::play(executor, &moves, 0, Executor::run)
        .map_err(|error| Error::Fault(format!("the rehearsal at the end of the context failed: {error}")))
}
