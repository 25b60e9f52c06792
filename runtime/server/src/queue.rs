//! The bounded queue between the HTTP threads and the engine.

use crate::budget::Share;
use crate::error::{ApiError, Result};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use strata_generate::{Event, Outcome, Prefill, Request};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub(crate) const STOPPING: ApiError = ApiError::Unavailable("the server is stopping");

/// A number says which of a request's answers it is about.
pub(crate) enum Update {
    Prefill(Prefill),
    /// With the memory for it, if it is one that takes much.
    Event(usize, Event, #[expect(dead_code, reason = "it is only dropped")] Option<Share>),
    Done(usize, Outcome),
    /// Ends all answers.
    Failed(ApiError),
}

/// Stands for a client's request, from the queue until its last answer has ended.
pub(crate) struct Ticket {
    pub route: &'static str,
    pub submitted: Instant,
    /// Unbounded, so that the engine never waits for a client; the context bounds it. Closed when the client has left.
    pub updates: UnboundedSender<Update>,
    pub is_running: AtomicBool,
    /// For its prompt, tools and grammars, which the engine may hold for a step longer than the client stays.
    _share: Share,
}

pub(crate) struct Job {
    pub ticket: Arc<Ticket>,
    /// One for each answer.
    pub requests: Vec<Request>,
}

#[derive(Default)]
struct State {
    /// Those that the engine has yet to take.
    jobs: Vec<Job>,
    tickets: Vec<Weak<Ticket>>,
    /// Why no more jobs are taken.
    closed: Option<ApiError>,
    aborted: bool,
}

impl State {
    fn forget_abandoned(&mut self) {
        self.jobs.retain(|job| !job.ticket.updates.is_closed());
        self.tickets.retain(|ticket| ticket.strong_count() > 0);
    }

    fn load(&self) -> (usize, usize) {
        let tickets = self.tickets.iter().filter_map(Weak::upgrade);
        tickets.fold((0, 0), |(running, waiting), ticket| match ticket.is_running.load(Ordering::Relaxed) {
            true => (running + 1, waiting),
            false => (running, waiting + usize::from(!ticket.updates.is_closed())),
        })
    }

    fn fail_all(&mut self, cause: &ApiError) {
        for ticket in self.tickets.drain(..).filter_map(|ticket| ticket.upgrade()) {
            let _ = ticket.updates.send(Update::Failed(cause.clone()));
        }
        self.jobs.clear();
    }
}

/// What ended a [wait](Queue::wait).
#[derive(PartialEq, Eq)]
pub(crate) enum Wake {
    Job,
    Timeout,
    Closed,
}

pub(crate) struct Queue {
    /// The most requests that may be open, running or waiting.
    capacity: usize,
    state: Mutex<State>,
    changed: Condvar,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, state: Mutex::default(), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Dropping the receiver cancels the job.
    pub fn submit(
        &self,
        route: &'static str,
        requests: Vec<Request>,
        share: Share,
    ) -> Result<UnboundedReceiver<Update>> {
        let mut state = self.lock();
        state.closed.clone().map_or(Ok(()), Err)?;
        state.forget_abandoned();
        let (running, waiting) = state.load();
        if running + waiting >= self.capacity {
            return Err(ApiError::QueueFull);
        }
        let (updates, receiver) = unbounded_channel();
        let ticket = Ticket { route, submitted: Instant::now(), updates, is_running: false.into(), _share: share };
        let ticket = Arc::new(ticket);
        state.tickets.push(Arc::downgrade(&ticket));
        state.jobs.push(Job { ticket, requests });
        self.changed.notify_one();
        Ok(receiver)
    }

    /// Frees the memory of jobs whose clients have left.
    pub fn forget_abandoned(&self) {
        self.lock().forget_abandoned();
    }

    /// Requests that are running and waiting.
    pub fn load(&self) -> (usize, usize) {
        self.lock().load()
    }

    pub fn health(&self) -> Result<()> {
        self.lock().closed.clone().map_or(Ok(()), Err)
    }

    /// Takes no more jobs, but finishes those that it has.
    pub fn close(&self) {
        self.lock().closed.get_or_insert(STOPPING);
        self.changed.notify_one();
    }

    /// Fails every open request, and stays open for more.
    pub fn fail_all(&self, cause: &ApiError) {
        self.lock().fail_all(cause);
    }

    /// Fails every open request, and has the engine stop.
    pub fn abort(&self, cause: ApiError) {
        let mut state = self.lock();
        state.fail_all(&cause);
        (state.closed, state.aborted) = (Some(cause), true);
        self.changed.notify_one();
    }

    /// The new jobs, or `None` if the engine is to stop.
    pub fn take(&self) -> Option<Vec<Job>> {
        let mut state = self.lock();
        (!state.aborted).then(|| std::mem::take(&mut state.jobs))
    }

    /// For an engine that has nothing to do.
    pub fn wait(&self, limit: Option<Duration>) -> Wake {
        let idle = |state: &mut State| {
            state.forget_abandoned();
            state.jobs.is_empty() && state.closed.is_none()
        };
        let state = match limit {
            Some(limit) => {
                self.changed.wait_timeout_while(self.lock(), limit, idle).unwrap_or_else(PoisonError::into_inner).0
            }
            None => self.changed.wait_while(self.lock(), idle).unwrap_or_else(PoisonError::into_inner),
        };
        match state.closed {
            _ if !state.jobs.is_empty() => Wake::Job,
            Some(_) => Wake::Closed,
            None => Wake::Timeout,
        }
    }
}
