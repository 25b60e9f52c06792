//! Brings the experts that the next layer will probably pick, while the link would otherwise be idle.

use super::copier::Copier;
use super::{Layer, check_picks};
use crate::Result;
use crate::gpu_stream::GpuStream;
use std::time::{Duration, Instant};
use strata_command::console;

/// Far more than any copy takes, and well within what a kernel waits for the host.
const PATIENCE: Duration = Duration::from_millis(100);
/// A driver that holds copies back until the graph has ended does so every time.
const MOST_STALLS: u32 = 3;

#[derive(Default)]
pub struct Prefetcher {
    /// The next layer's predicted picks, and those of them that are missing, the likeliest first.
    pub predicted: Vec<u32>,
    wanted: Vec<u32>,
    /// What was started for the layer that is served next.
    pub started: Vec<u32>,
    /// Where it may still be under way.
    busy: Option<GpuStream>,
    /// When the layer before had all its experts.
    served: Option<Instant>,
    stalls: u32,
}

impl Prefetcher {
    /// Called when a layer asks for its experts. False if their copies are stuck, so that no slot may be filled.
    pub fn arrive(&mut self, layer: &mut Layer) -> Result<bool> {
        let asked = Instant::now();
        if let Some(served) = self.served.take() {
            layer.costs.observe_lead(asked.saturating_duration_since(served).as_secs_f64());
        }
        let Some(gpu_stream) = self.busy.as_ref().filter(|_| !self.started.is_empty()) else { return Ok(true) };
        loop {
            // Read ahead of the look at the stream, so that a pause of this process is no stall.
            let is_overdue = asked.elapsed() > PATIENCE;
            if gpu_stream.enter()?.is_idle(gpu_stream.stream)? {
                (self.busy, self.stalls) = (None, 0);
                return Ok(true);
            }
            if is_overdue {
                break;
            }
        }
        self.started.drain(..).for_each(|expert| layer.table.evict(expert));
        self.stalls += 1;
        if self.stalls == MOST_STALLS {
            console::log("warning: the driver holds copies back while a step runs, so experts are not prefetched.");
        }
        Ok(false)
    }

    /// Waits for every copy. No kernel may be waiting for the host.
    pub fn settle(&mut self) -> Result<()> {
        self.started.clear();
        self.served = None;
        self.busy.take().map_or(Ok(()), |gpu_stream| gpu_stream.finish())
    }

    /// Finds what `next` lacks of the predicted picks. Gives the seconds of copying that do not fit before it asks.
    pub fn choose(&mut self, next: &Layer) -> Result<f64> {
        check_picks(next, &self.predicted)?;
        self.wanted.clear();
        if !next.is_pinned() || self.busy.is_some() || self.stalls >= MOST_STALLS {
            return Ok(0.0);
        }
        let used = next.picks_per_token as usize;
        for expert in (0..used).flat_map(|rank| self.predicted.iter().skip(rank).step_by(used)) {
            if !next.is_on_a_gpu(*expert) && !self.wanted.contains(expert) {
                self.wanted.push(*expert);
            }
        }
        Ok(next.costs.excess_seconds(self.wanted.len()))
    }

    /// Starts as many of the chosen as can arrive in time. `idle` is how long the link has before this layer is done.
    pub fn start(&mut self, next: &mut Layer, copier: &Copier, idle: f64, link_share: Option<f64>) -> Result<()> {
        let count = match link_share {
            Some(share) => (share * self.wanted.len() as f64).round() as usize,
            None => next.costs.prefetches(idle),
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

    pub fn served(&mut self, when: Instant) {
        self.served = Some(when);
    }
}

/// No copy may outlive the memory.
impl Drop for Prefetcher {
    fn drop(&mut self) {
        _ = self.settle();
    }
}
