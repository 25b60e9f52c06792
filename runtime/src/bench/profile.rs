//! `--bench --profile`: the time of each step, alone and as it adds to a graph.

use super::kernels::{Profile, StepTimes};
use super::{Options, next_tokens, print, read_prompt};
use crate::driver::Event;
use crate::executor::{Executor, Run, launch_graph};
use crate::gpu_stream::GpuStream;
use crate::session::Session;
use crate::{Error, Result, random_tokens};
use std::time::Instant;
use strata_generate::Model;
use strata_plan::{Action, Program, ProgramKind, Queue, Role};

const CHUNK_REPEATS: u32 = 2;
pub const DECODE_REPEATS: u32 = 15;
/// Prefixes are timed through this many layers, and again after the last. Deeper ones repeat them, with more noise.
const SAMPLED_LAYERS: usize = 8;
/// Zeroing this much keeps a fast GPU busy while the host issues one step, or launches one graph.
const LEAD_BYTES_PER_STEP: u64 = 32 << 20;
const LEAD_BYTES_PER_GRAPH: u64 = 512 << 20;
const MOST_LEAD_PASSES: u64 = 128;

pub fn profile(session: &mut Session, options: &Options) -> Result<()> {
    let mut timer = Timer::new(&session.executor)?;
    let capacities = session.capacities();
    read_prompt(session, capacities.chunk.min(options.depths[0]))?;
    for &depth in &options.depths {
        let tokens = capacities.chunk.min(depth);
        if session.position(0) > depth - tokens {
            session.reset(0)?;
        }
        read_prompt(session, depth - tokens)?;
        let (position, chunk) = (session.position(0), next_tokens(session, 0, tokens));
        session.chunk(&chunk)?;

        let executor = &mut session.executor;
        let mut subjects = vec![(ProgramKind::Decode, depth, 1, DECODE_REPEATS)];
        subjects.extend(
            options.window.filter(|&window| window > 1).map(|w| (ProgramKind::Decode, depth, w, DECODE_REPEATS)),
        );
        subjects.extend(capacities.drafts.then_some((ProgramKind::Draft, depth, 1, DECODE_REPEATS)));
        // Reading the chunk again leaves a state that is wrong but as costly as any, and the KV entries as they were.
        subjects.push((ProgramKind::Prefill, position, tokens, CHUNK_REPEATS));
        let tile_tokens = executor.plan.vision.as_ref().map(|vision| vision.tile_tokens().isqrt().pow(2));
        subjects.extend(tile_tokens.map(|tokens| (ProgramKind::Encode, 0, tokens, CHUNK_REPEATS)));
        for (kind, position, tokens, repeats) in subjects {
            let subject = Subject { kind, position, tokens, repeats };
            let times = timer.measure(executor, subject)?;
            print(&Profile::new(&executor.plan, depth, &subject.ready(executor, 0)?, &times), options.json)?;
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Subject {
    kind: ProgramKind,
    position: u32,
    tokens: u32,
    repeats: u32,
}

impl Subject {
    /// Decode steps move on by a token each time, since one that stands still has no journal to settle.
    fn ready(self, executor: &Executor, repeat: u32) -> Result<Run> {
        if self.kind == ProgramKind::Encode {
            return executor.set_tile(self.tokens.isqrt(), self.tokens.isqrt());
        }
        let position = self.position + if self.kind == ProgramKind::Decode { repeat } else { 0 };
        let tokens = random_tokens::tokens(position..position + self.tokens, executor.plan.model.vocabulary);
        executor.set_tokens(self.kind, position, &tokens)
    }

    /// The median of each figure that `measure` gives, after one run to warm up.
    fn medians(
        self,
        executor: &mut Executor,
        mut measure: impl FnMut(&mut Executor, &Run) -> Result<Vec<f64>>,
    ) -> Result<Vec<f64>> {
        let warm_up = u32::from(self.kind.is_graph());
        let runs = (0..warm_up + self.repeats).map(|repeat| {
            let run = self.ready(executor, repeat)?;
            measure(executor, &run)
        });
        let runs = runs.collect::<Result<Vec<_>>>()?.split_off(warm_up as usize);
        Ok((0..runs[0].len()).map(|figure| median(runs.iter().map(|run| run[figure]).collect())).collect())
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

fn microseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(1e6 * start.elapsed().as_secs_f64())
}

struct Timer {
    /// Absent in a CPU plan.
    gpu_stream: Option<GpuStream>,
    events: Vec<Event>,
}

impl Timer {
    fn new(executor: &Executor) -> Result<Self> {
        let gpu_streams = executor.gpus.gpu_streams().len();
        if gpu_streams > 1 {
            return Err(Error::Usage(format!(
                "--profile times plans with one GPU queue, and this one has {gpu_streams}"
            )));
        }
        let gpu_stream = executor.gpus.gpu_streams().next().cloned();
        let most_steps = executor.plan.programs.iter().map(|program| program.steps.len()).max().unwrap_or(0);
        let events = match &gpu_stream {
            Some(gpu_stream) => {
                (0..=most_steps.max(1)).map(|_| gpu_stream.enter()?.create_event(true)).collect::<Result<_, _>>()?
            }
            None => Vec::new(),
        };
        Ok(Self { gpu_stream, events })
    }

    fn measure(&mut self, executor: &mut Executor, subject: Subject) -> Result<StepTimes> {
        let whole = subject.medians(executor, |executor, run| Ok(vec![microseconds(|| executor.run(run))?]))?[0];
        let alone = subject.medians(executor, |executor, run| self.time_steps(executor, run))?;
        let mut times = StepTimes { whole, graph: None, marginal: vec![None; alone.len()], alone };
        // Part of a graph would leave the host's answers for experts half carried out.
        let divisible = subject.kind.is_graph() && executor.offload.is_empty();
        if let Some(gpu_stream) = self.gpu_stream.as_ref().filter(|_| divisible) {
            self.time_prefixes(executor, gpu_stream, subject, &mut times)?;
        }
        Ok(times)
    }

    /// Issues every step with an event after it, and reads the events when all have run.
    fn time_steps(&self, executor: &mut Executor, run: &Run) -> Result<Vec<f64>> {
        let plan = executor.plan.clone();
        let steps = &plan.programs[run.program()].steps;
        let mut times = vec![0.0; steps.len()];
        if let Some(gpu_stream) = &self.gpu_stream {
            lead_in(executor, gpu_stream, LEAD_BYTES_PER_STEP * steps.len() as u64)?;
            gpu_stream.enter()?.record(gpu_stream.stream, self.events[0])?;
        }
        for (step, time) in times.iter_mut().enumerate() {
            *time = microseconds(|| executor.issue(run, step, false))?;
            if let Some(gpu_stream) = &self.gpu_stream {
                gpu_stream.enter()?.record(gpu_stream.stream, self.events[step + 1])?;
            }
        }
        executor.finish(run)?;
        if let Some(gpu_stream) = &self.gpu_stream {
            for step in (0..steps.len()).filter(|&step| steps[step].queue != Queue::Host) {
                times[step] = self.between(gpu_stream, step, step + 1)?;
            }
        }
        Ok(times)
    }

    /// A step's marginal cost is how much longer a graph of the steps up to it takes than one of those before it.
    fn time_prefixes(
        &self,
        executor: &mut Executor,
        gpu_stream: &GpuStream,
        subject: Subject,
        times: &mut StepTimes,
    ) -> Result<()> {
        let (plan, index) = (executor.plan.clone(), subject.ready(executor, 0)?.program());
        let program = &plan.programs[index];
        let in_graph = |&step: &usize| {
            let step = &program.steps[step];
            step.queue != Queue::Host && matches!(step.action, Action::Launch(_) | Action::Copy)
        };
        let steps: Vec<_> = (0..program.steps.len()).filter(in_graph).collect();
        let mut time = |count: usize| -> Result<f64> {
            let graph = executor.capture(index, gpu_stream, steps[..count].iter().copied())?;
            let medians = subject.medians(executor, |executor, run| {
                lead_in(executor, gpu_stream, LEAD_BYTES_PER_GRAPH)?;
                let driver = gpu_stream.enter()?;
                driver.record(gpu_stream.stream, self.events[0])?;
                launch_graph(gpu_stream, graph)?;
                driver.record(gpu_stream.stream, self.events[1])?;
                executor.finish(run)?;
                Ok(vec![self.between(gpu_stream, 0, 1)?])
            })?;
            #[allow(unsafe_code, reason = "frees a graph")]
            // SAFETY: the handle ends here.
            unsafe { gpu_stream.enter()?.destroy_graph(graph) }?;
            Ok(medians[0])
        };
        let sampled = sampled_steps(program);
        let mut last = (0, 0.0);
        for (count, &step) in steps.iter().enumerate().filter(|&(_, &step)| sampled[step]) {
            let before = if last.0 == count { last.1 } else { time(count)? };
            last = (count + 1, time(count + 1)?);
            times.marginal[step] = Some(last.1 - before);
        }
        times.graph = Some(if last.0 == steps.len() { last.1 } else { time(steps.len())? });
        Ok(())
    }

    fn between(&self, gpu_stream: &GpuStream, start: usize, end: usize) -> Result<f64> {
        Ok(1e3 * f64::from(gpu_stream.enter()?.elapsed_milliseconds(self.events[start], self.events[end])?))
    }
}

/// Gives the GPU harmless work, so that the host gets ahead and the times are the GPU's own. It also empties the cache.
#[allow(unsafe_code, reason = "zeroes scratch without waiting")]
fn lead_in(executor: &Executor, gpu_stream: &GpuStream, bytes: u64) -> Result<()> {
    if !executor.offload.is_empty() {
        // The scratch holds expert slots.
        return Ok(());
    }
    let scratch = executor.buffers().filter(|(role, region)| **role == Role::Scratch && region.device().is_some());
    let largest = scratch.map(|(_, region)| region).max_by_key(|region| region.bytes());
    if let Some((address, length)) = largest.and_then(|region| Some((region.device_address()?, region.bytes()))) {
        for _ in 0..bytes.div_ceil(length.max(1)).min(MOST_LEAD_PASSES) {
            // SAFETY: the scratch is live, and no run is under way.
            unsafe { gpu_stream.enter()?.zero(gpu_stream.stream, address, length) }?;
        }
    }
    Ok(())
}

fn sampled_steps(program: &Program) -> Vec<bool> {
    let layer = |operation: Option<u32>| program.operations[operation? as usize].layer;
    let layers: Vec<_> = program.steps.iter().map(|step| layer(step.operation)).collect();
    let mut order: Vec<_> = layers.iter().flatten().collect();
    order.dedup();
    // The tail is what follows the deep layers. A draft block's layer, which comes after the head, is part of it.
    let Some(&&first_deep) = order.get(SAMPLED_LAYERS) else { return vec![true; layers.len()] };
    let start = layers.iter().position(|&layer| layer == Some(first_deep)).unwrap_or(0);
    let in_a_layer = |step: usize| layers[step].is_some() || program.steps[step].operation.is_none();
    let end = (start..layers.len()).find(|&step| !in_a_layer(step)).unwrap_or(layers.len());
    (0..layers.len()).map(|step| !(start..end).contains(&step)).collect()
}
