//! Passes what the engine says of one answer on to its client, the metrics and the log.

use crate::Server;
use crate::budget::BUSY;
use crate::error::ApiError;
use crate::queue::{STOPPING, Ticket, Update};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;
use strata_generate::{Event, Finish, Listener, Outcome, Prefill, Progress};

const LOGPROB_BYTES: usize = 128;

pub(crate) struct Relay<'a> {
    server: &'a Server,
    ticket: Arc<Ticket>,
    /// Which of the request's answers this is.
    index: usize,
    is_admitted: bool,
    first_token: Option<Instant>,
    progress: Progress,
    /// Log-probabilities have piled up for a client that reads slowly.
    out_of_memory: bool,
}

impl<'a> Relay<'a> {
    pub fn new(server: &'a Server, ticket: Arc<Ticket>, index: usize) -> Self {
        let progress = Progress::default();
        Self { server, ticket, index, is_admitted: false, first_token: None, progress, out_of_memory: false }
    }

    pub fn end(self, outcome: Outcome) {
        if self.is_admitted {
            self.server.metrics.count(&outcome);
            self.server.log.line(describe(self.ticket.route, &outcome));
        }
        // A client that has its answer must find the request gone from the queue.
        let updates = self.ticket.updates.clone();
        drop(self.ticket);
        let _ = updates.send(match outcome.finish {
            Finish::Cancelled => Update::Failed(if self.out_of_memory { BUSY } else { STOPPING }),
            Finish::Failed(cause) => Update::Failed(ApiError::Invalid(cause)),
            Finish::NonFinite(cause) => Update::Failed(ApiError::Failed(cause)),
            _ => Update::Done(self.index, outcome),
        });
    }
}

impl Listener for Relay<'_> {
    fn event(&mut self, event: Event) {
        let mut share = None;
        if let Event::Logprobs { best, .. } = &event {
            let bytes = (1 + best.len()) * LOGPROB_BYTES;
            self.out_of_memory |= share.insert(self.server.budget.share(0)).grow(bytes).is_err();
        }
        let _ = self.ticket.updates.send(Update::Event(self.index, event, share));
    }

    fn prefill(&mut self, prefill: Prefill) {
        let Ticket { route, submitted, updates, is_running, .. } = &*self.ticket;
        if !std::mem::replace(&mut self.is_admitted, true) {
            // If the process is killed from outside, this is its last word.
            self.server.log.line(format!("{route}: starting on a prompt of {} tokens", prefill.total));
            is_running.store(true, Ordering::Relaxed);
        }
        if prefill.processed == prefill.total {
            self.first_token = Some(Instant::now());
            self.server.metrics.first_token(submitted.elapsed());
        }
        if self.index == 0 {
            let _ = updates.send(Update::Prefill(prefill));
        }
    }

    fn proceed(&mut self, progress: Progress) -> bool {
        if std::mem::replace(&mut self.progress, progress) != progress {
            let decoded = f64::from(progress.generated.saturating_sub(1));
            let speed = self.first_token.filter(|_| decoded > 0.0).map(|since| decoded / since.elapsed().as_secs_f64());
            self.server.metrics.progress(progress.position, speed);
        }
        !self.out_of_memory && !self.ticket.updates.is_closed()
    }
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
    if outcome.repaired_calls > 0 {
        line += &format!(", {} of its calls repaired", outcome.repaired_calls);
    }
    line + match &outcome.finish {
        Finish::End if !outcome.answered => "; ended without an answer",
        Finish::End => "; ended",
        Finish::Calls => "; called a tool",
        Finish::Stop(_) => "; reached a stop string",
        Finish::Length => "; cut off",
        Finish::ContextFull => "; cut off at the end of the context",
        Finish::Repetition { period: 1 } => "; stopped for repetition of one token",
        Finish::Repetition { .. } => "; stopped for repetition of a cycle of tokens",
        Finish::Cancelled => "; cancelled",
        Finish::Failed(_) => "; could not follow its schema",
        Finish::NonFinite(cause) => return format!("{route}: failed after {generated_tokens} tokens: {cause}"),
    }
}
