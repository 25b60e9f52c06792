//! Runs a plan's programs: host steps in place, and GPU steps as graphs or launch by launch.

mod blame;
#[allow(unsafe_code, reason = "starts the steps of a verified plan")]
mod commands;
mod pipeline;

pub use blame::{describe_operation, describe_run};
pub use commands::launch_graph;
pub use pipeline::Pipeline;

use crate::driver::Graph;
use crate::gpus::{Gpus, Lane};
use crate::host::Processor;
use crate::memory::{Memory, Region};
use crate::tiers::{Machine, Tiers};
use crate::{Error, Result};
use commands::Command;
use std::ops::Range;
use std::sync::Arc;
use strata_plan::abi::{self, Control};
use strata_plan::{Action, BufferId, Plan, Program, ProgramKind, Queue, Role, Step};

/// One run of one program.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub program: usize,
    pub control: Control,
}

/// Steps that are issued with one call.
struct Group {
    steps: Range<usize>,
    graph: Option<(Lane, Graph)>,
}

pub struct Executor {
    pub plan: Arc<Plan>,
    /// Ahead of the memory, which its threads use until it is dropped.
    pub tiers: Tiers,
    pub gpus: Gpus,
    pub memory: Memory,
    processor: Processor,
    /// For each program.
    commands: Vec<Vec<Command>>,
    groups: Vec<Vec<Group>>,
    /// Runs without graphs and waits for each step, so that any failure names its own.
    step_by_step: bool,
}

impl Executor {
    pub fn new(
        plan: Arc<Plan>,
        gpus: Gpus,
        memory: Memory,
        processor: Processor,
        tiers: Tiers,
        step_by_step: bool,
    ) -> Result<Self> {
        let prepare = |program| commands::prepare(&plan, program, &gpus, &memory);
        let commands = plan.programs.iter().map(prepare).collect::<Result<_>>()?;
        let mut executor = Self { plan, tiers, gpus, memory, processor, commands, groups: Vec::new(), step_by_step };
        if !step_by_step {
            executor.groups =
                (0..executor.commands.len()).map(|program| executor.capture_groups(program)).collect::<Result<_>>()?;
        }
        Ok(executor)
    }

    fn capture_groups(&self, index: usize) -> Result<Vec<Group>> {
        let group = |(steps, queue): (Range<usize>, Queue)| {
            let Queue::Gpu { device, stream } = queue else { return Ok(Group { steps, graph: None }) };
            let lane = self.gpus.lane(device, stream);
            let graph = self.capture(index, lane, steps.clone())?;
            Ok(Group { steps, graph: Some((lane.clone(), graph)) })
        };
        let groups = group_steps(&self.plan.programs[index], |step| self.tiers.serves_in_graph(step));
        let groups = groups.into_iter().map(group).collect::<Result<_>>()?;
        self.gpus.finish()?;
        Ok(groups)
    }

    /// Makes a graph of launches and copies, which must all belong to `lane`. It serves every position and token count.
    pub fn capture(&self, index: usize, lane: &Lane, steps: impl Iterator<Item = usize>) -> Result<Graph> {
        let program = &self.plan.programs[index];
        let position = self.plan.model.context.saturating_sub(program.capacity);
        let largest = Control { position, tokens: program.capacity, ..Control::default() };
        let failed = |what: String, error| {
            Error::Fault(format!("{error}, while capturing {what}; --step-by-step runs without graphs"))
        };
        let whole = |error| failed(blame::describe_program(program), error);
        let driver = lane.enter()?;
        driver.begin_capture(lane.stream).map_err(|error| whole(Error::from(error)))?;
        for step in steps {
            let issued = self.commands[index][step].issue(&self.memory, largest, true);
            issued.map_err(|error| failed(blame::describe_step(&self.plan, program, step), error))?;
        }
        driver.end_capture(lane.stream).map_err(|error| whole(error.into()))
    }

    /// The most tokens that one run of this kind takes: 0 if the plan has no such program.
    pub fn capacity(&self, kind: ProgramKind) -> u32 {
        self.plan
            .programs
            .iter()
            .filter(|program| program.kind == kind)
            .map(|program| program.capacity)
            .max()
            .unwrap_or(0)
    }

    /// Chooses the smallest program that holds the run, and checks that the run stays within the plan.
    fn choose(&self, kind: ProgramKind, control: Control) -> Result<Run> {
        let (Control { position, tokens, .. }, context) = (control, self.plan.model.context);
        if u64::from(position) + u64::from(tokens) > u64::from(context) {
            return Err(Error::Fault(format!("{tokens} tokens at position {position} pass the context of {context}")));
        }
        let programs = self.plan.programs.iter().enumerate();
        let fitting = programs.filter(|(_, program)| program.kind == kind && (1..=program.capacity).contains(&tokens));
        match fitting.min_by_key(|(_, program)| program.capacity) {
            Some((program, _)) => Ok(Run { program, control }),
            None => Err(Error::Fault(format!("the plan has no {kind:?} program for {tokens} tokens"))),
        }
    }

    /// Readies a run that reads `tokens` from `position` on.
    pub fn set_tokens(&self, kind: ProgramKind, position: u32, tokens: &[u32]) -> Result<Run> {
        let count = u32::try_from(tokens.len()).unwrap_or(u32::MAX);
        let run = self.choose(kind, Control { position, tokens: count, ..Control::default() })?;
        self.memory.write(self.memory.buffer(self.plan.ports.history), position, tokens)?;
        self.set_control(run)
    }

    /// Readies a run of the head on `count` of the last chunk's rows.
    pub fn set_rows(&self, first_row: u32, row_stride: u32, count: u32) -> Result<Run> {
        self.set_control(self.choose(ProgramKind::Head, Control { position: 0, tokens: count, first_row, row_stride })?)
    }

    fn set_control(&self, run: Run) -> Result<Run> {
        self.memory.write(self.memory.buffer(self.plan.ports.control), 0, &[run.control])?;
        let steps_begun = (std::mem::offset_of!(abi::Fault, steps_begun) / size_of::<u32>()) as u32;
        self.memory.write(self.memory.buffer(self.plan.ports.fault), steps_begun, &[0u32])?;
        Ok(run)
    }

    /// Carries out the run that was readied last, and waits for it.
    pub fn run(&mut self, run: Run) -> Result<()> {
        let count = self.commands[run.program].len();
        if self.step_by_step {
            (0..count).try_for_each(|step| self.run_step(run, step))?;
            return self.check_logits(run);
        }
        self.tiers.prepare(&self.plan, &self.memory, run)?;
        for index in 0..self.groups[run.program].len() {
            let Group { steps, graph } = &self.groups[run.program][index];
            let steps = steps.clone();
            let issued = match graph {
                Some((lane, graph)) => launch_graph(lane, *graph).and_then(|()| self.serve_graph(run, steps.clone())),
                None => self.start(run, steps.start, true),
            };
            // The driver reports a kernel's failure in whichever call comes next.
            let on_host = self.plan.programs[run.program].steps[steps.start].action == Action::Host;
            if issued.is_err() {
                return self.judge(run, if on_host { steps } else { 0..steps.end }, issued);
            }
        }
        self.finish(run)?;
        self.check_logits(run)
    }

    /// Does the host's part of a graph that is running.
    fn serve_graph(&mut self, run: Run, mut steps: Range<usize>) -> Result<()> {
        if self.tiers.is_empty() {
            return Ok(());
        }
        steps.try_for_each(|step| match self.plan.programs[run.program].steps[step].action {
            Action::Experts(_) => self.start(run, step, true),
            _ => Ok(()),
        })
    }

    /// Carries out one step of the run that was readied last, and waits for it.
    pub fn run_step(&mut self, run: Run, step: usize) -> Result<()> {
        let outcome = self.issue(run, step, false).and_then(|()| self.gpus.finish());
        self.judge(run, step..step + 1, outcome)
    }

    /// Starts one step. With `overlap`, a launch may begin before the one ahead of it has ended.
    pub fn issue(&mut self, run: Run, step: usize, overlap: bool) -> Result<()> {
        if step == 0 {
            self.tiers.prepare(&self.plan, &self.memory, run)?;
        }
        self.start(run, step, overlap)
    }

    fn start(&mut self, run: Run, step: usize, overlap: bool) -> Result<()> {
        let program = &self.plan.programs[run.program];
        match program.steps[step].action {
            Action::Host => self.processor.run_step(&self.plan, program, step, run.control, &self.memory),
            Action::Experts(kind) => {
                let Self { plan, gpus, memory, processor, commands, groups, .. } = self;
                let start_peer = |program: usize| match groups.get(program).map(Vec::as_slice) {
                    Some([Group { graph: Some((lane, graph)), .. }]) => launch_graph(lane, *graph),
                    _ => commands[program].iter().try_for_each(|command| command.issue(memory, run.control, false)),
                };
                let step = &plan.programs[run.program].steps[step];
                self.tiers.carry_out(&mut Machine { plan, gpus, memory, processor }, run, step, kind, &start_peer)
            }
            _ => self.commands[run.program][step].issue(&self.memory, run.control, overlap),
        }
    }

    /// Waits for every step that has been issued.
    pub fn finish(&self, run: Run) -> Result<()> {
        self.judge(run, 0..self.commands[run.program].len(), self.gpus.finish())
    }

    /// A tripped guard knows its own step, so it is preferred to any other sign of failure among `suspects`.
    /// Otherwise the kernel that began last is blamed.
    fn judge(&self, run: Run, suspects: Range<usize>, outcome: Result<()>) -> Result<()> {
        let fault: abi::Fault = self.memory.port(self.plan.ports.fault, 0);
        if fault.kind != 0 {
            return Err(blame::guard(&self.plan, run, fault));
        }
        let running = (fault.steps_begun as usize).checked_sub(1).filter(|step| suspects.contains(step));
        let suspects = running.map_or(suspects, |step| step..step + 1);
        outcome.map_err(|cause| blame::steps(&self.plan, run, suspects, cause))
    }

    pub fn check_logits(&self, run: Run) -> Result<()> {
        if self.plan.programs[run.program].kind == ProgramKind::Chunk {
            return Ok(());
        }
        match (0..run.control.tokens).find(|&row| !self.shortlist(row).log_sum_exp.is_finite()) {
            Some(row) => Err(blame::logits(&self.plan, run, row)),
            None => Ok(()),
        }
    }

    pub fn shortlist(&self, row: u32) -> abi::Shortlist {
        self.memory.port(self.plan.ports.shortlists, row)
    }

    /// Fills `out` with the logits of `first_row` and as many further rows as it holds.
    pub fn logits(&self, first_row: u32, out: &mut [f32]) -> Result<()> {
        let offset = 4 * u64::from(first_row) * u64::from(self.plan.model.vocabulary);
        self.memory.read(self.memory.buffer(self.plan.ports.logits).part(offset, size_of_val(out) as u64), out)
    }

    pub fn buffers(&self) -> impl Iterator<Item = (&Role, Region)> {
        (0..).zip(&self.plan.buffers).map(|(id, buffer)| (&buffer.role, self.memory.buffer(BufferId(id))))
    }

    /// The buffers that are valid for one position only.
    pub fn state(&self) -> impl Iterator<Item = Region> {
        self.buffers().filter(|(role, _)| **role == Role::Recurrent).map(|(_, region)| region)
    }

    pub fn clear_state(&self) -> Result<()> {
        self.memory.zero(self.state())
    }
}

/// Cuts a program into runs of launches and copies that can be one graph on a GPU's queue, and single steps that the
/// host issues. A graph also spans the steps that are `served` while it runs.
fn group_steps(program: &Program, served: impl Fn(&Step) -> bool) -> Vec<(Range<usize>, Queue)> {
    let mut groups: Vec<(Range<usize>, Queue)> = Vec::new();
    for (index, step) in program.steps.iter().enumerate() {
        let fits_graph = matches!(step.action, Action::Launch(_) | Action::Copy) || served(step);
        let capturable = program.kind != ProgramKind::Chunk && fits_graph;
        let queue = if capturable { step.queue } else { Queue::Host };
        match groups.last_mut() {
            Some((steps, last)) if *last == queue && queue != Queue::Host => steps.end = index + 1,
            _ => groups.push((index..index + 1, queue)),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn graphs_end_at_host_steps_hand_offs_and_other_queues() {
        let (first, second) = (Queue::Gpu { device: 0, stream: 0 }, Queue::Gpu { device: 1, stream: 0 });
        let steps = [
            (first, Action::Copy),
            (first, Action::Copy),
            (Queue::Host, Action::Host),
            (first, Action::Copy),
            (first, Action::Signal { event: 0 }),
            (first, Action::Copy),
            (second, Action::Copy),
        ];
        let steps = steps.map(|(queue, action)| Step { operation: None, queue, action, accesses: Vec::new() }).to_vec();
        let mut program =
            Program { kind: ProgramKind::Window, capacity: 1, operations: Vec::new(), steps, stages: Vec::new() };
        assert_eq!(
            group_steps(&program, |_| false),
            [(0..2, first), (2..3, Queue::Host), (3..4, first), (4..5, Queue::Host), (5..6, first), (6..7, second)]
        );
        program.kind = ProgramKind::Chunk;
        assert_eq!(
            group_steps(&program, |_| false),
            (0..7).map(|step| (step..step + 1, Queue::Host)).collect::<Vec<_>>()
        );
    }
}
