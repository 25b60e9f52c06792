//! Brings the experts that the next layer will probably pick, while the link would otherwise be idle.

use super::costs::Split;
use super::{Layer, check_picks};
use crate::Result;
use crate::gpu_stream::GpuStream;
use crate::memory::Region;
use std::time::{Duration, Instant};
use strata_command::console;

/// A driver that holds copies back until the graph has ended makes the host late in every step, where a pause does so in one.
const MOST_LATE_STEPS: u32 = 4;

#[derive(Default)]
pub struct Prefetcher {
    /// The next layer's predicted picks, and those of them that are missing, the likeliest first.
    pub predicted: Vec<u32>,
    wanted: Vec<u32>,
    /// What was chosen for the layer that is served next.
    pub chosen: Vec<u32>,
    /// Its copies that are yet to start, and how long they will take.
    copies: Vec<(Region, Region)>,
    seconds: f64,
    /// Where copies may still be under way, and when they should end.
    busy: Option<(GpuStream, Instant)>,
    /// When the link and the CPU were done with the layer before, and whether the CPU was last.
    pub served: Option<(Instant, bool)>,
    /// In a row.
    late_steps: u32,
}

impl Prefetcher {
    /// Called when a layer asks for its experts. Gives the seconds for which the link is expected to be busy yet.
    pub(super) fn arrive(&mut self, layer: &mut Layer) -> Result<f64> {
        if let Some((served, after_cpu)) = self.served.take() {
            layer.costs.observe_lead(after_cpu, served.elapsed().as_secs_f64());
        }
        self.has_arrived()?;
        Ok(self.busy.as_ref().map_or(0.0, |(_, end)| end.saturating_duration_since(Instant::now()).as_secs_f64()))
    }

    pub fn has_arrived(&mut self) -> Result<bool> {
        if let Some((gpu_stream, _)) = &self.busy
            && gpu_stream.enter()?.is_idle(gpu_stream.stream)?
        {
            self.busy = None;
        }
        Ok(self.busy.is_none())
    }

    pub fn wait(&mut self) -> Result<()> {
        self.busy.take().map_or(Ok(()), |(gpu_stream, _)| gpu_stream.finish())
    }

    /// Comes before every run, since the last may have been given up half way.
    pub fn settle(&mut self) -> Result<()> {
        self.served = None;
        self.chosen.clear();
        self.copies.clear();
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

    /// Lists the predicted picks that `next` lacks, and gives what they take of the link before the present layer ends.
    pub(super) fn find_misses(&mut self, next: &Layer) -> Result<f64> {
        check_picks(next, &self.predicted)?;
        self.wanted.clear();
        if self.late_steps == MOST_LATE_STEPS {
            return Ok(0.0);
        }
        let used = next.picks_per_token as usize;
        for expert in (0..used).flat_map(|rank| self.predicted.iter().skip(rank).step_by(used)) {
            if next.table.is_pinned(*expert) && !next.is_on_a_gpu(*expert) && !self.wanted.contains(expert) {
                self.wanted.push(*expert);
            }
        }
        Ok(next.costs.needs(self.wanted.len()))
    }

    /// Gives slots to as many of those as are worth bringing.
    pub(super) fn choose(&mut self, next: &mut Layer, split: &Split, link_share: Option<f64>) {
        let count = match link_share {
            Some(share) => (share * self.wanted.len() as f64).round() as usize,
            None => next.costs.prefetches(split).min(self.wanted.len()),
        };
        for &expert in &self.wanted[..count] {
            let Some(slot) = next.table.admit(expert, &self.predicted) else { break };
            self.chosen.push(expert);
            self.copies.push((next.item(next.experts, expert), next.item(next.slots, slot)));
        }
        self.seconds = next.costs.prefetching(self.copies.len());
    }

    pub fn has_copies_to_start(&self) -> bool {
        !self.copies.is_empty()
    }

    pub fn start(&mut self, gpu_stream: &GpuStream) -> Result<()> {
        self.busy = Some((gpu_stream.clone(), Instant::now() + Duration::from_secs_f64(self.seconds)));
        let driver = gpu_stream.enter()?;
        for (from, to) in self.copies.drain(..) {
            // SAFETY: both regions are live. The verifier lets no step touch the slots until their layer is served, and
            // that waits for the copy before any order names the slot.
            unsafe { driver.copy(gpu_stream.stream, from.transfer_to(to).expect("a copy to a GPU"), from.bytes()) }?;
        }
        // Windows holds work back until the driver is asked about it.
        driver.is_idle(gpu_stream.stream)?;
        Ok(())
    }
}

/// No copy may outlive the memory.
impl Drop for Prefetcher {
    fn drop(&mut self) {
        _ = self.wait();
    }
}
