//! What a miss costs over the link and on the CPU, as measured on this machine.

use super::{Offload, Resources, decode, layer_of};
use crate::Result;
use std::collections::HashMap;
use std::time::Instant;
use strata_cpu::ExpertJob;
use strata_plan::{Action, ExpertStep};

const TRIALS: u32 = 4;
const EXPERTS_PER_TRIAL: u32 = 2;
/// Enough to hide what starting a copy costs.
const LINK_TRIAL_BYTES: u64 = 64 << 20;
/// What the GPU's expert kernels take when they have nothing to read, and the share of its bandwidth that they reach.
const GPU_LAUNCH_SECONDS: f64 = 6e-6;
const GPU_EFFICIENCY: f64 = 0.6;
/// The share of the less likely predictions that come true.
const PREFETCH_PRECISION: f64 = 0.75;

/// Seconds, for one layer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// For one expert to cross the link.
    link: f64,
    /// For the GPU to compute one pick.
    gpu: f64,
    /// For each unit of [`cpu_work`].
    cpu: f64,
    /// From when the layer before has its experts until this one asks for its own.
    lead: f64,
}

/// In experts. Waking the threads costs about half of one, and each further token for an expert a quarter.
pub fn cpu_work(experts: usize, jobs: usize) -> f64 {
    if experts == 0 { 0.0 } else { 0.5 + experts as f64 + 0.25 * (jobs - experts) as f64 }
}

impl Costs {
    /// How many of the misses to pull, so that the slower of the GPU and the CPU ends soonest. While the link waits
    /// for the CPU it can prefetch, for up to `excess` seconds, which the next layer then saves.
    pub fn best_pulls(&self, misses: usize, picks: usize, excess: f64) -> usize {
        let seconds = |pulls: usize| {
            let (left, pulling) = (misses - pulls, self.pulling(pulls));
            let on_gpu = pulling + GPU_LAUNCH_SECONDS + (picks - left) as f64 * self.gpu;
            let on_cpu = self.computing(left, left);
            on_gpu.max(on_cpu) - PREFETCH_PRECISION * (on_cpu - pulling).clamp(0.0, excess)
        };
        (0..=misses).min_by(|&a, &b| seconds(a).total_cmp(&seconds(b))).unwrap_or(0)
    }

    pub fn pulling(&self, experts: usize) -> f64 {
        experts as f64 * self.link
    }

    pub fn computing(&self, experts: usize, jobs: usize) -> f64 {
        cpu_work(experts, jobs) * self.cpu
    }

    /// How many experts the link brings before the layer asks, if it also has `idle` seconds of the layer before.
    pub fn prefetches(&self, idle: f64) -> usize {
        ((self.lead + idle) / self.link).round() as usize
    }

    /// By how much the copies of so many experts are longer than the lead.
    pub fn excess_seconds(&self, experts: usize) -> f64 {
        (self.pulling(experts) - self.lead).max(0.0)
    }

    pub fn observe_lead(&mut self, seconds: f64) {
        self.lead += (seconds.min(2.0 * self.lead + self.link) - self.lead) / 8.0;
    }

    /// The CPU shares its memory with the link and its cores with other programs, so its cost is kept up to date.
    pub fn observe_cpu(&mut self, work: f64, seconds: f64) {
        // One stall must not take the CPU out of use, after which it would never be timed again.
        self.cpu += ((seconds / work).min(2.0 * self.cpu) - self.cpu) / 16.0;
    }
}

fn fastest(mut trial: impl FnMut(u32) -> Result<()>) -> Result<f64> {
    (0..TRIALS).try_fold(f64::INFINITY, |best, index| {
        let started = Instant::now();
        trial(index)?;
        Ok(best.min(started.elapsed().as_secs_f64()))
    })
}

impl Offload {
    /// Times each device's link and each kind of expert, for the layers that can pull. The slots must be empty.
    pub(super) fn measure_costs(&mut self, resources: &mut Resources) -> Result<()> {
        let (mut links, mut kinds) = (HashMap::new(), HashMap::new());
        for program in &resources.plan.programs {
            for step in program.steps.iter().filter(|step| step.action == Action::Experts(ExpertStep::Serve)) {
                let (layer, routed) = (layer_of(&mut self.layers, step), decode::routed(program, step));
                if !layer.is_pinned() || layer.table.slots() == 0 {
                    continue;
                }
                let copier = &self.copiers[&layer.device];
                let per_byte = remembered(&mut links, layer.device, || {
                    let bytes = layer.slots.bytes().min(LINK_TRIAL_BYTES);
                    let copy = (layer.experts.part(0, bytes), layer.slots.part(0, bytes));
                    Ok(fastest(|_| copier.start(vec![copy], None).wait())? / bytes as f64)
                })?;
                let cpu = remembered(&mut kinds, [routed.gate, routed.up, routed.down], || {
                    let width = routed.gate.columns as usize;
                    let (input, mut sum) = (vec![half::f16::ONE.to_bits(); width], vec![0.0; width]);
                    let count = EXPERTS_PER_TRIAL.min(routed.used);
                    let seconds = fastest(|trial| {
                        // Each trial has other experts, which no cache holds.
                        let expert = |index| (trial * count + index) % layer.table.experts();
                        let job = |index| ExpertJob { token: 0, expert: expert(index), weight: 1.0 };
                        let jobs: Vec<_> = (0..count).map(job).collect();
                        resources.processor.run_experts(routed, layer.experts, &jobs, &input, &mut sum)
                    })?;
                    Ok(seconds / cpu_work(count as usize, count as usize))
                })?;
                let bandwidth =
                    1e9 * f64::from(resources.plan.target.devices[layer.device as usize].gigabytes_per_second);
                let bytes = layer.expert_bytes as f64;
                layer.costs =
                    Costs { link: per_byte * bytes, gpu: bytes / (GPU_EFFICIENCY * bandwidth), cpu, lead: 0.0 };
            }
        }
        Ok(())
    }
}

fn remembered<K: Eq + std::hash::Hash>(
    known: &mut HashMap<K, f64>,
    key: K,
    measure: impl FnOnce() -> Result<f64>,
) -> Result<f64> {
    let value = known.get(&key).copied().map_or_else(measure, Ok)?;
    known.insert(key, value);
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_of_the_link_and_the_cpu_gets_more_of_the_misses() {
        let pulls = |link, cpu| Costs { link, gpu: 1e-6, cpu, lead: 0.0 }.best_pulls(8, 10, 0.0);
        assert_eq!([pulls(30e-6, 900e-6), pulls(30e-6, 30e-6), pulls(110e-6, 40e-6), pulls(1e-3, 40e-6)], [8, 4, 2, 0]);
    }

    #[test]
    fn the_cpu_takes_a_miss_if_the_link_can_prefetch_meanwhile() {
        let mut costs = Costs { link: 40e-6, gpu: 1e-6, cpu: 100e-6, lead: 0.0 };
        (0..100).for_each(|step| costs.observe_lead(if step == 90 { 5.0 } else { 120e-6 }));
        assert_eq!([costs.prefetches(0.0), costs.prefetches(80e-6)], [3, 5]);
        let pulls = |predicted| costs.best_pulls(3, 10, costs.excess_seconds(predicted));
        assert_eq!([pulls(3), pulls(6)], [3, 2]);
    }

    #[test]
    fn in_a_chunk_the_cpu_takes_the_least_picked_until_it_would_end_after_the_link() {
        let costs = Costs { link: 40e-6, cpu: 100e-6, ..Costs::default() };
        let kept = |picks, under_way| super::super::cpu_share::balanced(&costs, &[(picks, 0); 70], under_way);
        assert_eq!([kept(1, 0), kept(1, 35), kept(13, 0), kept(200, 0)], [19, 29, 6, 0]);
        assert_eq!(super::super::cpu_share::balanced(&Costs::default(), &[(1, 0); 70], 0), 0, "nothing was measured");
    }

    #[test]
    fn one_stall_barely_moves_the_cost_and_a_lasting_change_does() {
        let mut costs = Costs { cpu: 1.0, ..Costs::default() };
        costs.observe_cpu(1.0, 1000.0);
        assert!(costs.cpu < 1.1);
        (0..200).for_each(|_| costs.observe_cpu(2.0, 6.0));
        assert!((costs.cpu - 3.0).abs() < 0.01);
    }
}
