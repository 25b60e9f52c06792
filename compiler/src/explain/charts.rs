//! The page's figures. They are boxes placed in percent, so that their text keeps its size at any width.

use super::html::escape;
use crate::ledger::{Ledger, Pool, Purpose};
use std::collections::BTreeMap;
use strata_command::units::{grouped, size};
use strata_plan::{BufferId, Place, Plan, ProgramKind, Role};

/// For each pool, a bar of what it holds and a gauge of how much of its budget that is.
pub fn memory_map(ledger: &Ledger) -> String {
    ledger.columns().iter().map(|(name, pool)| pool_map(name, pool)).collect()
}

fn pool_map(name: &str, pool: &Pool) -> String {
    let (mut bar, mut keys) = (String::new(), String::new());
    for (&purpose, &bytes) in &pool.parts {
        let (label, share, bytes) = (purpose.label(), bytes as f64 / pool.planned_bytes as f64, size(bytes));
        bar += &format!("<i class=\"{purpose:?}\" style=\"width:{}\" title=\"{label}: {bytes}\"></i>", percent(share));
        keys += &format!("<li class=\"{purpose:?}\">{label} <b>{bytes}</b></li>");
    }
    let budget = pool.budget_bytes.map_or(String::new(), |budget| {
        let (share, budget) = (pool.planned_bytes as f64 / budget as f64, size(budget));
        format!("<span><meter value=\"{share:.3}\"></meter>{:.0}% of a budget of {budget}</span>", 100.0 * share)
    });
    format!(
        "<section class=\"pool\"><header><h3>{name}: {}</h3>{budget}</header>\n<div class=\"bar\">{bar}</div>\n\
         <ul>{keys}</ul></section>\n",
        size(pool.planned_bytes)
    )
}

/// How many of the experts the GPUs' budgets could hold as the KV cache grows.
pub fn experts_by_context(plan: &Plan, ledger: &Ledger) -> Option<String> {
    let experts = ledger.disk.part(Purpose::Experts) as f64;
    if experts == 0.0 || ledger.devices.is_empty() {
        return None;
    }
    let (mut held, mut spare) = (0.0, 0.0);
    for device in &ledger.devices {
        let (pool, host) = (&device.pool, if device.unified { ledger.host.planned_bytes } else { 0 });
        held += pool.part(Purpose::Experts) as f64;
        spare += pool.budget_bytes?.saturating_sub(pool.planned_bytes + host) as f64;
    }
    // Of a paged cache, only what stays on the GPU takes the place of experts.
    let growing = plan.buffers.iter().filter(|buffer| {
        matches!(buffer.role, Role::PerPosition { .. } | Role::Directory { .. })
            && matches!(plan.arenas[buffer.arena as usize].place, Place::Gpu { .. })
    });
    let (cache, context) = (growing.map(|buffer| buffer.bytes as f64).sum::<f64>(), f64::from(plan.model.context));
    // The axis runs to twice the plan's context, which is at its middle.
    let share = |x: f64| ((held + spare + cache * (1.0 - 2.0 * x)) / experts).clamp(0.0, 1.0);
    let points: String =
        (0..=100).map(|x| format!("{x},{:.2} ", 100.0 * (1.0 - share(f64::from(x) / 100.0)))).collect();
    let own = (held / experts).min(1.0);
    let marks = format!(
        "<svg viewBox=\"0 0 100 100\" preserveAspectRatio=\"none\"><polygon points=\"0,100 {points}100,100\"/>\
         <polyline points=\"{points}\"/></svg><span class=\"dot\" style=\"bottom:{}\"><b>this plan: {:.0}%</b></span>",
        percent(own),
        100.0 * own
    );
    let figure =
        axes(&marks, "context, tokens", |x| grouped((2.0 * x * context) as u64), |y| format!("{:.0}%", 100.0 * y));
    Some(format!(
        "<h2>Context against resident experts</h2>\n<p>The share of the {} of routed experts that GPU memory could \
         hold at other contexts, where each token takes {}.</p>\n{figure}",
        size(experts as u64),
        size((cache / context) as u64),
    ))
}

/// Where and for how long each scratch buffer lives, while a prompt chunk passes through `layer` and the next.
pub fn lifetimes(plan: &Plan, layer: u32) -> Option<String> {
    let chunks = plan.programs.iter().filter(|program| program.kind == ProgramKind::Chunk);
    let program = chunks.max_by_key(|program| program.capacity)?;
    let mut lives: BTreeMap<BufferId, (usize, usize)> = BTreeMap::new();
    let mut shown = Vec::new();
    for (index, step) in program.steps.iter().enumerate() {
        let operation = step.operation.map(|operation| &program.operations[operation as usize]);
        if operation.and_then(|operation| operation.layer?.checked_sub(layer)).is_some_and(|after| after < 2) {
            shown.push(index);
        }
        for access in step.accesses.iter().filter(|access| plan.buffers[access.buffer.index()].role == Role::Scratch) {
            lives.entry(access.buffer).or_insert((index, index)).1 = index;
        }
    }
    let (first, last) = (*shown.first()?, *shown.last()?);
    let lives =
        lives.iter().map(|(buffer, &(born, dies))| (&plan.buffers[buffer.index()], born.max(first), dies.min(last)));
    let mut lives: Vec<_> = lives.filter(|(_, born, dies)| born <= dies).collect();
    let arena = lives.iter().max_by_key(|(buffer, ..)| buffer.bytes)?.0.arena;
    lives.retain(|(buffer, ..)| buffer.arena == arena);
    let base = lives.iter().map(|(buffer, ..)| buffer.offset).min()?;
    let bytes = (lives.iter().map(|(buffer, ..)| buffer.offset + buffer.bytes).max()? - base).max(1) as f64;
    let steps = (last + 1 - first) as f64;

    let mut marks = String::new();
    for (buffer, born, dies) in lives {
        let (left, width) = ((born - first) as f64 / steps, (dies + 1 - born) as f64 / steps);
        let (bottom, height) = ((buffer.offset - base) as f64 / bytes, buffer.bytes as f64 / bytes);
        let [left, width, bottom, height] = [left, width, bottom, height].map(percent);
        marks += &format!(
            "<i style=\"left:{left};width:{width};bottom:{bottom};height:{height}\" title=\"{0}: {1}\"><span>{0}</span></i>\n",
            escape(&buffer.name),
            size(buffer.bytes)
        );
    }
    let figure = axes(&marks, "step", |x| format!("{:.0}", first as f64 + x * steps), |y| size((y * bytes) as u64));
    Some(format!(
        "<h2>Buffer lifetimes</h2>\n<p>Scratch in the arena <code>{}</code> while a chunk of {} tokens passes through \
         layer {layer} and the next. Buffers that are never alive together share bytes; point at one for its name.</p>\n{figure}",
        escape(&plan.arenas[arena as usize].name),
        grouped(program.capacity),
    ))
}

fn percent(share: f64) -> String {
    format!("{:.3}%", 100.0 * share)
}

/// The labels are given the fraction of their axis at which they stand.
fn axes(marks: &str, x_title: &str, x_label: impl Fn(f64) -> String, y_label: impl Fn(f64) -> String) -> String {
    let ticks = [0.0, 0.25, 0.5, 0.75, 1.0].map(|fraction| {
        let (at, x, y) = (percent(fraction), x_label(fraction), y_label(fraction));
        format!("<span class=\"x\" style=\"left:{at}\">{x}</span><span class=\"y\" style=\"bottom:{at}\"><span>{y}</span></span>")
    });
    format!(
        "<figure><div class=\"plot\">{}\n{marks}</div><figcaption>{x_title}</figcaption></figure>\n",
        ticks.concat()
    )
}
