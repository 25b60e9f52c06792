//! When the last layers of a dense model run on the CPU, and what that costs.

use super::choices::Choice;
use super::{Fit, Fitter, Trial, search};
use crate::layout::{CPU_CHUNK, Placement};
use crate::ledger::{Limit, Resource};
use crate::model::Model;
use crate::options::Settings;
use crate::{Error, Result};
use strata_plan::Target;

/// A model is too large for a card that holds less context than this beside it.
const LEAST_CONTEXT_IN_VRAM: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CpuLayers {
    Exactly(u32),
    /// The fewest that leave the GPU within its budget, and at least one.
    AsNeeded,
}

fn are_possible(model: &Model, target: &Target) -> bool {
    !model.has_routed_experts() && model.layers() > 1 && matches!(&target.devices[..], [only] if !only.unified)
}

/// What the options ask for. `None` leaves it to the fit.
pub(super) fn asked(model: &Model, target: &Target, settings: &Settings) -> Result<Option<u32>> {
    match settings.cpu_layers {
        None => Ok((!are_possible(model, target)).then_some(0)),
        Some(1..) if !are_possible(model, target) => Err(Error::Usage(
            "--cpu-layers needs a model without routed experts, and one GPU with memory of its own; leave it out"
                .into(),
        )),
        Some(count) if count >= model.layers().max(1) => Err(Error::Usage(format!(
            "--cpu-layers {count} leaves the GPU none of the {} layers; give fewer, or --gpu none",
            model.layers()
        ))),
        count => Ok(count),
    }
}

fn of_the_gpu(trial: &Trial) -> Vec<Limit> {
    trial.ledger.limits().into_iter().filter(|limit| matches!(limit.resource, Resource::Gpu(_))).collect()
}

impl Fitter<'_> {
    /// The CPU sets the pace of a prompt then, so a larger chunk would only take the place of layers.
    pub(super) fn with_cpu_layers(&self, cpu_layers: CpuLayers) -> Self {
        let mut fitter = Self { cpu_layers, ..self.clone() };
        if cpu_layers != CpuLayers::Exactly(0) && self.request.settings.chunk.is_none() {
            fitter.choices.iter_mut().for_each(|choice| choice.chunk = choice.chunk.min(CPU_CHUNK));
        }
        fitter
    }

    /// The same request with layers on the CPU, if the model is too large for the card. A context that is too long
    /// is no reason, since that would make a plan many times slower unasked.
    pub(super) fn spilling(&self) -> Result<Option<Self>> {
        if !self.may_spill {
            return Ok(None);
        }
        let context = LEAST_CONTEXT_IN_VRAM.min(self.longest_context());
        let trial = self.trial(self.leanest_choices()[0], context, self.least_conversation_bytes())?;
        let is_too_large = of_the_gpu(&trial).iter().any(|limit| limit.shortfall() > 0);
        Ok(is_too_large.then(|| self.with_cpu_layers(CpuLayers::AsNeeded)))
    }

    /// The placement with the CPU's layers in it.
    pub(super) fn placement_for(&self, choice: Choice, context: u32) -> Result<Placement> {
        let layers = self.model.layers();
        let first_cpu_layer = match self.cpu_layers {
            CpuLayers::Exactly(count) => (count > 0).then(|| layers - count),
            CpuLayers::AsNeeded => {
                let limits = |on_gpu| {
                    let fitter = Self { cpu_layers: CpuLayers::Exactly(layers - on_gpu), ..self.clone() };
                    Ok(of_the_gpu(&fitter.trial(choice, context, self.least_conversation_bytes())?))
                };
                Some(search::largest_fitting(1, layers - 1, limits)?.unwrap_or(1))
            }
        };
        Ok(Placement { first_cpu_layer, ..self.placement.clone() })
    }

    /// The count for `--cpu-layers` with which the context would fit.
    pub(super) fn cpu_layers_that_help(&self, context: u32) -> Option<u32> {
        let spilling = are_possible(self.model, &self.target).then(|| self.with_cpu_layers(CpuLayers::AsNeeded))?;
        let trial = spilling.trial(spilling.leanest_choices()[0], context, self.least_conversation_bytes()).ok()?;
        trial.ledger.fits().then_some(trial.cpu_layers)
    }

    /// Beside the same plan on a card of the same kind that held it all.
    pub(super) fn cost_of_cpu_layers(&self, fit: &Fit) -> Option<String> {
        let Trial { cpu_layers: count @ 1.., choice, ref layout, .. } = fit.trial else { return None };
        let whole = Self { cpu_layers: CpuLayers::Exactly(0), ..self.clone() };
        let plan = whole.trial(choice, layout.plan.model.context, 0).ok()?.layout.plan;
        let [[decode, prefill], [best_decode, best_prefill]] =
            [fit.estimate, whole.cost_model(&plan).estimate()].map(|estimate| estimate.for_people());
        let cause = if self.may_spill { "The model is too large for the card, so" } else { "As --cpu-layers asks," };
        Some(format!(
            "{cause} the last {count} of its {} layers and the LM head run on the CPU. That slows decode from \
             {best_decode} to {decode} tokens/s, and prefill from {best_prefill} to {prefill}; a smaller file or a \
             shorter --ctx leaves the CPU less to do.",
            self.model.layers()
        ))
    }
}
