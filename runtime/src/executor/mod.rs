//! Runs a plan's programs: host steps in place, and GPU steps as graphs or launch by launch.

mod blame;
#[allow(unsafe_code, reason = "starts the steps of a verified plan")]
mod commands;
mod pipeline;

pub use blame::{describe_operation, describe_run};
pub use commands::launch_graph;
pub use pipeline::Pipeline;

use crate::driver::Graph;
use crate::gpu_stream::GpuStream;
use crate::gpus::Gpus;
use crate::host::Processor;
use crate::memory::{Memory, Region};
use crate::offload::{Offload, PeerRequest, Resources};
use crate::read_ahead::ReadAhead;
use crate::{Error, Result, files};
use commands::Command;
use std::ops::Range;
use std::sync::Arc;
use strata_command::console;
use strata_plan::abi::{self, Control};
use strata_plan::op::Op;
use strata_plan::{
    Action, BufferId, Plan, Program, ProgramKind, Queue, Role, RowLimits, RowTable, Segment, Step, Verified,
};

/// One run of one program, whose rows lie within the plan's limits. Only the executor makes one.
#[derive(Clone, Debug)]
pub struct Run {
    program: usize,
    table: Arc<RowTable>,
}

impl Run {
    pub fn program(&self) -> usize {
        self.program
    }

    pub fn table(&self) -> &RowTable {
        &self.table
    }

    pub fn control(&self) -> Control {
        self.table.control()
    }

    /// Of its first row.
    pub fn position(&self) -> u32 {
        self.table.rows()[0].position
    }
}

/// Steps that are issued with one call.
struct Group {
    steps: Range<usize>,
    graph: Option<(GpuStream, Graph)>,
}

pub struct Executor {
    pub plan: Arc<Verified<Plan>>,
    /// Ahead of the memory, which its threads use until it is dropped.
    pub offload: Offload,
    pub gpus: Gpus,
    pub memory: Memory,
    pub read_ahead: ReadAhead,
    limits: RowLimits,
    processor: Processor,
    /// For each program.
    commands: Vec<Vec<Command>>,
    groups: Vec<Vec<Group>>,
    /// Runs without graphs and waits for each step, so that any failure names its own.
    step_by_step: bool,
}

impl Executor {
    pub fn new(
        plan: Arc<Verified<Plan>>,
        gpus: Gpus,
        memory: Memory,
        processor: Processor,
        offload: Offload,
        step_by_step: bool,
    ) -> Result<Self> {
        let prepare = |program| commands::prepare(&plan, program, &gpus, &memory);
        let commands = plan.programs.iter().map(prepare).collect::<Result<_>>()?;
        let limits = plan.row_limits();
        let mut executor = Self {
            plan,
            limits,
            read_ahead: ReadAhead::default(),
            offload,
            gpus,
            memory,
            processor,
            commands,
            groups: Vec::new(),
            step_by_step,
        };
        if !step_by_step {
            executor.groups =
                (0..executor.commands.len()).map(|program| executor.capture_groups(program)).collect::<Result<_>>()?;
        }
        Ok(executor)
    }

    fn capture_groups(&self, index: usize) -> Result<Vec<Group>> {
        let group = |(steps, queue): (Range<usize>, Queue)| {
            let Queue::Gpu { device, stream } = queue else { return Ok(Group { steps, graph: None }) };
            let gpu_stream = self.gpus.gpu_stream(device, stream);
            let graph = self.capture(index, gpu_stream, steps.clone())?;
            Ok(Group { steps, graph: Some((gpu_stream.clone(), graph)) })
        };
        let groups = group_steps(&self.plan.programs[index], |step| self.offload.serves_in_graph(step));
        let groups = groups.into_iter().map(group).collect::<Result<_>>()?;
        self.gpus.finish()?;
        Ok(groups)
    }

    /// Makes a graph of launches and copies, which must all belong to `gpu_stream`. It serves every position and token count.
    pub fn capture(&self, index: usize, gpu_stream: &GpuStream, steps: impl Iterator<Item = usize>) -> Result<Graph> {
        let program = &self.plan.programs[index];
        let start = self.plan.model.pool.saturating_sub(program.capacity);
        let largest = Control { start, tokens: program.capacity, ..Control::default() };
        let failed = |what: String, error| {
            Error::Fault(format!("{error}, while capturing {what}; --step-by-step runs without graphs"))
        };
        let whole = |error| failed(blame::describe_program(program), error);
        let driver = gpu_stream.enter()?;
        driver.begin_capture(gpu_stream.stream).map_err(|error| whole(Error::from(error)))?;
        for step in steps {
            let issued = self.commands[index][step].issue(&self.memory, largest, 0, true);
            issued.map_err(|error| failed(blame::describe_step(&self.plan, program, step), error))?;
        }
        driver.end_capture(gpu_stream.stream).map_err(|error| whole(error.into()))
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

    /// Chooses the smallest program that holds the rows.
    fn choose(&self, kind: ProgramKind, table: RowTable) -> Result<Run> {
        let (tokens, abi) = (table.control().tokens, self.plan.abi);
        let refuse = |what: &str| Err(Error::Fault(format!("the plan has no {} program for {what}", kind.name())));
        if kind != ProgramKind::Decode && table.segments().count() > 1 {
            return refuse("several sequences");
        }
        if kind == ProgramKind::Decode && table.rows().iter().any(|row| row.count > abi.rollback) {
            return refuse(&format!("more than {} tokens of a sequence", abi.rollback));
        }
        if !abi.has_row_table() && table.rows().iter().any(|row| row.rope != [row.position; 3]) {
            return refuse("rope positions of their own");
        }
        let programs = self.plan.programs.iter().enumerate();
        let fitting = programs.filter(|(_, program)| program.kind == kind && tokens <= program.capacity);
        match fitting.min_by_key(|(_, program)| program.capacity) {
            Some((program, _)) => Ok(Run { program, table: Arc::new(table) }),
            None => refuse(&format!("{tokens} tokens")),
        }
    }

    /// Readies a run that reads the segments' tokens.
    pub fn set_segments(&self, kind: ProgramKind, segments: &[Segment]) -> Result<Run> {
        let run = self.choose(kind, RowTable::new(segments, self.limits).map_err(Error::Fault)?)?;
        for segment in segments {
            self.write_history(segment.base + segment.position, segment.tokens)?;
        }
        self.set_control(&run)?;
        Ok(run)
    }

    /// The same for text in the first sequence, at the start of the pool.
    pub fn set_tokens(&self, kind: ProgramKind, position: u32, tokens: &[u32]) -> Result<Run> {
        self.set_segments(kind, &[Segment::alone(position, tokens)])
    }

    /// Readies a run of the head on `count` of the last chunk's rows.
    pub fn set_head_rows(&self, first_row: u32, row_stride: u32, count: u32) -> Result<Run> {
        let table = RowTable::new(&[Segment::alone(0, &vec![0; count as usize])], self.limits).map_err(Error::Fault)?;
        let run = self.choose(ProgramKind::Head, table.gathering(first_row, row_stride))?;
        self.set_control(&run)?;
        Ok(run)
    }

    /// Readies a run of the image encoder on a tile of so many tokens, whose pixels the caller puts in their port.
    pub fn set_tile(&self, columns: u32, lines: u32) -> Result<Run> {
        let places: Vec<_> = (0..lines).flat_map(|line| (0..columns).map(move |column| [0, line, column])).collect();
        let (tokens, most) = (vec![0; places.len()], self.capacity(ProgramKind::Encode));
        let tile = Segment { rope_positions: Some(&places), ..Segment::alone(0, &tokens) };
        let table = RowTable::new(&[tile], RowLimits { context: most, pool: most, ..self.limits });
        let run = self.choose(ProgramKind::Encode, table.map_err(Error::Fault)?)?;
        self.set_control(&run)?;
        Ok(run)
    }

    pub fn write_history(&self, cache_index: u32, tokens: &[u32]) -> Result<()> {
        self.memory.write(self.memory.buffer(self.plan.ports.history), cache_index, tokens)
    }

    fn set_control(&self, run: &Run) -> Result<()> {
        let (port, header) = (self.memory.buffer(self.plan.ports.control), size_of::<Control>() as u64);
        self.memory.write(port, 0, &[run.control()])?;
        if self.plan.abi.has_row_table() {
            self.memory.write(port.part(header, port.bytes() - header), 0, run.table.rows())?;
        }
        let steps_begun = (std::mem::offset_of!(abi::Fault, steps_begun) / size_of::<u32>()) as u32;
        self.memory.write(self.memory.buffer(self.plan.ports.fault), steps_begun, &[0u32])
    }

    /// Carries out the run that was readied last, and waits for it. Its logits may not be finite.
    pub fn run(&mut self, run: &Run) -> Result<()> {
        if self.step_by_step {
            return self.run_stepwise(run);
        }
        let outcome = self.run_groups(run);
        let was_late = outcome.is_err() && self.fault().kind == abi::FAULT_HOST_LATE;
        if self.plan.programs[run.program].kind == ProgramKind::Decode {
            self.offload.prefetcher.count_step(was_late);
        }
        if was_late { self.run_again(run) } else { outcome }
    }

    fn run_stepwise(&mut self, run: &Run) -> Result<()> {
        let outcome = (0..self.commands[run.program].len()).try_for_each(|step| self.run_step(run, step));
        self.check_files().and(outcome)
    }

    /// A kernel gave up waiting for the host, and those after it computed rubbish. That was a decode step, which a run at the
    /// same position takes back. Step by step no kernel has to wait, so this ends however slow the host is.
    fn run_again(&mut self, run: &Run) -> Result<()> {
        self.gpus.finish()?;
        self.memory.zero([self.memory.buffer(self.plan.ports.fault)])?;
        self.offload.start_over(&self.memory, &self.plan.programs[run.program])?;
        console::log(&format!("The host was paused or late, so the step at position {} runs again.", run.position()));
        self.run_stepwise(run)
    }

    fn run_groups(&mut self, run: &Run) -> Result<()> {
        self.offload.prepare(&self.plan, run)?;
        for index in 0..self.groups[run.program].len() {
            let Group { steps, graph } = &self.groups[run.program][index];
            let steps = steps.clone();
            let issued = match graph {
                Some((gpu_stream, graph)) => {
                    launch_graph(gpu_stream, *graph).and_then(|()| self.serve_graph(run, steps.clone()))
                }
                None => self.start(run, steps.start, true),
            };
            // The driver reports a kernel's failure in whichever call comes next.
            let on_host = self.plan.programs[run.program].steps[steps.start].action == Action::Host;
            if issued.is_err() {
                return self.judge(run, if on_host { steps } else { 0..steps.end }, issued);
            }
        }
        // The host has read all that it will, and the GPU is still busy, so this costs no time.
        let files = self.check_files();
        files.and(self.finish(run))
    }

    fn check_files(&self) -> Result<()> {
        files::check_unchanged(&self.memory.files)
    }

    fn fault(&self) -> abi::Fault {
        self.memory.port(self.plan.ports.fault, 0)
    }

    /// Has one peer program answer a request, with the control record of `run`.
    pub fn ask_peer(&self, run: &Run, program: usize, request: PeerRequest, sums: &mut [f32]) -> Result<()> {
        let start = |program| start_peer(&self.groups, &self.commands, &self.memory, run, program);
        self.judge(
            &Run { program, ..run.clone() },
            0..self.commands[program].len(),
            self.offload.ask_peer(program, request, sums, &start),
        )
    }

    /// Does the host's part of a graph that is running.
    fn serve_graph(&mut self, run: &Run, mut steps: Range<usize>) -> Result<()> {
        if self.offload.is_empty() {
            return Ok(());
        }
        steps.try_for_each(|step| match self.plan.programs[run.program].steps[step].action {
            Action::Experts(_) => self.start(run, step, true),
            _ => Ok(()),
        })
    }

    /// Carries out one step of the run that was readied last, and waits for it.
    pub fn run_step(&mut self, run: &Run, step: usize) -> Result<()> {
        let outcome = self.issue(run, step, false).and_then(|()| self.gpus.finish());
        self.judge(run, step..step + 1, outcome)
    }

    /// Starts one step. With `overlap`, a launch may begin before the one ahead of it has ended.
    pub fn issue(&mut self, run: &Run, step: usize, overlap: bool) -> Result<()> {
        if step == 0 {
            self.offload.prepare(&self.plan, run)?;
        }
        self.start(run, step, overlap)
    }

    fn start(&mut self, run: &Run, step: usize, overlap: bool) -> Result<()> {
        let program = &self.plan.programs[run.program];
        match program.steps[step].action {
            Action::Host => {
                self.processor.run_step(&self.plan, program, step, &run.table, &self.memory)?;
                if let Some(Op::NgramGather(gather)) =
                    program.steps[step].operation.map(|index| &program.operations[index as usize].op)
                {
                    self.read_ahead.start(gather, &self.memory);
                }
                Ok(())
            }
            Action::Experts(kind) => {
                let Self { plan, gpus, memory, processor, commands, groups, .. } = self;
                let start_peer = |program| start_peer(groups, commands, memory, run, program);
                let step = &plan.programs[run.program].steps[step];
                self.offload.carry_out(&mut Resources { plan, gpus, memory, processor }, run, step, kind, &start_peer)
            }
            _ => {
                self.commands[run.program][step].issue(&self.memory, run.control(), run.table.rows()[0].base(), overlap)
            }
        }
    }

    /// Waits for every step that has been issued.
    pub fn finish(&self, run: &Run) -> Result<()> {
        self.judge(run, 0..self.commands[run.program].len(), self.gpus.finish())
    }

    /// A tripped guard knows its own step, so it is preferred to any other sign of failure among `suspects`.
    /// Otherwise the kernel that began last is blamed.
    fn judge(&self, run: &Run, suspects: Range<usize>, outcome: Result<()>) -> Result<()> {
        let fault = self.fault();
        if fault.kind != 0 {
            return Err(blame::guard(&self.plan, run, fault));
        }
        let running = (fault.steps_begun as usize).checked_sub(1).filter(|step| suspects.contains(step));
        let suspects = running.map_or(suspects, |step| step..step + 1);
        outcome.map_err(|cause| blame::steps(&self.plan, run, suspects, cause))
    }

    /// For where logits that are not finite end the whole job.
    pub fn check_logits(&self, run: &Run) -> Result<()> {
        if matches!(self.plan.programs[run.program].kind, ProgramKind::Prefill | ProgramKind::Encode) {
            return Ok(());
        }
        match (0..run.control().tokens).find(|&row| !self.top_k(row).log_sum_exp.is_finite()) {
            Some(row) => Err(blame::logits(&self.plan, run, row)),
            None => Ok(()),
        }
    }

    pub fn top_k(&self, row: u32) -> abi::TopK {
        self.memory.port(self.plan.ports.top_k, row)
    }

    /// Fills `out` with the logits of `first_row` and as many further rows as it holds.
    pub fn logits(&self, first_row: u32, out: &mut [f32]) -> Result<()> {
        let offset = 4 * u64::from(first_row) * u64::from(self.plan.model.vocabulary);
        self.memory.read(self.memory.buffer(self.plan.ports.logits).part(offset, size_of_val(out) as u64), out)
    }

    pub fn buffers(&self) -> impl Iterator<Item = (&Role, Region)> {
        (0..).zip(&self.plan.buffers).map(|(id, buffer)| (&buffer.role, self.memory.buffer(BufferId(id))))
    }

    /// A sequence's part of the buffers that are valid for one position only.
    pub fn state(&self, sequence: u32) -> impl Iterator<Item = Region> {
        self.buffers().filter(|(role, _)| **role == Role::Recurrent).map(move |(_, region)| {
            let stride = region.bytes() / u64::from(self.limits.sequences);
            region.part(u64::from(sequence) * stride, stride)
        })
    }

    /// Of every sequence.
    pub fn clear_state(&self) -> Result<()> {
        self.memory.zero(self.buffers().filter(|(role, _)| **role == Role::Recurrent).map(|(_, region)| region))
    }

    /// Must go with any write of the host's to a paged cache.
    pub fn clear_directories(&self) -> Result<()> {
        let directories = self.buffers().filter(|(role, _)| matches!(role, Role::Directory { .. }));
        self.memory.zero(directories.map(|(_, region)| region))
    }
}

fn start_peer(groups: &[Vec<Group>], commands: &[Vec<Command>], memory: &Memory, run: &Run, peer: usize) -> Result<()> {
    match groups.get(peer).map(Vec::as_slice) {
        Some([Group { graph: Some((gpu_stream, graph)), .. }]) => launch_graph(gpu_stream, *graph),
        _ => commands[peer].iter().try_for_each(|command| command.issue(memory, run.control(), 0, false)),
    }
}

/// Cuts a program into runs of launches and copies that can be one graph on a GPU's queue, and single steps that the
/// host issues. A graph also spans the steps that are `served` while it runs.
fn group_steps(program: &Program, served: impl Fn(&Step) -> bool) -> Vec<(Range<usize>, Queue)> {
    let mut groups: Vec<(Range<usize>, Queue)> = Vec::new();
    for (index, step) in program.steps.iter().enumerate() {
        let fits_graph = matches!(step.action, Action::Launch(_) | Action::Copy) || served(step);
        let capturable = program.kind.is_graph() && fits_graph;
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
            Program { kind: ProgramKind::Decode, capacity: 1, operations: Vec::new(), steps, stages: Vec::new() };
        assert_eq!(
            group_steps(&program, |_| false),
            [(0..2, first), (2..3, Queue::Host), (3..4, first), (4..5, Queue::Host), (5..6, first), (6..7, second)]
        );
        program.kind = ProgramKind::Prefill;
        assert_eq!(
            group_steps(&program, |_| false),
            (0..7).map(|step| (step..step + 1, Queue::Host)).collect::<Vec<_>>()
        );
    }
}
