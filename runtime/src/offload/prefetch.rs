//! Brings the experts that the next layer will probably pick, while the link would otherwise be idle.

use super::copier::Copier;
use super::{Layer, check_picks};
use crate::Result;
use crate::gpu_stream::GpuStream;
use std::time::Instant;
use strata_command::console;

/// A driver that holds copies back until the graph has ended makes the host late in every step, where a pause does so in one.
const MOST_LATE_STEPS: u32 = 4;

#[derive(Default)]
pub struct Prefetcher {
    /// The next layer's predicted picks, and those of them that are missing, the likeliest first.
    pub predicted: Vec<u32>,
    wanted: Vec<u32>,
    /// What was started for the layer that is served next.
    pub started: Vec<u32>,
    /// Where it may still be under way.
    busy: Option<GpuStream>,
    /// When the layer before had all its experts, and whether the CPU computed some.
    served: Option<(Instant, bool)>,
    /// In a row.
    late_steps: u32,
}

impl Prefetcher {
    /// Called when a layer asks for its experts, and waits for those that were started.
    pub(super) fn arrive(&mut self, layer: &mut Layer) -> Result<()> {
        if let Some((served, after_cpu)) = self.served.take() {
            layer.costs.observe_lead(after_cpu, served.elapsed().as_secs_f64());
        }
        self.wait()
    }

    fn wait(&mut self) -> Result<()> {
        self.busy.take().map_or(Ok(()), |gpu_stream| gpu_stream.finish())
    }

    /// Comes before every run, since the last may have been given up half way.
    pub fn settle(&mut self) -> Result<()> {
        self.served = None;
        self.started.clear();
        self.wait()
    }

    /// Comes after a decode step's graph has run, in time or not.
    pub fn count_step(&mut self, was_late: bool) {
        if self.late_steps < MOST_LATE_STEPS {
            self.late_steps = if was_late { self.late_steps + 1 } else { 0 };
            if self.late_steps == MOST_LATE_STEPS {
                console::log("warning: the driver seems to hold copies back, so experts are not prefetched.");
            }
        }
    }

    /// Starts as many of the predicted picks that `next` lacks as can arrive in time, the likeliest first.
    pub(super) fn start(
        &mut self,
        next: &mut Layer,
        copier: &Copier,
        after_cpu: bool,
        link_share: Option<f64>,
    ) -> Result<()> {
        check_picks(next, &self.predicted)?;
        if !next.is_pinned() || self.late_steps == MOST_LATE_STEPS {
            return Ok(());
        }
        self.served = Some((Instant::now(), after_cpu));
        let used = next.picks_per_token as usize;
        self.wanted.clear();
        for expert in (0..used).flat_map(|rank| self.predicted.iter().skip(rank).step_by(used)) {
            if !next.is_on_a_gpu(*expert) && !self.wanted.contains(expert) {
                self.wanted.push(*expert);
            }
        }
        let count = match link_share {
            Some(share) => (share * self.wanted.len() as f64).round() as usize,
            None => next.costs.prefetches(after_cpu),
        };
        let gpu_stream = &copier.prefetching;
        for &expert in self.wanted.iter().take(count) {
            let Some(slot) = next.table.admit(expert, &self.predicted) else { break };
            let transfer = next.item(next.experts, expert).transfer_to(next.item(next.slots, slot));
            self.busy.get_or_insert_with(|| gpu_stream.clone());
            self.started.push(expert);
            // SAFETY: both regions are live. The verifier lets no step touch the slots until their layer is served, and
            // that waits for the copy before any order names the slot.
            unsafe {
                gpu_stream.enter()?.copy(gpu_stream.stream, transfer.expect("a copy to a GPU"), next.expert_bytes)
            }?;
        }
        if !self.started.is_empty() {
            // Windows holds work back until the driver is asked about it.
            gpu_stream.enter()?.is_idle(gpu_stream.stream)?;
        }
        Ok(())
    }
}

/// No copy may outlive the memory.
impl Drop for Prefetcher {
    fn drop(&mut self) {
        _ = self.wait();
    }
}
