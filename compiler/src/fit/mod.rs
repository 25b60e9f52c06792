//! Chooses what the options leave open, so that the plan fits its budgets.

mod advice;
mod choices;
mod cost;
mod experts;
mod pinning;
mod report;
mod search;
mod sharing;

pub use experts::ExpertTiers;
pub use report::Report;

use crate::layout::{Layout, MAX_CONTEXT, MIN_CONTEXT, Options, Placement, layout, place_experts};
use crate::ledger::{Ledger, Resource};
use crate::machine::{self, CATALOGUE};
use crate::model::Model;
use crate::options::{Context, Request};
use crate::{Error, Result};
use choices::Choice;
use experts::Experts;
use std::collections::BTreeSet;
use strata_command::units::{MIB, grouped};
use strata_plan::{Action, BUFFER_ALIGNMENT, Plan, ProgramKind, Queue, Role, Step, Target};

/// A CPU takes many minutes to read this much, so more is memory for nothing unless asked for.
const DEFAULT_CPU_CONTEXT: u32 = 32_768;
/// Every fit has room for the first, so that a follow-up question need not read the conversation again.
const LEAST_SNAPSHOTS: u64 = 2;
const DEFAULT_SNAPSHOTS: u64 = 8;
/// Page tables take 8 bytes of VRAM for each 4 KiB of pinned memory.
const BYTES_MAPPED_PER_TABLE_BYTE: u64 = 512;

/// A model laid out for one choice and context, whether or not it fits.
pub struct Trial {
    pub choice: Choice,
    pub layout: Layout,
    pub ledger: Ledger,
}

pub struct Fit {
    /// The best that fits, or else the leanest, which shows what is short.
    pub trial: Trial,
    /// What would have been chosen with memory to spare.
    pub preferred: Choice,
    /// The largest context that fits with these options, or 0.
    pub max_context: u32,
    pub fits: bool,
    /// `None` unless several GPUs were offered.
    pub sharing: Option<sharing::Decision>,
}

#[derive(Clone)]
pub struct Fitter<'a> {
    model: &'a Model,
    request: &'a Request,
    target: Target,
    /// Local memory for each GPU thread.
    pub stack_bytes: u32,
    /// The best first.
    choices: Vec<Choice>,
    experts: Experts,
    /// Which GPU has which layers. Each trial fills in the rest.
    placement: Placement,
    snapshot_bytes: u64,
}

impl<'a> Fitter<'a> {
    pub fn new(model: &'a Model, request: &'a Request) -> Result<Self> {
        let settings = &request.settings;
        let target = machine::target(settings, model.vocabulary(), &request.build_command())?;
        let shared = sharing::first_placement(model, &target, settings)?;
        let context = model.trained_context().clamp(MIN_CONTEXT, MAX_CONTEXT);
        let (kv, kv_resident) = (choices::formats(settings)[0], Some(choices::resident_to_try(settings)));
        let placement = Placement { kv_resident, ..shared.clone() };
        let roomy =
            layout(model, &target, &Options { context, kv, chunk: settings.chunk, conversation_bytes: 0, placement })?;
        let recurrent = roomy.plan.buffers.iter().filter(|buffer| buffer.role == Role::Recurrent);
        Ok(Self {
            model,
            request,
            target,
            stack_bytes: CATALOGUE.driver.stack_bytes,
            choices: choices::choices(
                settings,
                Choice { kv, resident: choices::resident(&roomy.plan), chunk: roomy.chunk },
            ),
            experts: Experts::Resident,
            placement: shared,
            snapshot_bytes: recurrent.map(|buffer| buffer.bytes.next_multiple_of(BUFFER_ALIGNMENT)).sum(),
        })
    }

    fn fit_as_placed(&self) -> Result<Fit> {
        let max_context = self.max_context()?;
        let context = match self.request.settings.ctx {
            Some(Context::Tokens(..MIN_CONTEXT)) => {
                return Err(Error::Usage(format!("--ctx is too small: the least is {}", grouped(MIN_CONTEXT))));
            }
            Some(Context::Tokens(tokens)) => tokens,
            None if self.target.devices.is_empty() => max_context.clamp(MIN_CONTEXT, DEFAULT_CPU_CONTEXT),
            None => max_context.clamp(MIN_CONTEXT, self.default_gpu_context()),
            Some(Context::Max) => max_context.max(MIN_CONTEXT),
        };
        let fits = context <= max_context;
        let trial = if fits { self.best(context)? } else { self.leanest(context.min(self.longest_context()))? };
        let preferred = Choice { chunk: self.choices[0].chunk.min(context), ..self.choices[0] };
        Ok(Fit { trial, preferred, max_context, fits, sharing: None })
    }

    /// Positions past the model's own give it angles that it has never seen, and text that looks right but is not.
    fn longest_context(&self) -> u32 {
        self.model.trained_context().clamp(MIN_CONTEXT, MAX_CONTEXT)
    }

    fn max_context(&self) -> Result<u32> {
        let mut most = 0;
        for choice in choices::leanest(&self.choices) {
            if most < self.longest_context() {
                let limits =
                    |context| Ok(self.trial(choice, context, self.least_conversation_bytes())?.ledger.limits());
                most =
                    search::largest_fitting(MIN_CONTEXT.max(most + 1), self.longest_context(), limits)?.unwrap_or(most);
            }
        }
        Ok(most)
    }

    /// The trial that is the least short of memory.
    fn leanest(&self, context: u32) -> Result<Trial> {
        let shortfall = |trial: &Trial| trial.ledger.shortfall();
        let (lean, least) = (choices::leanest(&self.choices), self.least_conversation_bytes());
        let mut trial = self.trial(lean[0], context, least)?;
        for &choice in &lean[1..] {
            if shortfall(&trial) > 0 {
                trial = std::cmp::min_by_key(self.trial(choice, context, least)?, trial, shortfall);
            }
        }
        Ok(trial)
    }

    fn best(&self, context: u32) -> Result<Trial> {
        let least = self.least_conversation_bytes();
        let mut trial = self.trial(self.choices[0], context, least)?;
        for &choice in &self.choices[1..] {
            if !trial.ledger.fits() {
                trial = self.trial(choice, context, least)?;
            }
        }
        if self.request.settings.conversations.is_some() {
            return Ok(trial);
        }
        // Half of what is spare stays so, for the file cache that serves the n-gram table and for other programs.
        let limits = trial.ledger.limits();
        let host = limits.iter().filter(|limit| matches!(limit.resource, Resource::Ram | Resource::Unified));
        let spare = host.map(|limit| limit.budget.saturating_sub(limit.planned)).min().unwrap_or(0);
        let wanted = DEFAULT_SNAPSHOTS * self.snapshot_bytes + per_position_bytes(&trial.layout.plan);
        self.trial(trial.choice, context, wanted.next_multiple_of(MIB).min(least + spare / 2 / MIB * MIB).max(least))
    }

    fn least_conversation_bytes(&self) -> u64 {
        self.request.settings.conversations.unwrap_or(LEAST_SNAPSHOTS * self.snapshot_bytes)
    }

    /// Each device loads the kernels and holds the graphs of its own steps.
    fn driver_bytes(&self, plan: &Plan, index: usize) -> u64 {
        let (mut kernels, mut graph_steps) = (BTreeSet::new(), 0);
        for program in &plan.programs {
            let is_own = |step: &&Step| matches!(step.queue, Queue::Gpu { device, .. } if device as usize == index);
            for step in program.steps.iter().filter(is_own) {
                graph_steps += usize::from(program.kind != ProgramKind::Chunk);
                if let Action::Launch(launch) = &step.action {
                    kernels.insert(launch.kernel);
                }
            }
        }
        // The device maps all pinned memory, which at this point includes every offloaded expert.
        let mapped = plan.pinned_bytes().min(plan.target.host.pinned_budget_bytes);
        CATALOGUE.driver_bytes(&plan.target.devices[index], self.stack_bytes, kernels.len(), graph_steps)
            + mapped / BYTES_MAPPED_PER_TABLE_BYTE
    }

    fn trial(&self, choice: Choice, context: u32, conversation_bytes: u64) -> Result<Trial> {
        let offloading = (0..self.target.devices.len() as u32).filter(|_| self.experts != Experts::Resident).collect();
        let placement = Placement { offloading, kv_resident: choice.resident, ..self.placement.clone() };
        let options = Options { context, kv: choice.kv, chunk: Some(choice.chunk), conversation_bytes, placement };
        let mut layout = layout(self.model, &self.target, &options)?;
        for index in 0..self.target.devices.len() {
            layout.plan.target.devices[index].overhead_bytes = self.driver_bytes(&layout.plan, index);
        }
        if let Experts::Offloaded(slots) = self.experts {
            place_experts(&mut layout.plan, slots);
        }
        pinning::pin_conversations(&mut layout.plan);
        let ledger = Ledger::new(&layout.plan, self.request.settings.machine.disk);
        Ok(Trial { choice: Choice { chunk: layout.chunk, ..choice }, layout, ledger })
    }
}

fn per_position_bytes(plan: &Plan) -> u64 {
    let buffers = plan.buffers.iter().filter(|buffer| matches!(buffer.role, Role::PerPosition { .. }));
    buffers.map(|buffer| buffer.bytes.next_multiple_of(BUFFER_ALIGNMENT)).sum()
}
