//! What a miss costs over the link and on the CPU, as measured on this machine.

use super::{Layer, Offload, Resources, decode, layer_of};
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
const COPY_START_SECONDS: f64 = 2.5e-6;
/// A prefetch that is late by less than this part of its copy is still the quickest way.
const LATE_SHARE: f64 = 0.3;
/// For each layer: what a short chunk and a decode step take besides their misses.
const CHUNK_SECONDS: f64 = 3.8e-3;
const STEP_SECONDS: f64 = 250e-6;
/// A wide step's pulls push hits of the next one out of the slots.
const WIDE_STEP_MISSES: f64 = 1.25;

/// Seconds, for one layer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// For one expert to cross the link.
    link: f64,
    /// For the GPU to compute one pick.
    gpu: f64,
    /// For each unit of [`cpu_work`].
    cpu: f64,
    /// From when the link and the CPU are done with the layer before, until this one asks for its experts. The second is
    /// for when the CPU ended last, and so the GPU has gone further.
    leads: [f64; 2],
}

/// A layer's misses in a decode step: how many are pulled, and in how many seconds the link and the CPU will be done.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub pulls: usize,
    pub link: f64,
    pub cpu: f64,
}

impl Split {
    fn idle_link(&self) -> f64 {
        (self.cpu - self.link).max(0.0)
    }
}

/// In experts. Waking the threads costs about half of one, and each further token for an expert a quarter.
pub fn cpu_work(experts: usize, jobs: usize) -> f64 {
    if experts == 0 { 0.0 } else { 0.5 + experts as f64 + 0.25 * (jobs - experts) as f64 }
}

impl Costs {
    /// How to divide a layer's misses, so that it ends soonest and leaves the link time for the next layer's prefetch.
    /// The link is `busy` for so many seconds yet, and that prefetch `needs` so many before this layer ends.
    pub fn best_split(&self, misses: usize, picks: usize, busy: f64, needs: f64) -> Split {
        let seconds = |split: &Split| {
            let on_gpu = GPU_LAUNCH_SECONDS + (picks - (misses - split.pulls)) as f64 * self.gpu;
            // Of what is not prefetched in time, the next layer's CPU takes a part.
            let delay = (needs - split.idle_link()).max(0.0) * self.cpu / (self.cpu + self.link);
            (split.link + on_gpu).max(split.cpu) + delay
        };
        let splits = (0..=misses).map(|pulls| self.split(pulls, misses, busy));
        splits.min_by(|a, b| seconds(a).total_cmp(&seconds(b))).expect("no pulls is one of them")
    }

    pub fn split(&self, pulls: usize, misses: usize, busy: f64) -> Split {
        Split { pulls, link: busy + self.pulling(pulls), cpu: self.computing(misses - pulls, misses - pulls) }
    }

    pub fn pulling(&self, experts: usize) -> f64 {
        experts as f64 * self.link
    }

    /// None if the link has not been timed.
    pub fn pulls_within(&self, seconds: f64) -> usize {
        if self.link > 0.0 { (seconds / self.link) as usize } else { 0 }
    }

    pub fn computing(&self, experts: usize, jobs: usize) -> f64 {
        cpu_work(experts, jobs) * self.cpu
    }

    pub fn prefetching(&self, experts: usize) -> f64 {
        experts as f64 * (self.link + COPY_START_SECONDS)
    }

    /// What prefetching so many takes of the link before the layer ahead ends.
    pub fn needs(&self, experts: usize) -> f64 {
        self.prefetching(experts) - self.leads[1]
    }

    /// How many experts the link brings before the layer asks, if the one ahead was split like this.
    pub fn prefetches(&self, ahead: &Split) -> usize {
        let idle = ahead.idle_link() + self.leads[usize::from(ahead.cpu > ahead.link)];
        (idle / self.prefetching(1) + LATE_SHARE) as usize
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
    /// How many decode steps of `rows` rows take as long as a short chunk, which pays for each miss only once.
    pub fn steps_per_chunk(&self, rows: u32) -> u32 {
        // Only layers that can pull have been timed. A given share asks for runs that no timing changes.
        let slowest_cpu = self.layers.values().map(|layer| layer.costs.cpu).fold(0.0, f64::max);
        if slowest_cpu == 0.0 || self.link_share.is_some() {
            return 1;
        }
        let step = |layer: &Layer| {
            let Costs { link, cpu, .. } = layer.costs;
            let misses = f64::from(rows * layer.picks_per_token) * f64::from(layer.table.miss_rate());
            STEP_SECONDS + WIDE_STEP_MISSES * misses * if link > 0.0 { link * cpu / (link + cpu) } else { slowest_cpu }
        };
        let trunk = self.layers.values().filter(|layer| !layer.drafts);
        1 + (CHUNK_SECONDS * trunk.clone().count() as f64 / trunk.map(step).sum::<f64>()) as u32
    }

    /// Times each device's link and each kind of expert, for the layers that can pull. The slots must be empty.
    pub(super) fn measure_costs(&mut self, resources: &mut Resources) -> Result<()> {
        let (mut links, mut kinds) = (HashMap::new(), HashMap::new());
        for program in &resources.plan.programs {
            for step in program.steps.iter().filter(|step| step.action == Action::Experts(ExpertStep::Serve)) {
                let (layer, routed) = (layer_of(&mut self.layers, step), decode::routed(program, step));
                if layer.table.pinned() == 0 || layer.table.slots() == 0 {
                    continue;
                }
                let copier = &self.copiers[&layer.device];
                let per_byte = remembered(&mut links, layer.device, || {
                    let bytes = layer.slots.bytes().min(layer.experts.pinned_bytes()).min(LINK_TRIAL_BYTES);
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
                        resources.processor.run_experts(routed, layer.experts, &jobs, &input, &mut sum, &mut || ())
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
        let pulls = |link, cpu| Costs { link, gpu: 1e-6, cpu, leads: [0.0; 2] }.best_split(8, 10, 0.0, 0.0).pulls;
        assert_eq!([pulls(30e-6, 900e-6), pulls(30e-6, 30e-6), pulls(110e-6, 40e-6), pulls(1e-3, 40e-6)], [8, 4, 2, 0]);
    }

    #[test]
    fn the_cpu_gets_more_while_the_link_is_busy_or_the_next_layer_needs_it() {
        let costs = Costs { link: 40e-6, gpu: 1e-6, cpu: 70e-6, leads: [0.0; 2] };
        let pulls = |busy, needs| costs.best_split(4, 10, busy, needs).pulls;
        assert_eq!([pulls(0.0, 0.0), pulls(100e-6, 0.0), pulls(0.0, 200e-6)], [3, 2, 2]);
    }

    #[test]
    fn as_many_are_prefetched_as_arrive_in_time_and_a_stall_is_soon_forgotten() {
        let mut costs = Costs { link: 40e-6, cpu: 100e-6, ..Costs::default() };
        for step in 0..100 {
            costs.observe_lead(false, if step == 90 { 5.0 } else { 140e-6 });
            costs.observe_lead(true, 90e-6);
        }
        assert_eq!([3, 2, 0].map(|pulls| costs.prefetches(&costs.split(pulls, 3, 0.0))), [3, 4, 10]);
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
