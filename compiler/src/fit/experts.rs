//! When routed experts move to the host, and what that means for a plan.

use super::Fitter;
use crate::estimate::{DISK_BYTES_PER_SECOND, expected_hit_rate};
use crate::options::Slots;
use serde::Serialize;
use strata_command::units::{grouped, size};
use strata_plan::{Place, Plan, Role};

/// Where a trial puts the routed experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Experts {
    Resident,
    /// On the host, with this many slots for each layer, or else as many as fit.
    Offloaded(Option<u32>),
}

impl Fitter<'_> {
    /// The same request for each place that the options allow the experts.
    pub(super) fn expert_placements(&self) -> impl Iterator<Item = Self> {
        let resident = (self.forced_slots().is_none() && !self.placement.peer).then(|| self.clone());
        resident.into_iter().chain(self.offloading())
    }

    /// Whether the expert cache takes all the VRAM that is left.
    pub(super) fn fills_expert_cache(&self) -> bool {
        self.experts != Experts::Resident && self.forced_slots().is_none()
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

/// Over the layers whose experts live on the host.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ExpertPlacement {
    pub experts: u64,
    pub slots: u64,
    pub pinned_bytes: u64,
    pub pageable_bytes: u64,
    pub disk_bytes: u64,
    #[serde(skip)]
    hit_rate: f64,
}

impl ExpertPlacement {
    /// `None` if all experts are resident.
    pub fn of(plan: &Plan) -> Option<Self> {
        let (mut placement, mut seen) = (Self::default(), std::collections::BTreeMap::new());
        for buffer in &plan.buffers {
            let Role::Slots { experts, slot_bytes } = buffer.role else { continue };
            let weight = &plan.buffers[experts.index()];
            placement.slots += buffer.bytes / u64::from(slot_bytes);
            // A peer has slots for the same experts.
            let share = buffer.bytes as f64 / weight.bytes as f64;
            if let Some(cached) = seen.get_mut(&experts) {
                *cached += share;
                continue;
            }
            seen.insert(experts, share);
            placement.experts += weight.bytes / u64::from(slot_bytes);
            let arena = &plan.arenas[weight.arena as usize];
            let pinned = (arena.pinned_share() * weight.bytes as f64) as u64;
            placement.pinned_bytes += pinned;
            *match arena.place {
                Place::Mapped { .. } => &mut placement.disk_bytes,
                _ => &mut placement.pageable_bytes,
            } += weight.bytes - pinned;
        }
        placement.slots = placement.slots.min(placement.experts);
        placement.hit_rate = seen.values().copied().map(expected_hit_rate).sum::<f64>() / seen.len() as f64;
        (placement.experts > 0).then_some(placement)
    }

    pub fn notes(&self) -> Vec<String> {
        let share = self.slots as f64 / self.experts as f64;
        let mut notes = vec![format!(
            "The routed experts live on the host, with a cache in VRAM for {} of the {} ({:.0}%); expect a hit rate of \
             about {:.0}%.",
            grouped(self.slots),
            grouped(self.experts),
            100.0 * share,
            100.0 * self.hit_rate.min(if share < 1.0 { 0.99 } else { 1.0 })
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
                 them adds up to {:.1} s to each prompt chunk, and {:.1} ms to a token for each expert that is not cached.",
                size(self.disk_bytes),
                self.disk_bytes as f64 / DISK_BYTES_PER_SECOND,
                1e3 * total / self.experts as f64 / DISK_BYTES_PER_SECOND
            ));
        }
        notes
    }
}
