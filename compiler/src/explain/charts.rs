//! The page's figures, in plain HTML and SVG.

use super::html::escape;
use crate::ledger::{Ledger, Purpose};
use crate::units::{grouped, size};
use std::collections::{BTreeMap, BTreeSet};
use strata_plan::{BufferId, Plan, ProgramKind, Role};

/// The plotting area, in the SVG's own units.
const LEFT: f64 = 80.0;
const TOP: f64 = 10.0;
const WIDTH: f64 = 870.0;
const HEIGHT: f64 = 260.0;

/// For each pool, a bar of what it holds, and under it a gauge of how much of its budget that is.
pub fn memory_map(ledger: &Ledger) -> String {
    let (mut bars, mut purposes) = (String::new(), BTreeSet::new());
    for (name, pool) in ledger.columns() {
        let whole = pool.planned_bytes as f64;
        let budget = pool.budget_bytes.map(|budget| format!(" of {}", size(budget))).unwrap_or_default();
        bars += &format!("<p><b>{name}</b> {}{budget}</p>\n<div class=\"bar\">", size(pool.planned_bytes));
        for (&purpose, &bytes) in &pool.parts {
            purposes.insert(purpose);
            let (label, percent) = (purpose.label(), 100.0 * bytes as f64 / whole);
            bars += &format!(
                "<i class=\"{purpose:?}\" style=\"width:{percent:.3}%\" title=\"{label}: {}\"></i>",
                size(bytes)
            );
        }
        bars += "</div>\n";
        if let Some(budget) = pool.budget_bytes {
            let percent = 100.0 * whole / budget as f64;
            bars += &format!("<div class=\"bar gauge\"><i style=\"width:{percent:.3}%\"></i></div>\n");
        }
    }
    let keys =
        purposes.iter().map(|purpose| format!("<span class=\"key {purpose:?}\"><i></i>{}</span> ", purpose.label()));
    format!("<p>A thin bar shows how much of the budget is planned.</p>\n<p>{}</p>\n{bars}", keys.collect::<String>())
}

/// How many of the experts the GPUs' budgets could hold as the KV cache grows.
pub fn experts_by_context(ledger: &Ledger, context: u32) -> Option<String> {
    let experts = ledger.disk.part(Purpose::Experts) as f64;
    if experts == 0.0 || ledger.devices.is_empty() {
        return None;
    }
    let (mut room, mut cache) = (0.0, 0.0);
    for device in &ledger.devices {
        let (pool, host) = (&device.pool, if device.unified { ledger.host.planned_bytes } else { 0 });
        cache += pool.part(Purpose::KvCache) as f64;
        room += pool.budget_bytes? as f64 - (pool.planned_bytes + host - pool.part(Purpose::Experts)) as f64;
    }
    // The axis runs to twice the plan's context, which is at its middle.
    let share = |x: f64| ((room + cache * (1.0 - 2.0 * x)) / experts).clamp(0.0, 1.0);
    let points = (0..=100).map(|step| at(f64::from(step) / 100.0, share(f64::from(step) / 100.0)));
    let points: String = points.map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
    let (x, y) = at(0.5, share(0.5));
    let marks = format!("<polyline points=\"{points}\"/><circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"5\"/>");
    let figure = axes(
        &marks,
        "context, tokens",
        |x| grouped((2.0 * x * f64::from(context)) as u64),
        |y| format!("{:.0}%", 100.0 * y),
    );
    Some(format!(
        "<h2>Context against resident experts</h2>\n<p>The share of the {} of experts that GPU memory can hold beside \
         a KV cache of {} a token. The dot is this plan.</p>\n{figure}",
        size(experts as u64),
        size((cache / f64::from(context.max(1))) as u64),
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
        let (x, y) = at((born - first) as f64 / steps, (buffer.offset + buffer.bytes - base) as f64 / bytes);
        let (width, height) =
            (WIDTH * (dies + 1 - born) as f64 / steps, (HEIGHT * buffer.bytes as f64 / bytes).max(1.0));
        let name = escape(&buffer.name);
        marks += &format!(
            "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.1}\" height=\"{height:.1}\"><title>{name}: {}</title></rect>\n",
            size(buffer.bytes)
        );
        if height > 12.0 && width > 5.5 * buffer.name.len() as f64 + 6.0 {
            marks += &format!("<text class=\"name\" x=\"{:.1}\" y=\"{:.1}\">{name}</text>\n", x + 3.0, y + 10.0);
        }
    }
    let figure = axes(&marks, "step", |x| format!("{:.0}", first as f64 + x * steps), |y| size((y * bytes) as u64));
    Some(format!(
        "<h2>Buffer lifetimes</h2>\n<p>Scratch in the arena <code>{}</code> while a chunk of {} tokens passes through \
         layer {layer} and the next. Buffers that are never alive together share bytes; point at one for its name.</p>\n{figure}",
        escape(&plan.arenas[arena as usize].name),
        grouped(program.capacity),
    ))
}

/// From fractions of the two axes to the SVG's units.
fn at(x: f64, y: f64) -> (f64, f64) {
    (LEFT + WIDTH * x, TOP + HEIGHT * (1.0 - y))
}

fn axes(marks: &str, x_title: &str, x_label: impl Fn(f64) -> String, y_label: impl Fn(f64) -> String) -> String {
    let text = |x: f64, y: f64, anchor, label: &str| {
        format!("<text x=\"{x}\" y=\"{y}\" text-anchor=\"{anchor}\">{label}</text>")
    };
    let (right, bottom) = at(1.0, 0.0);
    let mut grid = text(at(0.5, 0.0).0, bottom + 36.0, "middle", x_title);
    for fraction in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let (x, y) = at(fraction, fraction);
        grid += &format!("<line x1=\"{LEFT}\" x2=\"{right}\" y1=\"{y}\" y2=\"{y}\"/>");
        grid += &(text(LEFT - 8.0, y + 4.0, "end", &y_label(fraction))
            + &text(x, bottom + 18.0, "middle", &x_label(fraction)));
    }
    format!("<svg viewBox=\"0 0 {} {}\" role=\"img\">\n{grid}\n{marks}</svg>\n", right + 40.0, bottom + 44.0)
}
