//! `--self-test`: every operation and every buffer that it writes, and a report for a bug tracker.

use super::coding::Coding;
use super::compare::Sample;
use super::ranges::Ranges;
use super::script::{self, Base, Move};
use super::{Checker, Comparison, Observer, peer, rehearse, report};
use crate::executor::{Executor, Run, describe_run};
use crate::host::CpuOptions;
use crate::{Error, Result};
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use strata_command::{Table, console};
use strata_plan::op::Op;
use strata_plan::{Plan, Program, ProgramKind};

/// Between a graph and the same steps one by one, only the order of sums may differ. That can tip a near-tie.
const GRAPH_TOLERANCE: f64 = 0.1;
/// Near-ties are rare, so a larger share of them means that the choice itself is wrong.
const MOST_TIED: f64 = 0.5;

#[derive(Default)]
struct Tally {
    compared: u32,
    failed: u32,
    rows: usize,
    tied: usize,
    worst_error: f64,
}

#[derive(Default)]
struct Findings {
    on_cpu: bool,
    /// By program kind and operation name.
    tallies: BTreeMap<(String, String), Tally>,
    /// Each kind of failure is printed once: by program, kernels, operation name and the outputs that failed.
    printed: HashSet<(usize, Vec<u32>, String, Vec<bool>)>,
    seen_not_finite: bool,
    previous_failed: bool,
    problems: u32,
    ranges: Ranges,
}

impl Findings {
    fn problem(&mut self, text: &str) -> Result<()> {
        self.problems += 1;
        console::print(&format!("\nFAILED {text}"))
    }
}

impl Observer for Findings {
    fn wants(&self, program: &Program, steps: Range<usize>) -> bool {
        self.on_cpu || program.steps[steps].iter().any(|step| super::kernel_of(&step.action).is_some())
    }

    fn observe(&mut self, plan: &Plan, comparison: Comparison) -> Result<()> {
        let program = &plan.programs[comparison.run.program()];
        let name = &program.operations[comparison.operation].name;
        self.ranges.note(plan, &comparison);
        // The reference's values replace only operands, so a fused step passes the earlier fault on.
        let follows_failure = std::mem::replace(&mut self.previous_failed, comparison.failed());
        if follows_failure && program.fused_step(comparison.steps.start).is_some() {
            return Ok(());
        }
        let tally = self.tallies.entry((program.kind.name().into(), name.clone())).or_default();
        tally.compared += 1;
        tally.failed += u32::from(comparison.failed());
        tally.rows += comparison.run.control().tokens as usize;
        tally.tied += comparison.tied;
        tally.worst_error =
            comparison.outputs.iter().map(|output| output.deviation.error).fold(tally.worst_error, f64::max);

        let failures = comparison.outputs.iter().map(|output| output.deviation.failure.is_some()).collect();
        let key = (comparison.run.program(), comparison.kernels.clone(), name.clone(), failures);
        // Everything after the first value that is not finite has more of them.
        let first_not_finite =
            !self.seen_not_finite && comparison.outputs.iter().any(|output| output.not_finite.is_some());
        self.seen_not_finite |= first_not_finite;
        if first_not_finite || (comparison.failed() && self.printed.insert(key)) {
            self.problem(&report::comparison(plan, &comparison))?;
        }
        Ok(())
    }
}

/// Compares chunks of `tokens` and a series of decode steps, from position 0 and again from each depth.
pub fn self_test(executor: &mut Executor, options: CpuOptions, tokens: u32, depths: &[u32]) -> Result<()> {
    let plan = executor.plan.clone();
    let tokens = tokens.min(executor.capacity(ProgramKind::Prefill));
    let mut checker = Checker::new(&plan, options, tokens.max(strata_plan::abi::MAX_ROWS), plan.model.context)?;
    let (setting, tolerance) = (report::setting(executor, options), checker.tolerance.error);
    console::print(&format!("{setting}\ntolerance {tolerance} of a row's RMS"))?;
    let mut findings = Findings { on_cpu: plan.target.devices.is_empty(), ..Findings::default() };
    let mut outcome = script::play(executor, &script(&plan, tokens, depths), Base::Near, 0, |executor, run| {
        let problems = findings.problems;
        checker.run(executor, run, &mut findings)?;
        let sound = problems == 0 && findings.problems == 0;
        if sound && !findings.on_cpu && plan.programs[run.program()].kind.is_graph() {
            compare_with_graph(executor, run, &mut findings)?;
        }
        Ok(())
    });
    if outcome.is_ok() && findings.problems == 0 && !findings.on_cpu {
        outcome = peer::compare(&mut checker, executor).and_then(|()| rehearse(executor));
    }
    if let Err(error) = &outcome {
        findings.problem(&error.to_string())?;
    }
    summarise(&mut findings)?;
    match findings.problems {
        0 => console::print("\nThe self-test passed."),
        count => outcome.and(Err(Error::Fault(format!(
            "the self-test failed, with {count} kind(s) of fault; please report it with all that it printed"
        )))),
    }
}

fn script(plan: &Plan, tokens: u32, depths: &[u32]) -> Vec<Move> {
    let mut steps = Vec::new();
    for capacity in script::decode_capacities(plan) {
        let shapes = [(capacity, capacity), (capacity, capacity / 2), (capacity - 1, 1)];
        steps.extend(
            shapes.into_iter().filter(|&(tokens, _)| tokens > 0).map(|(tokens, kept)| Move::Decode { tokens, kept }),
        );
    }
    steps.extend([Move::Draft, Move::Decode { tokens: 3, kept: 2 }]);
    let length =
        tokens + steps.iter().map(|each| if let Move::Decode { tokens, .. } = each { *tokens } else { 2 }).sum::<u32>();

    // From nothing by windows, with a chunk shorter than any ring between them; then from nothing by a chunk.
    let (one, some) = (Move::Decode { tokens: 1, kept: 1 }, Move::Decode { tokens: 4, kept: 2 });
    let mut moves = vec![one, some, Move::Chunk(2), one, Move::Restart(0), Move::Chunk(tokens)];
    moves.extend(&steps);
    moves.push(Move::Encode(script::IMAGE_TOKENS));
    let sparse = [first_sparse_position(plan)];
    for &depth in if depths.is_empty() { &sparse } else { depths } {
        moves.extend([Move::FeedTo(depth.min(plan.model.context.saturating_sub(length))), Move::Chunk(tokens)]);
        moves.extend(&steps);
    }
    moves
}

/// A little past where attention first has to leave blocks out. 0 if it never does.
fn first_sparse_position(plan: &Plan) -> u32 {
    let positions = plan.programs.iter().flat_map(|program| &program.operations).filter_map(|operation| {
        let Op::Attention(attention) = &operation.op else { return None };
        let kept = attention.queries.as_ref()?.selection.as_ref()?.kept;
        Some(kept.saturating_add(kept / 4).saturating_mul(attention.indexer.as_ref()?.block))
    });
    positions.max().unwrap_or(0)
}

/// Repeats the run as the runtime normally would. Only there do kernels overlap, so only there can they race.
fn compare_with_graph(executor: &mut Executor, run: &Run, findings: &mut Findings) -> Result<()> {
    let rows = run.control().tokens as usize;
    let mut stepped = vec![0.0; rows * executor.plan.model.vocabulary as usize];
    let mut together = stepped.clone();
    executor.logits(0, &mut stepped)?;
    executor.run(run)?;
    executor.logits(0, &mut together)?;
    let (found, expected) = (bytemuck::cast_slice(&together), bytemuck::cast_slice(&stepped));
    let deviation =
        Sample { coding: Coding::F32, rows, found, expected, before: &[] }.compare_values(GRAPH_TOLERANCE, &[]);
    let tally = findings.tallies.entry(("graph".into(), "logits, against steps".into())).or_default();
    tally.compared += 1;
    tally.worst_error = tally.worst_error.max(deviation.error);
    let Some(failure) = deviation.failure else { return Ok(()) };
    tally.failed += 1;
    findings.problem(&format!(
        "{}: as a graph its logits differ from those of its steps one by one, by {:.1e}, first in row {}. \
         A kernel may touch memory before it has waited for the one ahead of it",
        describe_run(&executor.plan, run),
        deviation.error,
        failure.row
    ))
}

fn summarise(findings: &mut Findings) -> Result<()> {
    let tallies = std::mem::take(&mut findings.tallies);
    for ((program, name), tally) in tallies.iter().filter(|(_, tally)| tally.tied > 1) {
        if tally.tied as f64 > MOST_TIED * tally.rows as f64 {
            let (tied, rows) = (tally.tied, tally.rows);
            findings.problem(&format!(
                "`{name}` of the {program} programs chose other experts or blocks for {tied} of {rows} tokens"
            ))?;
        }
    }
    let mut table = Table::new("llrrrr", ["program", "operation", "compared", "failed", "near-ties", "worst error"]);
    for ((program, name), Tally { compared, failed, tied, worst_error, .. }) in tallies {
        table.row([
            program,
            name,
            compared.to_string(),
            failed.to_string(),
            tied.to_string(),
            format!("{worst_error:.1e}"),
        ]);
    }
    console::print(&format!("\n{table}\n{}", findings.ranges))
}
