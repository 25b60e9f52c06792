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
/// A prefetch is a copy of its own for each expert, which takes this much longer than its bytes alone.
const COPY_START_SECONDS: f64 = 8e-6;

/// Seconds, for one layer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// For one expert to cross the link.
    link: f64,
    /// For the GPU to compute one pick.
    gpu: f64,
    /// For each unit of [`cpu_work`].
    cpu: f64,
    /// From when the link is free until this layer asks for its experts. The second is for when the CPU had some of the
    /// layer before, and so the GPU has gone further.
    leads: [f64; 2],
}

/// In experts. Waking the threads costs about half of one, and each further token for an expert a quarter.
pub fn cpu_work(experts: usize, jobs: usize) -> f64 {
    if experts == 0 { 0.0 } else { 0.5 + experts as f64 + 0.25 * (jobs - experts) as f64 }
}

impl Costs {
    /// How many of the misses to pull, so that the slower of the GPU and the CPU ends soonest.
    pub fn best_pulls(&self, misses: usize, picks: usize) -> usize {
        let seconds = |pulls: usize| {
            let left = misses - pulls;
            let on_gpu = self.pulling(pulls) + GPU_LAUNCH_SECONDS + (picks - left) as f64 * self.gpu;
            on_gpu.max(self.computing(left, left))
        };
        (0..=misses).min_by(|&a, &b| seconds(a).total_cmp(&seconds(b))).unwrap_or(0)
    }

    pub fn pulling(&self, experts: usize) -> f64 {
        experts as f64 * self.link
    }

    pub fn computing(&self, experts: usize, jobs: usize) -> f64 {
        cpu_work(experts, jobs) * self.cpu
    }

    /// How many experts the link brings before the layer asks.
    pub fn prefetches(&self, after_cpu: bool) -> usize {
        (self.leads[usize::from(after_cpu)] / (self.link + COPY_START_SECONDS)).round() as usize
    }

    pub fn observe_lead(&mut self, after_cpu: bool, seconds: f64) {
        let lead = &mut self.leads[usize::from(after_cpu)];
        // A stall says nothing of the next step.
        *lead += (seconds.min(2.0 * (*lead + self.link)) - *lead) / 4.0;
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
                    Costs { link: per_byte * bytes, gpu: bytes / (GPU_EFFICIENCY * bandwidth), cpu, leads: [0.0; 2] };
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
        let pulls = |link, cpu| Costs { link, gpu: 1e-6, cpu, leads: [0.0; 2] }.best_pulls(8, 10);
        assert_eq!([pulls(30e-6, 900e-6), pulls(30e-6, 30e-6), pulls(110e-6, 40e-6), pulls(1e-3, 40e-6)], [8, 4, 2, 0]);
    }

    #[test]
    fn as_many_are_prefetched_as_arrive_in_time_and_a_stall_is_soon_forgotten() {
        let mut costs = Costs { link: 40e-6, ..Costs::default() };
        for step in 0..100 {
            costs.observe_lead(false, if step == 90 { 5.0 } else { 140e-6 });
            costs.observe_lead(true, 90e-6);
        }
        assert_eq!([false, true].map(|after_cpu| costs.prefetches(after_cpu)), [3, 2]);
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
