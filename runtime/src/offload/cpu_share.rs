//! The CPU's share of a prompt chunk: experts that so few tokens pick that it computes them sooner than they would move.

use super::Layer;
use super::costs::{Costs, cpu_work};
use crate::Result;
use crate::host::Processor;
use crate::memory::{Memory, Region};
use std::time::Instant;
use strata_cpu::ExpertJob;
use strata_plan::Handover;
use strata_plan::op::Routed;

/// A missing expert's number of picks, and the expert.
pub type Miss = (u32, u32);

/// How many of the misses, which have the least picked first, the CPU ends by the time that the link has brought the
/// others. The link has `under_way` more to bring.
pub fn balanced(costs: &Costs, misses: &[Miss], under_way: usize) -> usize {
    let mut jobs = 0;
    let is_in_time = |&(kept, &(picks, _)): &(usize, &Miss)| {
        jobs += picks as usize;
        costs.computing(kept, jobs) < costs.pulling(under_way + misses.len() - kept)
    };
    (1..).zip(misses).take_while(is_in_time).count()
}

/// One layer's picks in a [`Handover`].
pub struct CpuShare {
    layout: Handover,
    handover: Region,
    /// For each of its rows, the expert and the pick.
    rows: Vec<(u32, u32)>,
    done: usize,
}

impl CpuShare {
    /// Lists the picks of as many of the misses, from the first, as the handover has room for. The GPU must be idle.
    pub fn new(
        memory: &Memory,
        (layout, handover): (Handover, Region),
        misses: &[Miss],
        picks: &[u32],
    ) -> Result<Self> {
        let (mut flags, mut room) = (vec![0u32; layout.experts as usize], layout.rows);
        for &(count, expert) in misses {
            let Some(rest) = room.checked_sub(count) else { break };
            (flags[expert as usize], room) = (1, rest);
        }
        let mut rows: Vec<_> =
            picks.iter().copied().zip(0..).filter(|&(expert, _)| flags[expert as usize] != 0).collect();
        rows.sort_unstable();
        let listed: Vec<u32> = rows.iter().map(|&(_, pick)| pick).collect();
        for (offset, words) in
            [(Handover::COUNT, &[rows.len() as u32][..]), (Handover::FLAGS, &flags), (layout.picks(), &listed)]
        {
            memory.write(handover, offset as u32 / 4, words)?;
        }
        Ok(Self { layout, handover, rows, done: 0 })
    }

    /// With repeats.
    pub fn experts(&self) -> impl Iterator<Item = u32> {
        self.rows.iter().map(|&(expert, _)| expert)
    }

    pub fn has_work(&self) -> bool {
        self.done < self.rows.len()
    }

    /// Takes about a millisecond. The GPU must have handed over the inputs.
    pub fn compute_some(&mut self, layer: &mut Layer, routed: &Routed, processor: &mut Processor) -> Result<()> {
        let batch = self.rows[self.done..].iter().take(Handover::BATCH as usize);
        let jobs: Vec<_> =
            (0..).zip(batch).map(|(token, &(expert, _))| ExpertJob { token, expert, weight: 1.0 }).collect();
        let (first, values) = (self.done * self.layout.width as usize, jobs.len() * self.layout.width as usize);
        let address = |start: u64, size: usize| {
            let part = self.handover.part(start + (size * first) as u64, (size * values) as u64);
            part.host_address().expect("the verifier keeps a handover pinned")
        };
        // SAFETY: both lie in a live arena, apart and aligned, and no kernel touches them until the last group is staged.
        let (inputs, results) = unsafe {
            (
                std::slice::from_raw_parts(address(self.layout.inputs(), 2) as *const u16, values),
                std::slice::from_raw_parts_mut(address(self.layout.results(), 4) as *mut f32, values),
            )
        };
        let started = Instant::now();
        processor.run_experts(routed, layer.experts, &jobs, inputs, results, &mut || ())?;
        let experts = jobs.chunk_by(|a, b| a.expert == b.expert).count();
        layer.costs.observe_cpu(cpu_work(experts, jobs.len()), started.elapsed().as_secs_f64());
        self.done += jobs.len();
        Ok(())
    }
}
