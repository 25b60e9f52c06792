//! Checks the plan's own code on this machine against the CPU's float code, one operation at a time.
//!
//! The reference gets the very inputs that the device had, so errors do not add up, and each names its own cause.

mod coding;
mod compare;
mod deep;
mod peer;
mod ranges;
mod report;
mod rounding;
mod script;
mod self_test;
mod start;

pub use self_test::self_test;
pub use start::{known_answers, rehearse};

use crate::executor::{Executor, Run, describe_operation, describe_run};
use crate::host::{CpuOptions, Processor};
use crate::{Error, Result};
use coding::Coding;
use compare::{Deviation, Sample};
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use strata_cpu::{self as cpu, InstructionSet};
use strata_plan::abi::Control;
use strata_plan::op::{KvFormat, Op};
use strata_plan::{Access, Action, BufferId, ExpertStep, Mode, Plan, Precision, Program, ProgramKind, Role, RowTable};
use strata_system::Pages;

#[derive(Clone, Copy, Debug)]
struct Tolerance {
    /// Relative RMS error of a row.
    error: f64,
    /// The share of a token's experts or blocks that near-ties may change.
    choices: f64,
}

/// Activations of 16 bits give errors near 0.001, and those of 8 bits near 0.01. A wrong kernel gives 0.1 or more.
const HALF_ACTIVATIONS: Tolerance = Tolerance { error: 0.02, choices: 0.02 };
const BYTE_ACTIVATIONS: Tolerance = Tolerance { error: 0.06, choices: 0.25 };
/// A key that lies between two 4-bit codes may round either way, which alone moves a narrow head by 0.03.
const Q4_CACHE_ERROR: f64 = 0.06;

/// One operation in one run.
struct Comparison {
    run: Run,
    operation: usize,
    steps: Range<usize>,
    kernels: Vec<u32>,
    outputs: Vec<Output>,
    /// Tokens left out because a near-tie gave them other experts or blocks than the reference chose, or because
    /// they are too sensitive to rounding.
    tied: usize,
    /// Of the routed experts and of the dense network, in the reference.
    largest_hidden: [Option<f32>; 2],
}

struct Output {
    buffer: BufferId,
    coding: Coding,
    /// What the verdict's row 0 is in the buffer.
    first_row: usize,
    deviation: Deviation,
    /// The reference's own first value that is not finite.
    not_finite: Option<usize>,
    /// The largest magnitude among its other values.
    largest: f64,
}

impl Comparison {
    fn failed(&self) -> bool {
        self.outputs.iter().any(|output| output.deviation.failure.is_some())
    }
}

/// The host's copies of one buffer that is not a weight.
struct Copies {
    /// Starts as the device's bytes before the operation, and the reference works on it.
    reference: Pages,
    before: Vec<u8>,
    /// Empty until the device has written it.
    found: Pages,
}

impl Copies {
    /// What the device and the reference left of the run's own sequences, and of any other on which they differ.
    fn states_in_use(&self, table: &RowTable, sequences: u32) -> (Cow<'_, [u8]>, Cow<'_, [u8]>) {
        let stride = self.found.len() / sequences as usize;
        let states = (0..).zip(self.found.chunks(stride).zip(self.reference.chunks(stride)));
        let is_own = |sequence| table.rows().iter().any(|row| row.sequence == sequence);
        let in_use = states.filter(|&(sequence, (found, expected))| is_own(sequence) || found != expected);
        let (found, expected): (Vec<_>, Vec<_>) = in_use.map(|(_, state)| state).unzip();
        (found.concat().into(), expected.concat().into())
    }
}

struct Checker {
    reference: Processor,
    options: CpuOptions,
    tolerance: Tolerance,
}

impl Checker {
    /// For runs of up to `tokens` that end by position `depth`.
    fn new(plan: &Plan, mut options: CpuOptions, tokens: u32, depth: u32) -> Result<Self> {
        let on_cpu = plan.target.devices.is_empty();
        if on_cpu {
            options.instructions = InstructionSet::Portable;
        }
        let workspaces = plan.programs.iter().flat_map(|program| {
            let tokens = if program.kind == ProgramKind::Encode { script::IMAGE_TOKENS } else { tokens };
            program
                .operations
                .iter()
                .map(move |operation| cpu::workspace_bytes(&operation.op, program.capacity.min(tokens), depth))
        });
        Ok(Self {
            reference: Processor::new(options, Precision::Float, workspaces.max().unwrap_or(0))?.beside(plan),
            options,
            tolerance: if on_cpu && plan.target.precision == Precision::Fast {
                BYTE_ACTIVATIONS
            } else {
                HALF_ACTIVATIONS
            },
        })
    }

    /// Carries out a run step by step. Compares each operation whose kernels `observer` wants, and gives it the result.
    fn run(&mut self, executor: &mut Executor, run: &Run, observer: &mut dyn Observer) -> Result<()> {
        let plan = executor.plan.clone();
        let all = &plan.programs[run.program()].steps;
        let mut next = 0;
        while let Some(first) = all.get(next) {
            let same = |operation| all.iter().rposition(|step| step.operation == Some(operation));
            let steps = next..first.operation.and_then(same).unwrap_or(next) + 1;
            next = steps.end;
            match first.operation {
                Some(operation) if observer.wants(&plan.programs[run.program()], steps.clone()) => {
                    observer.observe(&plan, self.compare(executor, run, operation as usize, steps)?)?;
                }
                _ => steps.into_iter().try_for_each(|step| executor.run_step(run, step))?,
            }
        }
        Ok(())
    }

    #[allow(unsafe_code, reason = "runs the reference on copies of the buffers")]
    fn compare(
        &mut self,
        executor: &mut Executor,
        run: &Run,
        operation: usize,
        steps: Range<usize>,
    ) -> Result<Comparison> {
        let (plan, control) = (&**executor.plan.clone(), run.control());
        let program = &plan.programs[run.program()];
        let first = program.fused_step(steps.start).unwrap_or(steps.start);
        let kernels = program.steps[first..steps.end].iter().filter_map(|step| kernel_of(&step.action)).collect();
        let mut comparison = Comparison {
            run: run.clone(),
            operation,
            steps,
            kernels,
            outputs: Vec::new(),
            tied: 0,
            largest_hidden: [None; 2],
        };
        let operation = &program.operations[comparison.operation];
        let in_reference = |cause: &dyn std::fmt::Display| {
            let (operation, run) = (describe_operation(operation), describe_run(plan, run));
            Error::Fault(format!("{cause}, in the CPU's reference for {operation} of {run}"))
        };
        let operands = operation.op.operands();
        let accesses = strata_quant::accesses(&operation.op, plan.model.sequences);
        let codings: Vec<_> = operands.iter().map(Coding::of).collect();
        if let Some(access) = accesses.iter().find(|access| !is_sound(plan, access, control)) {
            return Err(in_reference(&format_args!("buffer {} does not suit the operation", access.buffer.0)));
        }
        let fetch = |(access, &coding)| fetch(executor, &operation.op, access, coding, control);
        let mut copies = accesses.iter().zip(&codings).map(fetch).collect::<Result<Vec<_>>>()?;

        for step in comparison.steps.clone() {
            executor.run_step(run, step)?;
            // An output that no later operation reads may lend its bytes to this one's later steps.
            for (access, copies) in accesses.iter().zip(&mut copies).filter(|(access, _)| access.mode != Mode::Read) {
                let touches = |step: &usize| program.steps[*step].accesses.iter().any(|a| a.buffer == access.buffer);
                if let Some(copies) = copies.as_mut().filter(|_| comparison.steps.clone().rfind(touches) == Some(step))
                {
                    copies.found = pages(copies.reference.len())?;
                    read(executor, access.buffer, &mut copies.found)?;
                }
            }
        }

        let addresses = accesses.iter().zip(&mut copies).map(|(access, copies)| match copies {
            Some(copies) => copies.reference.as_mut_ptr(),
            None => executor.memory.weight_in_file(plan, access.buffer).unwrap_or_default().as_ptr().cast_mut(),
        });
        // SAFETY: each access has a private copy of its extent, or is a read within a weight.
        unsafe { self.reference.run(plan, &operation.op, program.kind, run.table(), &accesses, addresses) }
            .map_err(|error| in_reference(&error))?;
        comparison.largest_hidden = self.reference.largest_hidden(&operation.op, control.tokens)?;

        let written = accesses.iter().zip(codings).zip(&copies).filter_map(|((access, coding), copies)| {
            Some((access, coding?, copies.as_ref().filter(|copies| !copies.found.is_empty())?))
        });
        let mut written: Vec<_> = written.collect();
        written.sort_by_key(|(_, coding, _)| *coding != Coding::Choices);
        let mut tied = Vec::new();
        let served = program.steps[comparison.steps.clone()]
            .iter()
            .any(|step| matches!(step.action, Action::Experts(ExpertStep::Serve | ExpertStep::Share)));
        let in_int8 = comparison.kernels.iter().any(|&kernel| plan.kernels[kernel as usize].multiplies_int8());
        let rounds = in_int8 || served && plan.target.precision == Precision::Fast;
        // An int8 GEMM or the CPU computes from activations of 8 bits, but no choice is made from them.
        let mut tolerance =
            if rounds { Tolerance { error: BYTE_ACTIVATIONS.error, ..self.tolerance } } else { self.tolerance };
        if matches!(&operation.op, Op::Attention(attention) if attention.format == KvFormat::Q4) {
            tolerance.error = Q4_CACHE_ERROR;
        }
        let sensitive = match rounds || plan.target.devices.is_empty() && plan.target.precision == Precision::Fast {
            true => rounding::sensitive_rows(
                executor,
                (run, &operation.op),
                (&accesses, &copies),
                self.options,
                tolerance.error,
            )?,
            false => Vec::new(),
        };
        for (access, coding, copies) in written {
            if coding == Coding::Sum {
                tied = tied.iter().chain(&sensitive).copied().collect::<BTreeSet<_>>().into_iter().collect();
            }
            let output = tolerance.judge_output(plan, access, coding, copies, run.table(), &mut tied);
            if output.deviation.failure.is_some() && coding != Coding::Choices {
                // Later operations then get sound inputs, and one run finds every faulty kernel.
                executor.memory.write(executor.memory.buffer(access.buffer), 0, &copies.reference[..])?;
            }
            comparison.outputs.push(output);
        }
        comparison.tied = tied.len();
        Ok(comparison)
    }
}

impl Tolerance {
    fn judge_output(
        self,
        plan: &Plan,
        access: &Access,
        coding: Coding,
        copies: &Copies,
        table: &RowTable,
        tied: &mut Vec<usize>,
    ) -> Output {
        let (role, control) = (&plan.buffers[access.buffer.index()].role, table.control());
        let (found, reference) = match role {
            Role::Recurrent => copies.states_in_use(table, plan.model.sequences),
            _ => (Cow::Borrowed(&copies.found[..]), Cow::Borrowed(&copies.reference[..])),
        };
        let (per_token, length) = (access.extent.per_token > 0, found.len());
        let (first_row, row_bytes) = match *role {
            Role::PerPosition { bytes, span } => {
                let settled = ((control.start / span) as usize).min(length / bytes as usize);
                let earlier = ..settled * bytes as usize;
                (if found[earlier] == reference[earlier] { settled } else { 0 }, bytes as usize)
            }
            _ if per_token => (0, access.extent.per_token as usize),
            _ => (0, length),
        };
        let start = first_row * row_bytes;
        let sample = Sample {
            coding,
            rows: (length - start) / row_bytes,
            found: &found[start..],
            expected: &reference[start..],
            before: &copies.before,
        };
        let deviation = if coding == Coding::Choices {
            let (deviation, rows) = sample.compare_choices(self.choices);
            *tied = rows;
            deviation
        } else {
            sample.compare_values(self.error, if per_token { tied } else { &[] })
        };
        let (not_finite, largest) = sample.expected_range();
        Output { buffer: access.buffer, coding, first_row, deviation, not_finite, largest }
    }
}

/// Chooses the operations to compare, and draws the consequences.
trait Observer {
    /// An operation that runs on the CPU has no kernels.
    fn wants(&self, program: &Program, steps: Range<usize>) -> bool;
    fn observe(&mut self, plan: &Plan, comparison: Comparison) -> Result<()>;
}

fn kernel_of(action: &Action) -> Option<u32> {
    if let Action::Launch(launch) = action { Some(launch.kernel) } else { None }
}

/// The verifier knows only a lower bound of a repacked matrix's size.
fn is_sound(plan: &Plan, access: &Access, control: Control) -> bool {
    plan.buffers.get(access.buffer.index()).is_some_and(|buffer| {
        let writes_weight = matches!(buffer.role, Role::Weight(_)) && access.mode != Mode::Read;
        !writes_weight && access.extent.span > 0 && access.extent.at(control.start, control.tokens) <= buffer.bytes
    })
}

/// `None` for a weight, of which the reference reads only what it needs, from the file.
fn fetch(
    executor: &Executor,
    op: &Op,
    access: &Access,
    coding: Option<Coding>,
    control: Control,
) -> Result<Option<Copies>> {
    if executor.memory.weight_in_file(&executor.plan, access.buffer).is_some() {
        return Ok(None);
    }
    let bytes = access.extent.at(control.start, control.tokens) as usize;
    let mut reference = pages(bytes)?;
    let used = match op {
        // It declares a whole chunk's rows, which may be hundreds of megabytes.
        Op::GatherRows(pick) if pick.input == access.buffer => {
            let rows = control.first_row + (control.tokens - 1) * control.row_stride + 1;
            bytes.min(bytes / pick.rows.max(1) as usize * rows as usize)
        }
        _ => bytes,
    };
    read(executor, access.buffer, &mut reference[..used])?;
    let before = if coding == Some(Coding::Sum) { reference.to_vec() } else { Vec::new() };
    Ok(Some(Copies { reference, before, found: pages(0)? }))
}

fn pages(bytes: usize) -> Result<Pages> {
    Pages::zeroed(bytes)
        .map_err(|error| Error::Unfit(format!("cannot allocate {bytes} bytes to check an operation: {error}")))
}

/// Has all cores fault the pages in, which takes longer than the copy.
fn read(executor: &Executor, buffer: BufferId, out: &mut [u8]) -> Result<()> {
    crate::memory::touch(out);
    executor.memory.read(executor.memory.buffer(buffer), out)
}
