//! Chooses what the options leave open, so that the plan fits its budgets and is as fast as they allow.

mod advice;
mod choices;
mod cpu_layers;
mod cuts;
mod experts;
mod fastest;
mod images;
mod report;
mod search;
mod sequences;
mod sharing;

pub use experts::ExpertPlacement;
pub use report::Report;

use crate::estimate::{Estimate, Hardware};
use crate::layout::{DEFAULT_GPU_CHUNK, Layout, MAX_CONTEXT, MIN_CONTEXT, Options, Placement, default_chunk, layout};
use crate::ledger::{Ledger, Resource};
use crate::machine::{self, CATALOGUE};
use crate::model::Model;
use crate::options::{Context, Request};
use crate::{Error, Result};
use choices::Choice;
use cpu_layers::CpuLayers;
use experts::Experts;
use strata_command::units::{MIB, grouped};
use strata_plan::{BUFFER_ALIGNMENT, Plan, Role, Rule, Target};

/// What a coding agent needs. With no --ctx a plan has this much if it fits, and more only in VRAM that is to spare.
pub const USEFUL_CONTEXT: u32 = 131_072;
/// Every fit has room for the first, so that a follow-up question need not read the conversation again.
const LEAST_SNAPSHOTS: u64 = 2;
const DEFAULT_SNAPSHOTS: u64 = 8;

/// A model laid out for one choice and context, whether or not it fits.
pub struct Trial {
    pub choice: Choice,
    pub cpu_layers: u32,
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
    pub estimate: Estimate,
    /// What the estimate is for.
    pub hardware: Hardware,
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
    cpu_layers: CpuLayers,
    /// Layers may move to the CPU unasked.
    may_spill: bool,
    /// Which GPU has which layers. Each trial fills in the rest.
    placement: Placement,
    sequences: u32,
    /// The context, unless it is set.
    pool: Option<u32>,
    snapshot_bytes: u64,
}

impl<'a> Fitter<'a> {
    pub fn new(model: &'a Model, request: &'a Request) -> Result<Self> {
        let settings = &request.settings;
        let target = machine::target(settings, model.vocabulary(), &request.build_command())?;
        let shared = sharing::first_placement(model, &target, settings)?;
        let context = model.longest_context().clamp(MIN_CONTEXT, MAX_CONTEXT);
        let (kv, kv_resident) = (choices::formats(settings)[0], Some(choices::resident_to_try(settings)));
        let placement = Placement { kv_resident, ..shared.clone() };
        let roomy = layout(
            model,
            &target,
            &Options {
                context,
                sequences: 1,
                pool: context,
                kv,
                chunk: settings.chunk,
                conversation_bytes: 0,
                tuning: settings.tune.clone().unwrap_or_default(),
                placement,
            },
        )?;
        let recurrent = roomy.plan.buffers.iter().filter(|buffer| buffer.role == Role::Recurrent);
        let cpu_layers = cpu_layers::asked(model, &target, settings)?;
        let fitter = Self {
            model,
            request,
            target,
            stack_bytes: CATALOGUE.driver.stack_bytes,
            choices: choices::choices(
                settings,
                Choice { kv, resident: choices::resident(&roomy.plan), chunk: roomy.chunk },
            ),
            experts: Experts::Resident,
            cpu_layers: CpuLayers::Exactly(0),
            may_spill: cpu_layers.is_none(),
            placement: shared,
            sequences: settings.sequences.unwrap_or(1),
            pool: None,
            snapshot_bytes: recurrent.map(|buffer| buffer.bytes.next_multiple_of(BUFFER_ALIGNMENT)).sum(),
        };
        Ok(fitter.with_cpu_layers(CpuLayers::Exactly(cpu_layers.unwrap_or(0))))
    }

    /// A plan that fits has passed all of the verifier's rules but those on cubins.
    pub fn fit(&self) -> Result<Fit> {
        let fit = if self.target.devices.len() < 2 { self.fit_as_shared()? } else { self.fit_on_several()? };
        let verdict = if fit.fits { strata_plan::verify_without_cubins(&fit.trial.layout.plan) } else { Ok(()) };
        match verdict {
            Ok(()) => Ok(fit),
            Err(error)
                if matches!(error.rule, Rule::Limit | Rule::Wrap) && fit.trial.choice.chunk > DEFAULT_GPU_CHUNK =>
            {
                Err(Error::Usage(format!("--chunk is more than the kernels can take at once; lower it ({error})")))
            }
            Err(error) => Err(Error::Fault(format!("the verifier refused the plan: {error}. Please report this"))),
        }
    }

    /// With the layers where they are.
    fn fit_as_shared(&self) -> Result<Fit> {
        let placements = self.placements()?;
        let Some(first) = placements.first() else {
            let cause = "--expert-slots needs a model with routed experts, and a GPU with memory of its own";
            return Err(Error::Usage(format!("{cause}; leave it out")));
        };
        let first_reach = first.max_context(0)?;
        let max_context = placements[1..].iter().try_fold(first_reach, |most, each| each.max_context(most))?;
        let is_all_in_vram = first.experts == Experts::Resident
            && first.cpu_layers == CpuLayers::Exactly(0)
            && !self.target.devices.is_empty();
        let context = match self.request.settings.ctx {
            Some(Context::Tokens(..MIN_CONTEXT)) => {
                return Err(Error::Usage(format!("--ctx is too small: the least is {}", grouped(MIN_CONTEXT))));
            }
            Some(Context::Tokens(tokens)) => tokens,
            Some(Context::Max) => max_context.max(MIN_CONTEXT),
            None if is_all_in_vram && first_reach > USEFUL_CONTEXT => first_reach,
            None => max_context.clamp(MIN_CONTEXT, USEFUL_CONTEXT),
        };
        let able = &placements[usize::from(context > first_reach)..];
        let fastest = if context <= max_context { Self::fastest(able, context)? } else { None };
        let fits = fastest.is_some();
        let best = fastest.as_ref().map_or(self, |(fitter, _)| fitter).choices[0];
        let trial = match fastest {
            Some((fitter, trial)) => {
                let (fitter, trial) = fitter.with_room_for_sequences(trial)?;
                fitter.with_room_for_conversations(trial)?
            }
            None => Self::leanest(&placements, context.min(self.longest_context()))?,
        };
        let preferred = Choice { chunk: self.chunk_at(best, context), ..self.choices[0] };
        let (estimate, hardware) = (self.cost_model(&trial.layout.plan).estimate(), self.hardware(&trial.layout.plan));
        Ok(Fit { trial, preferred, max_context, fits, estimate, hardware, sharing: None })
    }

    /// The same request for each place that the options allow the weights, the one with the most in VRAM first.
    fn placements(&self) -> Result<Vec<Self>> {
        let in_vram: Vec<_> = self.expert_placements().collect();
        let spilling = if in_vram.is_empty() { None } else { self.spilling()? };
        Ok(in_vram.into_iter().chain(spilling).collect())
    }

    fn leanest_choices(&self) -> Vec<Choice> {
        choices::leanest(&self.request.settings, &self.choices)
    }

    fn chunk_at(&self, choice: Choice, context: u32) -> u32 {
        let most = self.request.settings.chunk.unwrap_or_else(|| default_chunk(self.model, &self.target, context));
        choice.chunk.min(most).min(context)
    }

    /// Positions past the model's own give it angles that it has never seen, and text that looks right but is not.
    fn longest_context(&self) -> u32 {
        self.model.longest_context().clamp(MIN_CONTEXT, MAX_CONTEXT)
    }

    /// Or `most`, if no longer one fits.
    fn max_context(&self, mut most: u32) -> Result<u32> {
        for choice in self.leanest_choices() {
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
    fn leanest(placements: &[Self], context: u32) -> Result<Trial> {
        let mut trials = Vec::new();
        for fitter in placements {
            for choice in fitter.leanest_choices().into_iter().rev() {
                trials.push(fitter.trial(choice, context, fitter.least_conversation_bytes())?);
            }
        }
        Ok(trials.into_iter().min_by_key(|trial| trial.ledger.shortfall()).expect("there is a placement"))
    }

    fn with_room_for_conversations(&self, trial: Trial) -> Result<Trial> {
        let (least, context) = (self.least_conversation_bytes(), trial.layout.plan.model.context);
        if self.request.settings.conversations.is_some() {
            return Ok(trial);
        }
        // Half of what is spare stays so, for the file cache that serves the n-gram table and for other programs.
        let limits = trial.ledger.limits();
        let host = limits.iter().filter(|limit| matches!(limit.resource, Resource::Ram | Resource::Unified));
        let spare = host.map(|limit| limit.budget.saturating_sub(limit.planned)).min().unwrap_or(0);
        let wanted = DEFAULT_SNAPSHOTS * self.snapshot_bytes + per_position_bytes(&trial.layout.plan);
        self.filled(trial.choice, context, wanted.next_multiple_of(MIB).min(least + spare / 2 / MIB * MIB).max(least))
    }

    fn least_conversation_bytes(&self) -> u64 {
        self.request.settings.conversations.unwrap_or(LEAST_SNAPSHOTS * self.snapshot_bytes)
    }

    fn trial(&self, choice: Choice, context: u32, conversation_bytes: u64) -> Result<Trial> {
        let offloading = (0..self.target.devices.len() as u32).filter(|_| self.experts != Experts::Resident).collect();
        let slots = if let Experts::Offloaded(slots) = self.experts { slots } else { None };
        let placement =
            Placement { offloading, slots, kv_resident: choice.resident, ..self.placement_for(choice, context)? };
        let cpu_layers = placement.first_cpu_layer.map_or(0, |first| self.model.layers() - first);
        let options = Options {
            context,
            sequences: self.sequences,
            pool: self.pool.unwrap_or(context),
            kv: choice.kv,
            chunk: Some(self.chunk_at(choice, context)),
            conversation_bytes,
            tuning: self.request.settings.tune.clone().unwrap_or_default(),
            placement,
        };
        let mut target = self.target.clone();
        for device in &mut target.devices {
            device.overhead_bytes = CATALOGUE.context_bytes(device, self.stack_bytes);
        }
        let layout = layout(self.model, &target, &options)?;
        let ledger = Ledger::new(&layout.plan, self.request.settings.machine.disk);
        Ok(Trial { choice: Choice { chunk: layout.chunk, ..choice }, cpu_layers, layout, ledger })
    }
}

fn per_position_bytes(plan: &Plan) -> u64 {
    let buffers = plan.buffers.iter().filter(|buffer| matches!(buffer.role, Role::PerPosition { .. }));
    buffers.map(|buffer| buffer.bytes.next_multiple_of(BUFFER_ALIGNMENT)).sum()
}
