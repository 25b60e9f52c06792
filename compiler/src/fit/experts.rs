//! When routed experts move to the host, and what that means for a plan.

use super::{Fit, Fitter};
use crate::options::{Context, Slots};
use crate::{Error, Result};
use serde::Serialize;
use strata_command::units::{grouped, size};
use strata_plan::{Place, Plan, Role};

/// A common NVMe drive, read in pieces the size of an expert.
const DISK_BYTES_PER_SECOND: f64 = 2e9;

/// With no --ctx, the experts stay on the GPU if that leaves this much context. If not, this is the context, since
/// more would take the place of slots.
const USEFUL_CONTEXT: u32 = 32_768;

/// Where a trial puts the routed experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Experts {
    Resident,
    /// On the host, with this many slots for each layer, or else as many as fit.
    Offloaded(Option<u32>),
}

impl Fitter<'_> {
    /// Moves the experts to the host only if the options ask for that, or if no other choice gives the context.
    pub(super) fn fit_as_shared(&self) -> Result<Fit> {
        let settings = &self.request.settings;
        let Some(offloading) = self.offloading() else {
            let cause = "--expert-slots needs a model with routed experts, and a GPU with memory of its own";
            return match self.forced_slots() {
                Some(_) => Err(Error::Usage(format!("{cause}; leave it out"))),
                None => self.fit_as_placed(),
            };
        };
        if self.forced_slots().is_some() {
            return offloading.fit_as_placed();
        }
        if self.placement.peer {
            return offloading.fit_as_placed().and_then(|fit| self.filled(offloading, fit));
        }
        let resident = self.fit_as_placed()?;
        if resident.max_context == self.longest_context() {
            return Ok(resident);
        }
        let offloaded = offloading.fit_as_placed()?;
        let max_context = resident.max_context.max(offloaded.max_context);

        let stays = match settings.ctx {
            _ if !resident.fits && !offloaded.fits => {
                resident.trial.ledger.shortfall() <= offloaded.trial.ledger.shortfall()
            }
            Some(Context::Tokens(_)) => resident.fits,
            Some(Context::Max) => resident.max_context == max_context,
            None => resident.max_context >= max_context.min(USEFUL_CONTEXT),
        };
        let fit = if stays { resident } else { self.filled(offloading, offloaded)? };
        Ok(Fit { max_context, ..fit })
    }

    /// Gives the slots all the memory that `offloading`'s fit has left.
    fn filled(&self, offloading: Self, mut fit: Fit) -> Result<Fit> {
        if fit.fits {
            let plan = &fit.trial.layout.plan;
            let (context, conversations) = (plan.model.context, plan.buffers[plan.ports.conversations.index()].bytes);
            let filling = Self { experts: Experts::Offloaded(None), ..offloading };
            fit.trial = filling.trial(fit.trial.choice, context, conversations)?;
            fit.preferred.kv = self.choices[0].kv;
        }
        Ok(fit)
    }

    pub(super) fn fits_somehow(&self, context: u32) -> Result<bool> {
        let fits = |fitter: &Self| Ok(fitter.leanest(context)?.ledger.fits());
        if self.forced_slots().is_none() && !self.placement.peer && fits(self)? {
            return Ok(true);
        }
        self.offloading().as_ref().map_or(Ok(false), fits)
    }

    /// With no --ctx.
    pub(super) fn default_gpu_context(&self) -> u32 {
        if self.experts == Experts::Resident { u32::MAX } else { USEFUL_CONTEXT }
    }

    fn forced_slots(&self) -> Option<u32> {
        if let Some(Slots::Count(count)) = self.request.settings.expert_slots { Some(count) } else { None }
    }

    /// The same request with the experts on the host and the fewest slots that it allows, if that is possible.
    fn offloading(&self) -> Option<Self> {
        let (devices, forced) = (&self.target.devices, self.forced_slots());
        let allowed = self.request.settings.expert_slots != Some(Slots::All);
        (allowed
            && self.model.has_routed_experts()
            && !devices.is_empty()
            && devices.iter().all(|device| !device.unified))
        .then(|| {
            let mut fitter = Self { experts: Experts::Offloaded(forced.or(Some(0))), ..self.clone() };
            // Slots are worth more than the last bits of the KV cache.
            let lean = self.choices[self.choices.len() - 1].kv;
            fitter.choices.retain(|choice| forced.is_some() || choice.kv == lean);
            fitter
        })
    }
}

/// The share of picks that hit when the most used `share` of the experts is in slots. It follows published figures for
/// Qwen3.8-Flash-Next: 64% of the picks for 17% of the experts, and 87% for 31%.
pub fn expected_hit_rate(share: f64) -> f64 {
    1.0 - (1.0 - share.clamp(0.0, 1.0)).powf(5.5)
}

/// Over the layers whose experts live on the host.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ExpertTiers {
    pub experts: u64,
    pub slots: u64,
    pub pinned_bytes: u64,
    pub pageable_bytes: u64,
    pub disk_bytes: u64,
}

impl ExpertTiers {
    /// `None` if all experts are resident.
    pub fn of(plan: &Plan) -> Option<Self> {
        let (mut tiers, mut seen) = (Self::default(), std::collections::BTreeSet::new());
        for buffer in &plan.buffers {
            let Role::Slots { experts, slot_bytes } = buffer.role else { continue };
            let weight = &plan.buffers[experts.index()];
            tiers.slots += buffer.bytes / u64::from(slot_bytes);
            // A peer has slots for the same experts.
            if !seen.insert(experts) {
                continue;
            }
            tiers.experts += weight.bytes / u64::from(slot_bytes);
            *match plan.arenas[weight.arena as usize].place {
                Place::Pinned => &mut tiers.pinned_bytes,
                Place::Mapped { .. } => &mut tiers.disk_bytes,
                Place::Host | Place::Gpu { .. } => &mut tiers.pageable_bytes,
            } += weight.bytes;
        }
        tiers.slots = tiers.slots.min(tiers.experts);
        (tiers.experts > 0).then_some(tiers)
    }

    pub fn notes(&self) -> Vec<String> {
        let share = self.slots as f64 / self.experts as f64;
        let mut notes = vec![format!(
            "The routed experts live on the host, with slots in VRAM for {} of the {} ({:.0}%); expect about {:.0}% of \
             picks to hit.",
            grouped(self.slots),
            grouped(self.experts),
            100.0 * share,
            100.0 * expected_hit_rate(share).min(if share < 1.0 { 0.99 } else { 1.0 })
        )];
        if self.pageable_bytes > 0 {
            notes.push(format!(
                "{} of them cannot be pinned, so the CPU computes all their misses and prompts are slower; --pin sets \
                 the limit.",
                size(self.pageable_bytes)
            ));
        }
        if self.disk_bytes > 0 {
            let total = (self.pinned_bytes + self.pageable_bytes + self.disk_bytes) as f64;
            notes.push(format!(
                "RAM is short, so {} of them stay on disk, and the file cache keeps the most used. At 2 GB/s, reading \
                 them adds up to {:.1} s to each prompt chunk, and {:.1} ms to a token for each pick that is not cached.",
                size(self.disk_bytes),
                self.disk_bytes as f64 / DISK_BYTES_PER_SECOND,
                1e3 * total / self.experts as f64 / DISK_BYTES_PER_SECOND
            ));
        }
        notes
    }
}
