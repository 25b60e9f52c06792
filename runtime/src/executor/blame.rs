//! Puts a failure into words: its step, layer, position and buffer.

use super::Run;
use crate::Error;
use std::ops::Range;
use strata_plan::abi::{FAULT_BOUNDS, FAULT_HOST_LATE, FAULT_INDEX, FAULT_READ_ONLY, Fault};
use strata_plan::{Action, Operation, Plan, Program, ProgramKind};

/// Marks the steps of a peer's program in a fault record, since it runs in the middle of another.
pub const PEER_STEP: u32 = 1 << 31;
const SELF_TEST: &str = "run the plan with --self-test, and report what that prints";

pub fn describe_program(program: &Program) -> String {
    format!("the {} program of capacity {}", program.kind.name(), program.capacity)
}

pub fn describe_run(plan: &Plan, run: &Run) -> String {
    let (program, control) = (&plan.programs[run.program], run.control());
    let (count, plural) = (control.tokens, if control.tokens == 1 { "" } else { "s" });
    let sequences = run.table.segments().count();
    let place = match program.kind {
        ProgramKind::Encode => format!("{count} token{plural} of an image"),
        ProgramKind::Head => format!("{count} row{plural} from row {} of the last chunk", control.first_row),
        _ if sequences > 1 => format!("{count} tokens of {sequences} sequences"),
        _ => format!("{count} token{plural} at position {}", run.position()),
    };
    format!("{}, on {place}", describe_program(program))
}

pub fn describe_operation(operation: &Operation) -> String {
    match operation.layer {
        Some(layer) => format!("`{}` in layer {layer}", operation.name),
        None => format!("`{}`", operation.name),
    }
}

pub fn describe_step(plan: &Plan, program: &Program, index: usize) -> String {
    let Some(step) = program.steps.get(index) else { return format!("step {index}") };
    let action = match &step.action {
        Action::Launch(launch) => format!("kernel {}", plan.kernels[launch.kernel as usize]),
        Action::Host => "on the CPU".into(),
        Action::Copy => "a copy".into(),
        Action::Experts(kind) => format!("{kind:?} experts").to_lowercase(),
        Action::Signal { event } => format!("signal {event}"),
        Action::Wait { event } => format!("wait for {event}"),
    };
    match step.operation {
        Some(operation) => {
            format!("step {index} ({}, {action})", describe_operation(&program.operations[operation as usize]))
        }
        None => format!("step {index} ({action})"),
    }
}

/// The record comes from a kernel that has already gone wrong, so none of its fields is trusted.
pub fn guard(plan: &Plan, run: &Run, Fault { kind, step, argument, index, limit, .. }: Fault) -> Error {
    let program = &plan.programs[run.program];
    if step & PEER_STEP != 0 {
        return Error::Fault(format!(
            "a guard of kind {kind} tripped on the peer GPU, with index {index} and limit {limit}, in argument {argument} \
             of its step {}, during {}; {SELF_TEST}",
            step ^ PEER_STEP,
            describe_run(plan, run)
        ));
    }
    let buffer = match program.steps.get(step as usize).and_then(|step| step.accesses.get(argument as usize)) {
        Some(access) => format!("buffer `{}`", plan.buffers[access.buffer.index()].name),
        None => format!("argument {argument}"),
    };
    if kind == FAULT_HOST_LATE {
        return Error::Fault(format!(
            "the GPU waited for the host's answer in {buffer} for its limit of {limit} ms, in {} of {}, although \
             the host was ahead of it; {SELF_TEST}",
            describe_step(plan, program, step as usize),
            describe_run(plan, run)
        ));
    }
    let cause = match kind {
        FAULT_INDEX => format!("index {index} into {buffer} is not below its limit of {limit}"),
        FAULT_BOUNDS => format!("an access to {buffer} ends at byte {index}, past its declared limit of {limit}"),
        FAULT_READ_ONLY => format!("a write at byte {index} of {buffer}, which is declared read-only"),
        _ => format!("a fault of unknown kind {kind} in {buffer}, with index {index} and limit {limit}"),
    };
    let step = describe_step(plan, program, step as usize);
    Error::Fault(format!("{cause}, in {step} of {}; {SELF_TEST}", describe_run(plan, run)))
}

pub fn steps(plan: &Plan, run: &Run, suspects: Range<usize>, cause: Error) -> Error {
    let (program, place) = (&plan.programs[run.program], describe_run(plan, run));
    if suspects.len() == 1 {
        return Error::Fault(format!(
            "{cause}, in {} of {place}; {SELF_TEST}",
            describe_step(plan, program, suspects.start)
        ));
    }
    let operations = program.steps[suspects.clone()].iter().filter_map(|step| step.operation);
    let layers: Vec<_> = operations.filter_map(|operation| program.operations[operation as usize].layer).collect();
    let span = layers.iter().min().zip(layers.iter().max());
    let layers = span.map_or(String::new(), |(first, last)| format!(" (layers {first} to {last})"));
    Error::Fault(format!(
        "{cause}, in one of steps {} to {}{layers} of {place}; they were in flight together, so repeat this with \
         --step-by-step to learn which",
        suspects.start,
        suspects.end.saturating_sub(1)
    ))
}

pub fn logits(plan: &Plan, run: &Run, row: u32) -> Error {
    let program = &plan.programs[run.program];
    let last = program.steps.iter().rposition(|step| step.accesses.iter().any(|a| a.buffer == plan.ports.top_k));
    Error::Fault(format!(
        "row {row} of buffer `{}` is not finite, found by {} of {}; {SELF_TEST}: it names the first operation at fault",
        plan.buffers[plan.ports.logits.index()].name,
        describe_step(plan, program, last.unwrap_or(0)),
        describe_run(plan, run)
    ))
}
