//! The bounded queue in front of the engine, and the loop that empties it.

use crate::Server;
use crate::error::{ApiError, Result};
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use strata_generate::{Engine, Error, Event, Finish, Gauges, Listener, Outcome, Progress, Request};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub(crate) const STOPPING: ApiError = ApiError::Unavailable("the server is stopping");

pub(crate) enum Update {
    Event(Event),
    Done(Result<Outcome>),
}

struct Job {
    route: &'static str,
    request: Request,
    /// Unbounded, so that the engine never waits for a client; the context bounds it. Closed when the client has left.
    updates: UnboundedSender<Update>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    running: bool,
    /// Why no more jobs are taken.
    closed: Option<ApiError>,
    aborted: bool,
}

pub(crate) struct Queue {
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
    pub fn submit(&self, route: &'static str, request: Request) -> Result<UnboundedReceiver<Update>> {
        let mut state = self.lock();
        state.closed.clone().map_or(Ok(()), Err)?;
        state.waiting.retain(|job| !job.updates.is_closed());
        if state.waiting.len() + usize::from(state.running) > self.capacity {
            return Err(ApiError::QueueFull);
        }
        let (updates, receiver) = unbounded_channel();
        state.waiting.push_back(Job { route, request, updates });
        self.changed.notify_one();
        Ok(receiver)
    }

    /// Jobs that are running and waiting.
    pub fn load(&self) -> (usize, usize) {
        let state = self.lock();
        (usize::from(state.running), state.waiting.iter().filter(|job| !job.updates.is_closed()).count())
    }

    pub fn health(&self) -> Result<()> {
        self.lock().closed.clone().map_or(Ok(()), Err)
    }

    /// Takes no more jobs, but finishes those that it has.
    pub fn close(&self) {
        self.lock().closed.get_or_insert(STOPPING);
        self.changed.notify_one();
    }

    /// Fails the waiting jobs and stops the running one.
    pub fn abort(&self, cause: ApiError) {
        let mut state = self.lock();
        for job in state.waiting.drain(..) {
            let _ = job.updates.send(Update::Done(Err(cause.clone())));
        }
        (state.closed, state.aborted) = (Some(cause), true);
        self.changed.notify_one();
    }

    fn next(&self) -> Option<Job> {
        let idle = |state: &mut State| {
            state.waiting.retain(|job| !job.updates.is_closed());
            state.waiting.is_empty() && state.closed.is_none()
        };
        let mut state = self.changed.wait_while(self.lock(), idle).unwrap_or_else(PoisonError::into_inner);
        state.running = !state.waiting.is_empty();
        state.waiting.pop_front()
    }
}

struct Relay<'a> {
    server: &'a Server,
    updates: &'a UnboundedSender<Update>,
}

impl Listener for Relay<'_> {
    fn event(&mut self, event: Event) {
        let _ = self.updates.send(Update::Event(event));
    }

    fn proceed(&mut self, progress: Progress) -> bool {
        self.server.metrics.progress(progress);
        !self.updates.is_closed() && !self.server.queue.lock().aborted
    }

    fn gauges(&mut self, gauges: Gauges) {
        self.server.metrics.gauges(gauges);
    }
}

/// Runs jobs until the queue is closed and empty, or the model fails.
pub(crate) fn work(engine: &mut Engine, server: &Server) -> std::result::Result<(), Error> {
    while let Some(Job { route, request, updates }) = server.queue.next() {
        // If the process is killed from outside, this is its last word.
        server.log.line(format!("{route}: starting on a prompt of {} tokens", request.prompt().len()));
        let outcome = match engine.run(request, &mut Relay { server, updates: &updates }) {
            Ok(outcome) => outcome,
            Err(error) => {
                let cause = ApiError::Fault(error.to_string());
                server.queue.abort(cause.clone());
                let _ = updates.send(Update::Done(Err(cause)));
                return Err(error);
            }
        };
        server.metrics.count(&outcome);
        server.log.line(describe(route, &outcome));
        server.queue.lock().running = false;
        let _ = updates.send(Update::Done(match outcome.finish {
            Finish::Cancelled => Err(STOPPING),
            Finish::Failed(cause) => Err(ApiError::Invalid(cause)),
            _ => Ok(outcome),
        }));
        server.metrics.gauges(engine.gauges());
    }
    Ok(())
}

fn describe(route: &str, outcome: &Outcome) -> String {
    let &Outcome { prompt_tokens, cached_tokens, matched_tokens, generated_tokens, .. } = outcome;
    let mut line = format!("{route}: prompt {prompt_tokens}, cached {cached_tokens}");
    if matched_tokens > cached_tokens {
        line += &format!(" (diverged at {matched_tokens})");
    }
    line += &format!(", {:.3} s; generated {generated_tokens}", outcome.prompt_time.as_secs_f64());
    line += &format!(", {:.1} tokens/s", outcome.decode_speed());
    if outcome.drafted_tokens > 0 {
        line += &format!(", {} of {} drafts right", outcome.accepted_tokens, outcome.drafted_tokens);
    }
    line + match outcome.finish {
        Finish::End if !outcome.answered => "; ended without an answer",
        Finish::End => "; ended",
        Finish::Calls => "; called a tool",
        Finish::Stop(_) => "; reached a stop string",
        Finish::Length => "; cut off",
        Finish::Cancelled => "; cancelled",
        Finish::Failed(_) => "; could not follow its schema",
    }
}
