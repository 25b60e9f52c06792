//! Keeps the link busy during one layer of a decode step, from the thread that also computes the CPU's experts.
//!
//! Three things cross it in turn: the rest of this layer's prefetch, this layer's pulls, and the next layer's prefetch.

use super::copier::Copier;
use super::mailbox::HostEnd;
use super::prefetch::Prefetcher;
use crate::Result;
use std::time::{Duration, Instant};

/// From asking the driver for a copy until its first bytes move.
const COPY_LATENCY: Duration = Duration::from_micros(5);

pub struct Link<'a> {
    pub prefetcher: &'a mut Prefetcher,
    copier: &'a Copier,
    mailbox: &'a HostEnd,
    orders: &'a [u32],
    /// How long the pulls take, and once the GPU has its orders, when they should end.
    pulling: Duration,
    pulls_end: Option<Instant>,
    outcome: Result<()>,
}

impl<'a> Link<'a> {
    pub fn new(
        prefetcher: &'a mut Prefetcher,
        copier: &'a Copier,
        (mailbox, orders): (&'a HostEnd, &'a [u32]),
        pulling_seconds: f64,
    ) -> Self {
        let pulling = Duration::from_secs_f64(pulling_seconds);
        Self { prefetcher, copier, mailbox, orders, pulling, pulls_end: None, outcome: Ok(()) }
    }

    /// Starts whatever is due. A failure is kept for [`Self::finish`].
    pub fn poll(&mut self) {
        if self.outcome.is_ok() {
            self.outcome = self.advance();
        }
    }

    fn advance(&mut self) -> Result<()> {
        if self.pulls_end.is_none() && self.prefetcher.has_arrived()? {
            self.mailbox.give_orders(self.orders);
            self.pulls_end = Some(Instant::now() + self.pulling);
        }
        // The pulls are more urgent, and would have to share the link.
        let is_free = |end| Instant::now() + COPY_LATENCY >= end;
        if self.prefetcher.has_copies_to_start() && self.pulls_end.is_some_and(is_free) {
            self.prefetcher.start(&self.copier.prefetching)?;
        }
        Ok(())
    }

    /// Comes when the CPU is done, and returns once all has been started.
    pub fn finish(mut self, used_cpu: bool, has_next_layer: bool) -> Result<()> {
        let computed = Instant::now();
        std::mem::replace(&mut self.outcome, Ok(()))?;
        let pulls_end = loop {
            match self.pulls_end {
                Some(end) if !self.prefetcher.has_copies_to_start() => break end,
                Some(_) => std::hint::spin_loop(),
                None => self.prefetcher.wait()?,
            }
            self.advance()?;
        };
        self.prefetcher.served = has_next_layer.then_some((computed.max(pulls_end), used_cpu && computed > pulls_end));
        Ok(())
    }
}
