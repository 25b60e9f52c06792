//! Prompt chunks in a pipeline: while one GPU works on a chunk, the GPU before it works on the next.
//!
//! It moves in rounds. In each, every chunk under way passes through one stage, and is then handed to the next. Between
//! rounds all GPUs are idle, so a chunk that is part done is only a note here.

use super::{Executor, Run};
use crate::Result;
use crate::memory::Region;
use std::ops::Range;
use std::time::{Duration, Instant};

/// When every stage has been held up for this long, one of them waits in earnest, under its deadline.
const PATIENCE: Duration = Duration::from_millis(500);

struct Chunk {
    run: Run,
    /// The stage that it enters next, which is also that stage's GPU.
    stage: usize,
    /// Copies of the later GPUs' state, each due when its GPU has read this chunk.
    snapshot: Vec<(Region, Region)>,
}

#[derive(Default)]
pub struct Pipeline {
    /// The oldest first.
    chunks: Vec<Chunk>,
}

impl Pipeline {
    /// Takes the chunk that was readied last through its first stage, or through all if the plan has no pipeline.
    pub fn feed(&mut self, executor: &mut Executor, run: &Run) -> Result<()> {
        if executor.step_by_step || executor.plan.programs[run.program].stages.is_empty() {
            self.drain(executor)?;
            return executor.set_control(run).and_then(|()| executor.run(run));
        }
        executor.offload.prepare(&executor.plan, run)?;
        self.chunks.push(Chunk { run: run.clone(), stage: 0, snapshot: Vec::new() });
        self.advance(executor)
    }

    /// Finishes every chunk.
    pub fn drain(&mut self, executor: &mut Executor) -> Result<()> {
        while !self.chunks.is_empty() {
            self.advance(executor)?;
        }
        Ok(())
    }

    /// Copies the state that the last chunk leaves. A GPU that has yet to read that chunk does its part when it has,
    /// so that a snapshot does not empty the pipeline.
    pub fn save(&mut self, executor: &mut Executor, copies: Vec<(Region, Region)>) -> Result<()> {
        let mut pending = self.chunks.iter().flat_map(|chunk| &chunk.snapshot);
        if pending.any(|&(_, owed)| copies.iter().any(|&(_, place)| place.overlaps_on_host(owed))) {
            self.drain(executor)?;
        }
        let Some(last) = self.chunks.last_mut() else { return executor.memory.copy(copies) };
        let stages = last.stage..executor.plan.programs[last.run.program].stages.len();
        let is_behind =
            |(state, _): &(Region, Region)| state.device().is_some_and(|at| stages.contains(&(at as usize)));
        let (later, now): (Vec<_>, Vec<_>) = copies.into_iter().partition(is_behind);
        last.snapshot.extend(later);
        executor.memory.copy(now)
    }

    /// A failure leaves the pipeline empty.
    fn advance(&mut self, executor: &mut Executor) -> Result<()> {
        let (plan, mut chunks) = (executor.plan.clone(), std::mem::take(&mut self.chunks));
        let stage = |run: &Run, index: usize| {
            plan.programs[run.program].stages.get(index).map(|steps| steps.start as usize..steps.end as usize)
        };
        let work: Vec<_> =
            chunks.iter().filter_map(|chunk| Some((&chunk.run, stage(&chunk.run, chunk.stage)?))).collect();
        executor.offload.feeds_several_gpus = work.len() > 1;
        let outcome = executor.run_together(&work);
        executor.offload.feeds_several_gpus = false;
        outcome?;
        executor.check_files()?;
        let done: Vec<_> = work.into_iter().map(|(_, steps)| steps).collect();
        for (chunk, done) in chunks.iter_mut().zip(done) {
            let device = Some(chunk.stage as u32);
            executor.memory.copy(chunk.snapshot.extract_if(.., |(state, _)| state.device() == device))?;
            chunk.stage += 1;
            if let Some(next) = stage(&chunk.run, chunk.stage) {
                executor.set_control(&chunk.run)?;
                executor.run_together(&[(&chunk.run, done.end..next.start)])?;
            }
        }
        chunks.retain(|chunk| stage(&chunk.run, chunk.stage).is_some());
        self.chunks = chunks;
        Ok(())
    }
}

impl Executor {
    /// Issues steps of several runs in turns, and waits for them all. A step that would make the host wait for its own
    /// GPU lets the others go first.
    fn run_together(&mut self, work: &[(&Run, Range<usize>)]) -> Result<()> {
        let mut left = work.to_vec();
        let mut last_issued = Instant::now();
        while let running @ 1.. = left.iter().filter(|(_, steps)| !steps.is_empty()).count() {
            for (index, (run, steps)) in left.iter_mut().enumerate().filter(|(_, (_, steps))| !steps.is_empty()) {
                let step = &self.plan.programs[run.program].steps[steps.start];
                if running > 1 && last_issued.elapsed() < PATIENCE && self.offload.would_wait(&self.gpus, step) {
                    std::thread::yield_now();
                    continue;
                }
                let issued = self.start(run, steps.start, true);
                (steps.start, last_issued) = (steps.start + 1, Instant::now());
                if issued.is_err() {
                    return self.judge_among(work, (*run, work[index].1.start..steps.start), issued);
                }
            }
        }
        for (run, steps) in work {
            let queues = self.plan.programs[run.program].steps[steps.clone()].iter().map(|step| step.queue);
            self.judge_among(work, (*run, steps.clone()), self.gpus.finish_queues(queues))?;
        }
        Ok(())
    }

    /// All runs share one fault record, and its step tells whose it is.
    fn judge_among(
        &self,
        work: &[(&Run, Range<usize>)],
        suspect: (&Run, Range<usize>),
        outcome: Result<()>,
    ) -> Result<()> {
        let fault = self.fault();
        let tripped = work.iter().find(|(_, steps)| fault.kind != 0 && steps.contains(&(fault.step as usize)));
        let (run, steps) = tripped.cloned().unwrap_or(suspect);
        self.judge(run, steps, outcome)
    }
}
