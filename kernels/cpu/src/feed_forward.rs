//! Routing, and the networks that it leads to.

use super::activations::Activations;
use super::experts::{self, ExpertJob, Jobs, Networks};
use super::linear::{Join, multiply_all};
use super::memory::guard;
use super::parts::{rows_per_task, runs};
use super::pool::Poll;
use super::scratch::Scratch;
use super::top_k::{self, Candidate};
use super::vector::{self, row};
use super::{Cpu, Fault, Operator, Run, check, limits};
use crate::tile::Line;
use strata_plan::op::{FeedForward, Op, Residual, Routed, Update};
use strata_quant::layout::expert_bytes;

pub(super) struct Space<'a> {
    input: Activations<'a>,
    sums: &'a mut [Line],
    logits: &'a mut [f32],
    choices: &'a mut [ExpertJob],
    routed: Option<Jobs<'a>>,
    output_gates: &'a mut [f32],
    dense: Option<Jobs<'a>>,
}

impl<'a> Space<'a> {
    pub fn take(op: &FeedForward, tokens: usize, scratch: &mut Scratch<'a>) -> Self {
        let width = op.update.residual.width;
        let (experts, used) = op.routed.as_ref().map_or((0, 0), |op| (op.router.shape.rows, op.used as usize));
        Self {
            input: Activations::take(tokens, width, scratch),
            sums: experts::sums_space(tokens, width, scratch),
            logits: scratch.take(tokens * experts as usize),
            choices: scratch.take(tokens * used),
            routed: op.routed.as_ref().map(|op| Jobs::take(experts, tokens * used, op.gate.rows, scratch)),
            output_gates: scratch.take(tokens),
            dense: op.dense.as_ref().map(|op| Jobs::take(1, tokens, op.gate.shape.rows, scratch)),
        }
    }

    pub fn largest_hidden(&self) -> [Option<f32>; 2] {
        [&self.routed, &self.dense].map(|jobs| jobs.as_ref().map(Jobs::largest_hidden))
    }
}

impl Operator for FeedForward {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.update.residual)?;
        limits::at_most("number of experts used", self.routed.as_ref().map_or(0, |routed| routed.used), 4096)
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        Space::take(self, tokens, scratch);
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        feed_forward(self, run)
    }
}

fn feed_forward(op: &FeedForward, mut run: Run) -> Result<(), Fault> {
    let Space { mut input, sums, logits, choices, routed, output_gates, dense } =
        Space::take(op, run.tokens, &mut run.scratch);
    let buffers = run.buffers;
    let (residual, join) = Join::new(&op.update, &run)?;
    input.fill_from_halves(run.pool, run.arithmetic, buffers.read(op.input, input.floats.len())?);
    let router = op.routed.as_ref().map(|op| buffers.matrix(op.router)).transpose()?;
    let output_gate =
        op.dense.as_ref().and_then(|op| op.output_gate).map(|matrix| buffers.matrix(matrix)).transpose()?;
    multiply_all(
        run.pool,
        run.arithmetic,
        &input,
        1.0,
        [router.zip(Some(&mut *logits)), output_gate.zip(Some(&mut *output_gates))],
    );

    let mut banks = [None, None];
    if let Some((op, mut jobs)) = op.routed.as_ref().zip(routed) {
        route(op, logits, choices, &mut run)?;
        jobs.sort(choices.iter().copied());
        let blobs = buffers.read(op.experts, op.router.shape.rows as usize * expert_bytes(op) as usize)?;
        banks[0] = Some((Networks::routed(op, blobs), jobs));
    }
    if let Some((op, mut jobs)) = op.dense.as_ref().zip(dense) {
        let weight = |gate: f32| if output_gate.is_some() { vector::sigmoid(gate) } else { 1.0 };
        jobs.sort(output_gates.iter().zip(0..).map(|(&gate, token)| ExpertJob {
            token,
            expert: 0,
            weight: weight(gate),
        }));
        let matrices = [buffers.matrix(op.gate)?, buffers.matrix(op.up)?, buffers.matrix(op.down)?];
        banks[1] = Some((Networks::single(matrices), jobs));
    }
    experts::fill_hidden(run.pool, &mut || (), run.arithmetic, &input, &mut banks);
    experts::add_outputs(run.pool, &mut || (), run.arithmetic, &banks, sums, residual, join);
    Ok(())
}

fn route(op: &Routed, logits: &[f32], choices: &mut [ExpertJob], run: &mut Run) -> Result<(), Fault> {
    let (experts, used) = (op.router.shape.rows as usize, op.used as usize);
    let chosen = run.buffers.write::<u32>(op.chosen, choices.len())?;
    let tokens = rows_per_task(16 * experts);
    run.pool.for_each((runs(choices, tokens * used), runs(chosen, tokens * used)), |mut task, (choices, chosen)| {
        let room = task.local.take::<Candidate>(top_k::room(used));
        for ((choices, chosen), token) in
            choices.chunks_mut(used).zip(chosen.chunks_mut(used)).zip(task.index * tokens..)
        {
            let logits = row(logits, experts, token);
            let best = top_k::best(logits, used, room);
            best.sort_unstable();
            chosen.iter_mut().zip(best).for_each(|(expert, candidate)| *expert = candidate.index());
            let share = |expert: u32| vector::exp(logits[expert as usize] - logits[chosen[0] as usize]);
            let total: f32 = chosen.iter().copied().map(share).sum();
            for (choice, &expert) in choices.iter_mut().zip(&*chosen) {
                *choice = ExpertJob { token: token as u32, expert, weight: share(expert) / total };
            }
        }
    });
    Ok(())
}

pub(super) fn given_jobs(
    cpu: &mut Cpu,
    op: &Routed,
    blobs: &[u8],
    given: &[ExpertJob],
    halves: &[u16],
    output: &mut [f32],
    poll: Poll,
) -> Result<(), Fault> {
    let width = op.gate.columns;
    let update = Update { residual: Residual { buffer: op.chosen, streams: 1, width }, weights: None, scale: 1.0 };
    check(&Op::FeedForward(FeedForward { input: op.chosen, routed: Some(op.clone()), dense: None, update }))?;
    let tokens = halves.len() / width as usize;
    if halves.len() != tokens * width as usize || output.len() != halves.len() {
        let (inputs, outputs) = (halves.len(), output.len());
        return Err(Fault::Invalid(format!("{inputs} inputs and {outputs} outputs are not the same rows of {width}")));
    }
    let experts = (blobs.len() as u64 / expert_bytes(op)).min(op.router.shape.rows.into());
    for job in given {
        guard(op.experts, job.expert, experts)?;
        guard(op.chosen, job.token, tokens as u64)?;
    }
    output.fill(0.0);
    if given.is_empty() {
        return Ok(());
    }

    fn take<'a>(
        op: &Routed,
        tokens: usize,
        jobs: usize,
        scratch: &mut Scratch<'a>,
    ) -> (Activations<'a>, &'a mut [Line], Jobs<'a>) {
        let (input, sums) =
            (Activations::take(tokens, op.gate.columns, scratch), experts::sums_space(tokens, op.down.rows, scratch));
        (input, sums, Jobs::take(op.router.shape.rows, jobs, op.gate.rows, scratch))
    }
    let mut counting = Scratch::counting();
    take(op, tokens, given.len(), &mut counting);
    let mut scratch = Scratch::at_least(&mut cpu.workspace, counting.taken_bytes())?;
    let (mut input, sums, mut jobs) = take(op, tokens, given.len(), &mut scratch);
    input.fill_from_halves(&mut cpu.pool, cpu.arithmetic, halves);
    jobs.sort(given.iter().copied());
    let mut banks = [Some((Networks::routed(op, blobs), jobs)), None];
    experts::fill_hidden(&mut cpu.pool, poll, cpu.arithmetic, &input, &mut banks);
    experts::add_outputs(&mut cpu.pool, poll, cpu.arithmetic, &banks, sums, output, Join::PLAIN);
    Ok(())
}
