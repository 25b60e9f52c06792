//! The outcome of a fit, for people and as JSON.

use super::experts::ExpertPlacement;
use super::images::ImageCost;
use super::sequences::Sequences;
use super::sharing::Decision;
use super::{Fit, Fitter, choices};
use crate::estimate::{DEPTH, Estimate};
use crate::layout::MAX_CONTEXT;
use crate::ledger::Ledger;
use crate::options::{Context, Kv, spelling};
use crate::{Error, Result, machine, output};
use serde::Serialize;
use std::collections::BTreeSet;
use strata_command::console;
use strata_command::units::{GIB, grouped, size};
use strata_plan::Os;

#[derive(Serialize)]
pub struct Report {
    pub fits: bool,
    model: String,
    machine: String,
    ctx: u32,
    max_ctx: u32,
    kv: String,
    /// Absent unless the cache is paged.
    kv_resident: Option<u32>,
    chunk: u32,
    cpu_layers: u32,
    draft: bool,
    #[serde(flatten)]
    sequences: Sequences,
    /// Null without an image encoder.
    images: Option<ImageCost>,
    /// Null unless it fits.
    estimate: Option<Estimate>,
    #[serde(skip)]
    assumptions: String,
    /// Null if the routed experts are all on the GPU.
    expert_tiers: Option<ExpertPlacement>,
    /// Null unless several GPUs were offered.
    split: Option<Decision>,
    #[serde(flatten)]
    ledger: Ledger,
    /// Over all budgets.
    shortfall_bytes: u64,
    problems: Vec<String>,
    /// Flags, any one of which would make it fit.
    suggestions: Vec<String>,
    /// What was chosen unasked, and why.
    pub notes: Vec<String>,
    #[serde(flatten)]
    pub extra: serde_json::Map<String, serde_json::Value>,
}

impl Report {
    pub fn new(fitter: &Fitter, fit: &Fit) -> Self {
        let (ledger, plan) = (&fit.trial.ledger, &fit.trial.layout.plan);
        let ctx =
            if let Some(Context::Tokens(tokens)) = fitter.request.settings.ctx { tokens } else { plan.model.context };
        let longest = fitter.longest_context();
        let mut problems = Vec::new();
        if ctx > longest {
            problems.push(match ctx {
                ..=MAX_CONTEXT => fitter.model.positions.too_long(ctx),
                _ => format!("--ctx is {}, and the most for any model is {}", grouped(ctx), grouped(MAX_CONTEXT)),
            });
        }
        problems.extend(ledger.limits().iter().filter(|limit| limit.shortfall() > 0).map(|limit| {
            let (name, context, short) = (ledger.name(limit.resource), grouped(plan.model.context), limit.shortfall());
            let (planned, budget) = (size(limit.planned), size(limit.budget));
            format!(
                "{name} is {short} bytes ({}) short at a context of {context}: {planned} planned, {budget} budget",
                size(short)
            )
        }));
        Self {
            fits: fit.fits,
            model: format!("{} ({})", fitter.model.name(), fitter.model.architecture()),
            machine: machine::describe(&plan.target),
            ctx,
            max_ctx: fit.max_context,
            kv: spelling(Kv::from(fit.trial.choice.kv)),
            kv_resident: choices::resident(plan),
            chunk: fit.trial.choice.chunk,
            cpu_layers: fit.trial.cpu_layers,
            sequences: Sequences::of(plan),
            draft: fitter.model.has_draft(),
            images: ImageCost::of(plan),
            estimate: fit.fits.then(|| fit.estimate.rounded()),
            assumptions: fit.hardware.assumptions(),
            expert_tiers: ExpertPlacement::of(plan),
            split: fit.sharing.clone(),
            ledger: ledger.clone(),
            shortfall_bytes: ledger.shortfall(),
            problems,
            suggestions: if fit.fits { Vec::new() } else { fitter.advice(fit) },
            notes: if fit.fits { notes(fitter, fit) } else { Vec::new() },
            extra: serde_json::Map::new(),
        }
    }

    pub fn print(&self, json: bool) -> Result<()> {
        if json { output::print_json(self) } else { console::print(&self.text()) }
    }

    pub fn text(&self) -> String {
        let notes: String = self.notes.iter().map(|note| format!("{note}\n")).collect();
        let speed = self.estimate.map_or_else(String::new, |estimate| {
            let ([decode, prefill], depth) = (estimate.for_people(), grouped(DEPTH.min(self.ctx)));
            format!(
                "Estimate {decode} tokens/s decode and {prefill} prefill, at a depth of {depth} and without speculation,\n\
                 {:9}for {}\n",
                "", self.assumptions
            )
        });
        format!(
            "Model    {}{}\nMachine  {}\nContext  {} tokens, {} KV cache{}, prompts in chunks of {}\n{speed}\n{}\n{notes}",
            self.model,
            if self.draft { ", with a draft block" } else { "" },
            self.machine,
            grouped(self.ctx),
            self.kv,
            self.kv_resident.map(|tokens| format!(" in RAM with {} on the GPU", grouped(tokens))).unwrap_or_default(),
            grouped(self.chunk),
            self.ledger.table(),
        )
    }

    /// The error that a plan which does not fit ends in.
    pub fn verdict(&self) -> Result<()> {
        if self.fits {
            return Ok(());
        }
        let largest = match self.max_ctx {
            0 => "No context fits with these options.".into(),
            tokens => format!("The largest context that fits is {tokens}."),
        };
        let remedy = match self.suggestions.as_slice() {
            [] => "None of the usual changes of option is enough by itself: try several, or a smaller model.".into(),
            flags => format!("It would fit with any one of:\n  {}", flags.join("\n  ")),
        };
        Err(Error::Unfit(format!("the model does not fit.\n  {}\n{largest}\n{remedy}", self.problems.join("\n  "))))
    }
}

fn notes(fitter: &Fitter, fit: &Fit) -> Vec<String> {
    let (context, longest) = (fit.trial.layout.plan.model.context, fitter.longest_context());
    let whose = if fitter.model.positions.yarn.is_some() { "the stretched" } else { "the model's own" };
    let most = match fit.max_context {
        tokens if tokens == longest => format!("{whose} {}", grouped(longest)),
        tokens => format!("{} of {whose} {}", grouped(tokens), grouped(longest)),
    };
    let mut notes = vec![match fitter.request.settings.ctx {
        _ if context == fit.max_context => format!("It fits, with the largest context that does: {most}."),
        None if fit.trial.layout.plan.offloaded_experts().next().is_some() => {
            format!("It fits; --ctx can go up to {most}, with fewer experts on the GPU.")
        }
        _ => format!("It fits; --ctx can go up to {most}."),
    }];
    notes.extend(fitter.model.notes());
    notes.extend(ImageCost::of(&fit.trial.layout.plan).as_ref().map(ImageCost::note));
    notes.extend(fit.sharing.iter().flat_map(Decision::notes));
    notes.extend(ExpertPlacement::of(&fit.trial.layout.plan).iter().flat_map(ExpertPlacement::notes));
    notes.extend(fitter.cost_of_cpu_layers(fit));
    notes.extend(Sequences::of(&fit.trial.layout.plan).note(fitter.request.settings.sequences.is_some()));
    let (chosen, preferred) = (fit.trial.choice, fit.preferred);
    if chosen.kv != preferred.kv {
        notes.push("Memory is tight, so the KV cache is int8; --kv f16 with a shorter --ctx keeps it whole.".into());
    }
    match (choices::resident(&fit.trial.layout.plan), preferred.resident) {
        (Some(_), None) => {
            notes.push("Memory is tight, so the KV cache is paged; a shorter --ctx keeps it on the GPU.".into())
        }
        (None, Some(resident)) if resident < context => notes.push(
            "--kv-resident has no effect: paging needs a model that selects blocks, and a GPU with its own memory."
                .into(),
        ),
        _ => {}
    }
    if chosen.chunk < preferred.chunk {
        let preferred = grouped(preferred.chunk);
        notes.push(format!(
            "Memory is tight, so chunks are below {preferred} tokens; a shorter --ctx reads prompts faster."
        ));
    }
    if fitter.target.devices.is_empty() && fitter.request.settings.machine.gpu.as_deref().is_none_or(machine::is_auto) {
        notes.push("No NVIDIA GPU was found, so this is a CPU plan; --gpu NAME plans for one.".into());
    }
    let named = fitter.request.settings.machine.gpu.iter().flat_map(|gpus| gpus.split(','));
    notes.extend(named.filter_map(machine::other_sizes).collect::<BTreeSet<_>>());
    if fitter.target.host.os == Os::Windows {
        notes.extend(page_file_note(&fit.trial.ledger, fitter.target.host.budget_bytes));
    }
    notes
}

/// Windows charges a process's VRAM to the commit limit, which is RAM and the page file together.
fn page_file_note(ledger: &Ledger, ram_budget: u64) -> Option<String> {
    let committed = ledger.host.planned_bytes + ledger.devices.iter().map(|gpu| gpu.pool.planned_bytes).sum::<u64>();
    (committed > ram_budget).then(|| {
        format!(
            "Windows counts VRAM against its commit limit too, {} in all. Let it manage the page file, or give that at \
             least {}.",
            size(committed),
            size((committed - ram_budget).next_multiple_of(GIB))
        )
    })
}
