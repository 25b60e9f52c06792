//! The page's figures. They are boxes placed in percent, so that their text keeps its size at any width.

use super::axes::{Axis, plot};
use crate::ledger::{Ledger, Pool, Purpose};
use strata_command::units::size;
use strata_plan::{Place, Plan, Role};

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
         {}<ul>{keys}</ul></section>\n",
        size(pool.planned_bytes),
        Axis::bytes("Size", pool.planned_bytes).horizontal(),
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
    let tokens = Axis::new("Context (tokens)", 0, 2 * u64::from(plan.model.context), 1);
    let figure = plot(&marks, &tokens, &Axis::new("Routed experts in VRAM (%)", 0, 100, 1));
    Some(format!(
        "<h2>Context against resident experts</h2>\n<p>The share of the {} of routed experts that GPU memory could \
         hold at other contexts, where each token takes {}.</p>\n{figure}",
        size(experts as u64),
        size((cache / context) as u64),
    ))
}

pub fn percent(share: f64) -> String {
    format!("{:.3}%", 100.0 * share)
}
