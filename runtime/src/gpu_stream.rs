//! A CUDA stream, and waiting for it under `--deadline`.

use crate::driver::{Context, Driver, DriverError, Pinned, Stream};
use crate::{Error, Result};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// A wait spins for this long, which covers any decode step, and then naps between looks.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(100);
/// While the host waits for a flag from a kernel, it asks the driver about the stream this often.
const QUERY_INTERVAL: Duration = Duration::from_micros(100);
/// A longer gap between two looks at a GPU means that the host was paused.
const PAUSE: Duration = Duration::from_millis(100);
/// Shorter waits never look at the GPU's progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(10);

/// How long one kernel may take.
pub struct Deadline {
    limit: Duration,
    /// Reads a word that every kernel changes as it begins.
    progress: OnceLock<Box<dyn Fn() -> u32 + Send + Sync>>,
}

impl Deadline {
    pub fn new(limit: Duration) -> Self {
        Self { limit, progress: OnceLock::new() }
    }

    pub fn follow(&self, progress: impl Fn() -> u32 + Send + Sync + 'static) {
        _ = self.progress.set(Box::new(progress));
    }

    fn start(&self, now: Instant) -> Wait<'_> {
        Wait { deadline: self, last_look: now, stalled: Duration::ZERO, progress: None }
    }
}

struct Wait<'a> {
    deadline: &'a Deadline,
    last_look: Instant,
    /// For how long the host has watched one kernel run.
    stalled: Duration,
    progress: Option<u32>,
}

impl Wait<'_> {
    fn found_busy(&mut self, now: Instant) -> Result<()> {
        let (gap, Deadline { limit, progress }) = (now - std::mem::replace(&mut self.last_look, now), self.deadline);
        self.stalled += if gap < PAUSE { gap } else { Duration::ZERO };
        if self.stalled > PROGRESS_INTERVAL.min(*limit) {
            let progress = progress.get().map(|read| read());
            if std::mem::replace(&mut self.progress, progress) != progress {
                self.stalled = Duration::ZERO;
            }
        }
        if self.stalled <= *limit {
            return Ok(());
        }
        Err(Error::Fault(format!("the GPU was still busy at the deadline of {} s (--deadline)", limit.as_secs_f64())))
    }
}

/// A stream, with all that is needed to use it from any thread.
#[derive(Clone)]
pub struct GpuStream {
    driver: Arc<dyn Driver>,
    pub context: Context,
    pub stream: Stream,
    pub deadline: Arc<Deadline>,
}

impl GpuStream {
    /// The first stream on a card.
    pub fn open(driver: Arc<dyn Driver>, ordinal: u32, deadline: Arc<Deadline>) -> Result<Self, DriverError> {
        let context = driver.context(ordinal)?;
        driver.make_current(context)?;
        Ok(Self { context, stream: driver.create_stream()?, driver, deadline })
    }

    /// Makes the stream's context current.
    pub fn enter(&self) -> Result<&dyn Driver, DriverError> {
        self.driver.make_current(self.context)?;
        Ok(&*self.driver)
    }

    /// A new stream in the same context.
    pub fn sibling(&self) -> Result<Self> {
        Ok(Self { stream: self.enter()?.create_stream()?, ..self.clone() })
    }

    /// Pinned memory for copies to pass through.
    pub fn allocate_staging(&self, bytes: u64) -> Result<Pinned> {
        self.enter()?.allocate_pinned(bytes).map_err(|cause| {
            Error::Unfit(format!(
                "cannot pin {bytes} bytes for copies to the GPU: {cause}; close other programs that use it"
            ))
        })
    }

    /// Polls, since a blocking wait could not give up on a kernel that never ends.
    pub fn finish(&self) -> Result<()> {
        let (driver, start) = (self.enter()?, Instant::now());
        let mut wait = self.deadline.start(start);
        while !driver.is_idle(self.stream)? {
            let now = Instant::now();
            wait.found_busy(now)?;
            if now - start > SPIN { std::thread::sleep(NAP) } else { std::hint::spin_loop() }
        }
        Ok(())
    }

    /// Spins until a kernel has made `condition` true. False if the stream runs dry without that.
    pub fn runs_until(&self, condition: impl Fn() -> bool) -> Result<bool> {
        let mut wait = self.deadline.start(Instant::now());
        while !condition() {
            // Asking also brings errors to light, and on Windows it is what submits the work.
            if wait.last_look.elapsed() > QUERY_INTERVAL {
                if self.enter()?.is_idle(self.stream)? {
                    return Ok(condition());
                }
                wait.found_busy(Instant::now())?;
            }
            std::hint::spin_loop();
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    /// Looks at a GPU after each gap, in milliseconds. Gives the look at which a deadline of 1 s passes.
    fn overdue_at(gaps: impl Iterator<Item = u64>, looks_per_kernel: u32) -> Option<usize> {
        let (deadline, looks) = (Deadline::new(Duration::from_secs(1)), AtomicU32::new(0));
        deadline.follow(move || looks.fetch_add(1, Relaxed) / looks_per_kernel);
        let mut now = Instant::now();
        let mut wait = deadline.start(now);
        gaps.map(Duration::from_millis).position(|gap| {
            now += gap;
            wait.found_busy(now).is_err()
        })
    }

    #[test]
    fn a_hung_kernel_is_overdue_and_neither_a_pause_nor_a_long_run_of_kernels_is() {
        let steady = || std::iter::repeat_n(20, 1000);
        assert_eq!(overdue_at(steady(), u32::MAX), Some(51));
        assert_eq!(overdue_at([20, 90_000, 3_600_000].into_iter().chain(steady()), u32::MAX), Some(53));
        assert_eq!(overdue_at(steady(), 40), None);
    }
}
