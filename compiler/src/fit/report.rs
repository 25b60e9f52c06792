//! The outcome of a fit, for people and as JSON.

use super::experts::ExpertTiers;
use super::sharing::Decision;
use super::{Fit, Fitter, choices};
use crate::ledger::Ledger;
use crate::options::{Context, Kv, spelling};
use crate::{Error, Result, machine, output};
use serde::Serialize;
use strata_command::console;
use strata_command::units::{grouped, size};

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
    draft: bool,
    /// Null if the routed experts are all on the GPU.
    expert_tiers: Option<ExpertTiers>,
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
            problems.push(format!("--ctx is {}, and the model was trained for {}", grouped(ctx), grouped(longest)));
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
            draft: fitter.model.has_draft(),
            expert_tiers: ExpertTiers::of(plan),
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
        if json {
            return output::print_json(self);
        }
        let notes: String = self.notes.iter().map(|note| format!("{note}\n")).collect();
        console::print(&format!(
            "Model    {}{}\nMachine  {}\nContext  {} tokens, {} KV cache{}, prompts in chunks of {}\n\n{}\n{notes}",
            self.model,
            if self.draft { ", with a draft block" } else { "" },
            self.machine,
            grouped(self.ctx),
            self.kv,
            self.kv_resident.map(|tokens| format!(" in RAM with {} on the GPU", grouped(tokens))).unwrap_or_default(),
            grouped(self.chunk),
            self.ledger.table(),
        ))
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
            [] => "No one change of option is enough: it needs a smaller model, or more of several resources.".into(),
            flags => format!("It would fit with any one of:\n  {}", flags.join("\n  ")),
        };
        Err(Error::Unfit(format!("the model does not fit.\n  {}\n{largest}\n{remedy}", self.problems.join("\n  "))))
    }
}

fn notes(fitter: &Fitter, fit: &Fit) -> Vec<String> {
    let (context, longest) = (fit.trial.layout.plan.model.context, fitter.longest_context());
    let most = match fit.max_context {
        tokens if tokens == longest => format!("the model's own {}", grouped(longest)),
        tokens => format!("{} of the model's own {}", grouped(tokens), grouped(longest)),
    };
    let mut notes = vec![match fitter.request.settings.ctx {
        _ if context == fit.max_context => format!("It fits, with the largest context that does: {most}."),
        None if fitter.target.devices.is_empty() => {
            format!("It fits, with the default context for a CPU; --ctx can raise it to {most}.")
        }
        None => format!("It fits; --ctx can go up to {most}, with fewer experts on the GPU."),
        Some(_) => format!("It fits; --ctx can go up to {most}."),
    }];
    notes.extend(fit.sharing.iter().flat_map(Decision::notes));
    notes.extend(ExpertTiers::of(&fit.trial.layout.plan).iter().flat_map(ExpertTiers::notes));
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
    notes
}
