//! The figure of where and for how long each scratch buffer lives, while a prompt chunk passes through one layer.

use super::axes::{Axis, plot};
use super::charts::percent;
use super::html::escape;
use std::collections::BTreeMap;
use std::ops::Range;
use strata_command::units::{grouped, size};
use strata_plan::{Action, Buffer, BufferId, ExpertStep, Plan, Program, ProgramKind, Role, Step};

struct Life<'a> {
    buffer: &'a Buffer,
    steps: Range<usize>,
    stages_experts: bool,
}

pub fn figure(plan: &Plan, layer: u32) -> Option<String> {
    let chunks = plan.programs.iter().filter(|program| program.kind == ProgramKind::Prefill);
    let program = chunks.max_by_key(|program| program.capacity)?;
    let in_layer = |step: &Step| step.operation.is_some_and(|at| program.operations[at as usize].layer == Some(layer));
    let shown = program.steps.iter().position(in_layer)?..program.steps.iter().rposition(in_layer)? + 1;
    let mut lives = lives_within(plan, program, &shown);
    let arena = lives.iter().max_by_key(|life| life.buffer.bytes)?.buffer.arena;
    lives.retain(|life| life.buffer.arena == arena);
    let base = lives.iter().map(|life| life.buffer.offset).min()?;
    let bytes = (lives.iter().map(|life| life.buffer.offset + life.buffer.bytes).max()? - base).max(1) as f64;

    let (steps, own_prefix) = (shown.len() as f64, format!("blk.{layer}."));
    let (mut boxes, mut rows) = (String::new(), String::new());
    for Life { buffer, steps: own, stages_experts } in lives {
        let name = escape(buffer.name.strip_prefix(&own_prefix).unwrap_or(&buffer.name));
        let (class, size) = (if stages_experts { "Experts" } else { "Scratch" }, size(buffer.bytes));
        let [left, width] = [own.start - shown.start, own.len()].map(|count| percent(count as f64 / steps));
        let [bottom, height] = [buffer.offset - base, buffer.bytes].map(|count| percent(count as f64 / bytes));
        let in_time = format!("<i class=\"{class}\" title=\"{name}: {size}\" style=\"left:{left};width:{width}");
        boxes += &format!("{in_time};bottom:{bottom};height:{height}\"><span>{name}</span></i>\n");
        rows += &format!("<span>{name}</span><span class=\"r\">{size}</span><div>{in_time}\"></i></div>\n");
    }
    let time = Axis::new("Step of the program", shown.start as u64, shown.end as u64, 1);
    Some(format!(
        "<h2>Buffer lifetimes</h2>\n<p>The scratch buffers that are alive while a chunk of {} tokens passes through \
         layer {layer}, in steps {} to {}.</p>\n\
         <div class=\"lives\">\n<b>Buffer</b><b class=\"r\">Size</b><b></b>\n{rows}{}</div>\n\
         <p>The same buffers by their place in memory. Those that are never alive together share bytes.</p>\n{}",
        grouped(program.capacity),
        shown.start,
        shown.end - 1,
        time.horizontal(),
        plot(&boxes, &time, &Axis::bytes("Offset from the lowest buffer", bytes as u64)),
    ))
}

/// Cut to the steps that are `shown`, the earliest first.
fn lives_within<'a>(plan: &'a Plan, program: &Program, shown: &Range<usize>) -> Vec<Life<'a>> {
    let mut lives: BTreeMap<BufferId, Life> = BTreeMap::new();
    for (index, step) in program.steps.iter().enumerate() {
        for access in &step.accesses {
            let buffer = &plan.buffers[access.buffer.index()];
            if buffer.role == Role::Scratch {
                let stages_experts = step.action == Action::Experts(ExpertStep::Fetch);
                let born = Life { buffer, steps: index.max(shown.start)..0, stages_experts };
                lives.entry(access.buffer).or_insert(born).steps.end = shown.end.min(index + 1);
            }
        }
    }
    let mut lives: Vec<_> = lives.into_values().filter(|life| !life.steps.is_empty()).collect();
    lives.sort_by_key(|life| (life.steps.start, life.steps.end));
    lives
}
