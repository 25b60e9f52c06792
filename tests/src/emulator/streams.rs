//! Work that waits in streams. It runs as late as CUDA's rules allow: only when the host asks after its own stream, or
//! after one that waits for it. So a missing wait, on the host or between streams, always shows.

use super::machine::{Kernel, Machine, Part};
use std::collections::VecDeque;
use std::sync::Arc;
use strata_plan::abi::KernelParameters;
use strata_run::driver::LaunchConfig;

/// Every address is a host address by now.
#[derive(Clone)]
pub enum Work {
    Launch {
        kernel: Arc<Kernel>,
        config: LaunchConfig,
        parameters: Arc<KernelParameters>,
    },
    Copy {
        from: usize,
        to: usize,
        bytes: usize,
    },
    Fill {
        address: usize,
        bytes: usize,
        value: u8,
    },
    Wait(Point),
    Fail(String),
    Hang,
    /// The stream goes on without the host, until it has run this kernel or has run dry.
    Pause {
        until: String,
    },
}

/// The moment when a stream has done this many pieces of work.
#[derive(Clone, Copy)]
pub struct Point {
    pub stream: usize,
    pub done: usize,
}

#[derive(Default)]
pub struct Queue {
    pub context: usize,
    pub capture: Option<Vec<Work>>,
    pending: VecDeque<Work>,
    done: usize,
}

impl Queue {
    pub fn new(context: usize) -> Self {
        Self { context, ..Self::default() }
    }

    pub fn push(&mut self, work: Work) {
        match &mut self.capture {
            Some(graph) => graph.push(work),
            None => self.pending.push_back(work),
        }
    }

    pub fn issued(&self) -> usize {
        self.done + self.pending.len()
    }
}

/// Returns whether the point was reached, which it is not if something hangs or waits for the host.
pub fn run_until(queues: &mut [Queue], point: Point) -> Result<bool, String> {
    let mut paused_until = None;
    while queues[point.stream].done < point.done {
        match queues[point.stream].pending[0].clone() {
            Work::Launch { kernel, config, parameters } => {
                // SAFETY: the driver checked the block and every address, and its caller keeps the memory valid.
                match unsafe { Machine::lock()?.launch(&kernel, &config, &parameters, Part::Whole) } {
                    Err(cause) if cause.starts_with("CUDA_ERROR_NOT_READY") && paused_until.is_some() => continue,
                    Err(cause) if cause.starts_with("CUDA_ERROR_NOT_READY") => return Ok(false),
                    outcome => outcome?,
                }
                paused_until.take_if(|name| *name == kernel.name);
            }
            // SAFETY: the driver checked the ends on a device, and its caller vouches for those on the host.
            Work::Copy { from, to, bytes } => unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) },
            // SAFETY: the driver checked the range.
            Work::Fill { address, bytes, value } => unsafe { std::ptr::write_bytes(address as *mut u8, value, bytes) },
            Work::Wait(other) if run_until(queues, other)? => {}
            Work::Wait(_) | Work::Hang => return Ok(false),
            Work::Pause { until } => paused_until = Some(until),
            Work::Fail(cause) => return Err(cause),
        }
        queues[point.stream].pending.pop_front();
        queues[point.stream].done += 1;
    }
    Ok(true)
}
