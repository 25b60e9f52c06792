//! The memory that the plan has for requests, and each request's share of it.

use crate::error::{ApiError, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) const BUSY: ApiError = ApiError::Unavailable("too many large requests are open at once");

pub(crate) struct Budget {
    total: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self { total, used: AtomicUsize::new(0) })
    }

    /// An empty share, for a request whose body has this size.
    pub fn share(self: &Arc<Self>, body_bytes: usize) -> Share {
        Share { budget: self.clone(), bytes: 0, body_bytes }
    }

    /// What is used, and all that there is.
    pub fn load(&self) -> (usize, usize) {
        (self.used.load(Ordering::Relaxed), self.total)
    }

    /// What the largest requests must leave to the others.
    fn reserve(&self) -> usize {
        self.total / 6
    }
}

pub(crate) struct Share {
    budget: Arc<Budget>,
    bytes: usize,
    pub body_bytes: usize,
}

impl Share {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The larger a request is, the more it must leave free. So large ones cannot crowd out a usual one.
    pub fn grow(&mut self, more: usize) -> Result<()> {
        let (Budget { total, used }, reserve) = (&*self.budget, self.budget.reserve());
        let bytes = self.bytes.saturating_add(more);
        if bytes > total - reserve {
            let most = (total - reserve) >> 20;
            return Err(ApiError::TooLarge(format!(
                "the request needs more than the {most} MiB of memory that this plan allows one; send less text, \
                 fewer or smaller attachments, or fewer JSON values"
            )));
        }
        let spare = (8 * self.body_bytes + bytes / 2).min(reserve - reserve / 8);
        let take = |used: usize| Some(used + more).filter(|used| more == 0 || used + spare <= *total);
        used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).map_err(|_| BUSY)?;
        self.bytes = bytes;
        Ok(())
    }

    /// Whether it would still be among the small ones, for which room soon comes.
    pub fn stays_small(&self, more: usize) -> bool {
        self.bytes.saturating_add(more) <= self.budget.reserve() / 2
    }

    /// Moves some of it into a share of its own.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), bytes, body_bytes: 0 }
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        self.budget.used.fetch_sub(freed, Ordering::Relaxed);
        self.bytes -= freed;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // Freed memory counts against the plan until the allocator has returned it.
        if self.bytes > TRIM_BYTES {
            strata_system::trim_heap();
        }
        self.shrink_to(0);
    }
}

/// Less than this is not worth returning to the system.
pub(crate) const TRIM_BYTES: usize = 4 << 20;

/// Text for a client, which keeps its share until it has been written.
pub(crate) struct Held(pub String, #[expect(dead_code, reason = "it is only dropped")] pub Share);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_requests_leave_room_for_a_usual_one() {
        let budget = Budget::new(192 << 20);
        assert!(matches!(budget.share(0).grow(161 << 20), Err(ApiError::TooLarge(_))));
        let mut large: Vec<_> = (0..32).map(|_| budget.share(8 << 20)).collect();
        for share in &mut large {
            while share.grow(64 << 10).is_ok() {}
        }
        let mut usual = budget.share(500_000);
        assert!(usual.grow(12 << 20).is_ok());
        assert!(matches!(large[31].grow(1), Err(ApiError::Unavailable(_))));
        drop((large, usual));
        assert_eq!(budget.load().0, 0);
    }
}
