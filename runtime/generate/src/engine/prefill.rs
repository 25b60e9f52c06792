//! Admits requests, and reads their prompts a chunk at a time.

use super::decode::Decoding;
use super::{Engine, Listeners, RequestId};
use crate::answer::Answer;
use crate::cache::{SnapshotKind, common_prefix};
use crate::{Capacities, Fault, Outcome, Prefill, Request};
use std::time::Instant;

/// A message boundary this close to a snapshot gets no other.
const LEAST_SNAPSHOT_GAIN: u32 = 8;
/// Reading this many tokens again costs about what it does to cut a chunk in two and take a snapshot.
const LEAST_SHARED_TOKENS: u32 = 64;

pub(super) struct Waiting {
    pub id: RequestId,
    pub request: Request,
    pub deadline: u64,
    /// The tokens of its prompt that the prefix cache lacked when it was last looked up.
    pub uncached: usize,
    /// A request that is reading the same prompt up to this position, and will leave a snapshot there.
    pub follows: Option<(RequestId, u32)>,
}

pub(super) struct Reading {
    pub id: RequestId,
    pub outcome: Outcome,
    pub started: Instant,
    request: Request,
    deadline: u64,
    /// The positions at which snapshots are due, ascending.
    stops: Vec<(u32, SnapshotKind)>,
    last_snapshot: u32,
}

impl Reading {
    fn progress(&self, processed: u32, now: Instant) -> Prefill {
        let Outcome { prompt_tokens: total, cached_tokens: cached, .. } = self.outcome;
        Prefill { total, cached, processed, time: now - self.started }
    }
}

/// Each prompt's last token is read by its own request.
fn shared_tokens(one: &[u32], other: &[u32]) -> u32 {
    common_prefix(&one[..one.len() - 1], &other[..other.len() - 1]) as u32
}

/// Adds a stop, unless there is one just before it or the reading starts there. Returns the one that serves.
fn add_stop(stops: &mut Vec<(u32, SnapshotKind)>, start: u32, position: u32) -> u32 {
    let index = stops.partition_point(|&(stop, _)| stop <= position);
    let previous = stops[..index].last().map_or(start, |&(stop, _)| stop);
    if position < previous + LEAST_SHARED_TOKENS {
        return previous;
    }
    stops.insert(index, (position, SnapshotKind::Turn));
    position
}

impl Engine<'_> {
    /// The prompt to read now, if it is a prompt's turn. A waiting request is admitted only at this point, so that it
    /// finds the snapshots of those before it.
    pub(super) fn next_prompt(
        &mut self,
        can_decode: bool,
        may_admit: bool,
        listeners: &mut dyn Listeners,
    ) -> Result<Option<usize>, Fault> {
        let has_turn = |engine: &Self, uncached: usize| {
            !can_decode || engine.turns.prefers_prefill(uncached <= engine.capacities.chunk as usize)
        };
        let reading = (0..self.reading.len()).min_by_key(|&index| self.reading[index].deadline);
        if let Some(Waiting { request, deadline, uncached, follows, .. }) = self.waiting.first()
            && may_admit
            && reading.is_none_or(|index| *deadline < self.reading[index].deadline)
            && self.cache.has_room_for(request.prompt.len(), request.most_positions(self.capacities.context))
        {
            if !has_turn(self, *uncached) {
                return Ok(None);
            }
            let is_ahead =
                |job: &Reading| follows.is_some_and(|(id, end)| id == job.id && self.cache.position(id) < end);
            if let Some(leader) = self.reading.iter().position(is_ahead) {
                return Ok(Some(leader));
            }
            if self.admit(listeners)? {
                return Ok(Some(self.reading.len() - 1));
            }
        }
        Ok(reading.filter(|&index| {
            let Outcome { prompt_tokens, cached_tokens, .. } = self.reading[index].outcome;
            has_turn(self, (prompt_tokens - cached_tokens) as usize)
        }))
    }

    fn admit(&mut self, listeners: &mut dyn Listeners) -> Result<bool, Fault> {
        let (started, Waiting { id, request, .. }) = (self.model.now(), &self.waiting[0]);
        let most = request.most_positions(self.capacities.context);
        let Some(matched) = self.cache.admit(self.model, *id, &request.prompt, most)? else { return Ok(false) };
        let Waiting { id, request, deadline, .. } = self.waiting.remove(0);
        let cached = self.cache.position(id);
        let outcome = Outcome { cached_tokens: cached, matched_tokens: matched, ..Outcome::cancelled(&request) };
        let stops = self.stops(&request, cached);
        let reading = Reading { id, outcome, started, request, deadline, stops, last_snapshot: cached };
        listeners.of(id).prefill(reading.progress(cached, started));
        self.reading.push(reading);
        Ok(true)
    }

    /// Has the request that will read most of a new one's prompt take a snapshot where the two part.
    pub(super) fn find_leader(&mut self, prompt: &[u32], cached: usize) -> Option<(RequestId, u32)> {
        let shared = self.reading.iter_mut().map(|job| (shared_tokens(&job.request.prompt, prompt), job));
        let ahead = shared.filter(|(end, job)| *end > self.cache.position(job.id));
        let (end, job) =
            ahead.max_by_key(|(end, _)| *end).filter(|(end, _)| *end >= cached as u32 + LEAST_SHARED_TOKENS)?;
        Some((job.id, add_stop(&mut job.stops, self.cache.position(job.id), end)))
    }

    /// At message boundaries, and where the prompts of waiting requests part from this one.
    fn stops(&self, request: &Request, cached: u32) -> Vec<(u32, SnapshotKind)> {
        if self.capacities.state_bytes == 0 {
            return Vec::new();
        }
        let (mut stops, mut previous) = (Vec::new(), cached);
        for (index, &boundary) in request.boundaries.iter().enumerate() {
            let is_last = index + 1 == request.boundaries.len();
            if boundary >= previous + if is_last { 1 } else { LEAST_SNAPSHOT_GAIN } {
                stops.push((boundary, if index == 0 && !is_last { SnapshotKind::Shared } else { SnapshotKind::Turn }));
                previous = boundary;
            }
        }
        for Waiting { request: other, .. } in &self.waiting {
            add_stop(&mut stops, cached, shared_tokens(&request.prompt, &other.prompt));
        }
        stops
    }

    /// Reads the next part of a prompt. The last is a decode step, whose logits give the answer's first token.
    pub(super) fn read(&mut self, index: usize, listeners: &mut dyn Listeners) -> Result<(), Fault> {
        let Capacities { chunk, rows_per_sequence: rows, context, state_bytes, .. } = self.capacities;
        let (started, reading) = (self.model.now(), &mut self.reading[index]);
        let (id, start, end) = (reading.id, self.cache.position(reading.id), reading.outcome.prompt_tokens);
        let stop = reading.stops.iter().copied().find(|&(stop, _)| stop > start && stop < end);
        let left = stop.map_or(end, |(stop, _)| stop) - start;
        let is_chunk = left > self.model.steps_per_chunk() * rows;
        // A step need not end at a stop, since its state serves for any of its tokens.
        let count = if is_chunk { chunk.min(left - u32::from(stop.is_none())) } else { rows.min(end - start) };
        let (tokens, position) = (&reading.request.prompt[start as usize..][..count as usize], start + count);
        self.cache.activate(self.model, &[id])?;
        self.cache.claim(self.model, id, position)?;
        self.model.set_images(&reading.request.images);
        if is_chunk {
            self.model.expect(&reading.request.prompt[position as usize..end.min(position + chunk) as usize]);
            self.model.prefill(self.cache.slot(id), tokens)?
        } else {
            self.model.decode_one(self.cache.slot(id), tokens)?
        }
        self.model.set_images(&[]);
        self.cache.extend(id, tokens);
        listeners.of(id).prefill(reading.progress(position, self.model.now()));

        let is_due = count == chunk && position - reading.last_snapshot >= (context / 16).min(2048);
        let is_passed = |&(stop, _): &(u32, SnapshotKind)| start < stop && stop <= position && stop < end;
        let mut due: Vec<_> = reading.stops.iter().copied().filter(is_passed).collect();
        if state_bytes == 0 && position == end {
            // Without state a snapshot costs nothing, and lets others share the prompt during the answer.
            due.push((position, SnapshotKind::Turn));
        } else if state_bytes > 0 && due.is_empty() && is_due && position < end {
            due.push((position, SnapshotKind::Interval));
        }
        for (position, kind) in due {
            reading.last_snapshot = position;
            self.cache.snapshot(self.model, id, position, kind)?;
        }
        if let Some(Waiting { request, uncached, .. }) = self.waiting.first_mut() {
            *uncached = request.prompt.len() - self.cache.cached(&request.prompt);
        }
        self.turns.count_prefill(count, self.model.now() - started);
        if position == end { self.begin_answer(index, count - 1, listeners) } else { Ok(()) }
    }

    fn begin_answer(&mut self, index: usize, row: u32, listeners: &mut dyn Listeners) -> Result<(), Fault> {
        let Reading { id, mut outcome, started, request, .. } = self.reading.remove(index);
        let now = self.model.now();
        outcome.prompt_time = now - started;
        let mut answer = Answer::new(self.chat_format.clone(), request, self.capacities.context);
        let finish = answer.advance(self.model, row, listeners.of(id))?;
        let is_interruption = self.capacities.sequences == 1 || !self.reading.is_empty();
        let (turn, drafts) = (self.turns.begin_answer(is_interruption), self.speculator.begin());
        let decoding = Decoding { id, outcome, started: now, answer, drafts, turn, granted: 0, finish };
        self.decoding.push(decoding);
        self.end_answers()
    }
}
