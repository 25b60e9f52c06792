//! Of the layouts that fit a context, the one that the estimate prefers.

use super::choices::{self, CHUNK_STEP, Choice};
use super::cpu_layers::CpuLayers;
use super::{Experts, Fitter, Trial, search};
use crate::Result;
use crate::estimate::{CostModel, Hardware};
use strata_plan::Plan;

/// A less exact or more involved layout is taken only if it saves this share of the time.
const LEAST_GAIN: f64 = 0.02;

impl Fitter<'_> {
    /// The trial, with the one of `placements` that made it. Those with the most in VRAM come first.
    pub(super) fn fastest(placements: &[Self], context: u32) -> Result<Option<(&Self, Trial)>> {
        let mut best: Option<(f64, &Self, Trial)> = None;
        for (fitter, &choice) in
            placements.iter().flat_map(|each| each.choices.iter().map(move |choice| (each, choice)))
        {
            let Some((trial, is_whole_chunk)) = fitter.with_largest_chunk(choice, context)? else { continue };
            let seconds = fitter.cost_model(&trial.layout.plan).estimate().request_seconds();
            if best.as_ref().is_none_or(|(least, ..)| seconds < (1.0 - LEAST_GAIN) * least) {
                best = Some((seconds, fitter, trial));
            }
            // The later choices only save memory, which nothing would use.
            if is_whole_chunk && !fitter.fills_expert_cache() && fitter.cpu_layers != CpuLayers::AsNeeded {
                break;
            }
        }
        Ok(best.map(|(_, fitter, trial)| (fitter, trial)))
    }

    pub(super) fn cost_model(&self, plan: &Plan) -> CostModel {
        CostModel::new(plan, self.placement.shares(self.model.layers()), self.hardware(plan))
    }

    pub(super) fn hardware(&self, plan: &Plan) -> Hardware {
        let is_this_machine = self.request.settings.machine.ram.is_none();
        Hardware::of(&plan.target, is_this_machine.then(|| strata_system::physical_cores() as u32))
    }

    /// With the expert cache as large as the options and the memory allow.
    pub(super) fn filled(&self, choice: Choice, context: u32, conversation_bytes: u64) -> Result<Trial> {
        let experts = if self.fills_expert_cache() { Experts::Offloaded(None) } else { self.experts };
        Self { experts, ..self.clone() }.trial(choice, context, conversation_bytes)
    }

    /// `None` if no chunk fits. A larger chunk is never slower, since its scratch lies over the expert cache.
    fn with_largest_chunk(&self, choice: Choice, context: u32) -> Result<Option<(Trial, bool)>> {
        let conversations = self.least_conversation_bytes();
        let whole = self.filled(choice, context, conversations)?;
        if whole.ledger.fits() {
            return Ok(Some((whole, true)));
        }
        let most = whole.choice.chunk;
        let least = choices::smallest_chunk(&self.request.settings, most);
        if least == most {
            return Ok(None);
        }
        let in_steps = |steps: u32| Choice { chunk: most.min(steps * CHUNK_STEP), ..choice };
        let limits = |steps| match in_steps(steps) {
            smaller if smaller.chunk < most => Ok(self.trial(smaller, context, conversations)?.ledger.limits()),
            _ => Ok(whole.ledger.limits()),
        };
        let steps = search::largest_fitting(least / CHUNK_STEP, most.div_ceil(CHUNK_STEP), limits)?;
        steps.map(|steps| Ok((self.filled(in_steps(steps), context, conversations)?, false))).transpose()
    }
}
