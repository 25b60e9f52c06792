//! Runs requests, one at a time: resume, read the rest of the prompt, decode.

use crate::answer::Answer;
use crate::cache::{Cache, Mark};
use crate::speculation::Speculator;
use crate::{Capacities, Dialect, Drafter, Error, Fault, Finish, Gauges, Listener, Model, Outcome, Progress, Request};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Up to this many windows read a stretch of prompt sooner than one chunk does.
const WINDOWS_PER_CHUNK: u32 = 3;
/// A message boundary this close to a snapshot is not worth another.
const LEAST_SNAPSHOT_GAIN: u32 = 8;
const GAUGE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Engine<'m> {
    model: &'m mut dyn Model,
    capacities: Capacities,
    dialect: Arc<Dialect>,
    cache: Cache,
    speculator: Speculator,
    gauged: Instant,
}

impl<'m> Engine<'m> {
    pub fn new(model: &'m mut dyn Model, dialect: Arc<Dialect>) -> Self {
        let capacities = model.capacities();
        let speculator = Speculator::new(dialect.options.speculation, capacities.drafts);
        Self { cache: Cache::new(model), model, capacities, dialect, speculator, gauged: Instant::now() }
    }

    /// Adds a source of guesses, which competes with the others on its measured record.
    pub fn add_drafter(&mut self, drafter: Box<dyn Drafter>) {
        self.speculator.add(drafter);
    }

    pub fn dialect(&self) -> &Arc<Dialect> {
        &self.dialect
    }

    pub fn context(&self) -> u32 {
        self.capacities.context
    }

    pub fn gauges(&mut self) -> Gauges {
        self.model.gauges()
    }

    /// After an [`Error::Fault`] the engine must not be used again.
    pub fn run(&mut self, mut request: Request, listener: &mut dyn Listener) -> Result<Outcome, Error> {
        request.check(self.context())?;
        let started = Instant::now();
        let (cached_tokens, matched_tokens) = self.cache.resume(self.model, &request.prompt)?;
        let mut outcome = Outcome {
            finish: Finish::Cancelled,
            prompt_tokens: request.prompt.len() as u32,
            cached_tokens,
            matched_tokens,
            generated_tokens: 0,
            reasoning_tokens: 0,
            drafted_tokens: 0,
            accepted_tokens: 0,
            answered: false,
            prompt_time: Duration::ZERO,
            decode_time: Duration::ZERO,
        };
        let row = self.read_prompt(&request.prompt, std::mem::take(&mut request.boundaries), listener)?;
        outcome.prompt_time = started.elapsed();
        if let Some(row) = row {
            let dialect = self.dialect.clone();
            let mut answer = Answer::new(&dialect, request, self.context());
            outcome.finish = self.decode(&mut answer, row, &mut outcome, listener)?;
            outcome.decode_time = started.elapsed() - outcome.prompt_time;
            (outcome.generated_tokens, outcome.reasoning_tokens) = (answer.generated, answer.reasoned);
            outcome.answered = answer.output.has_answered();
        }
        self.cache.snapshot(self.model, Mark::Turn)?;
        Ok(outcome)
    }

    fn proceed(&mut self, generated: u32, listener: &mut dyn Listener) -> bool {
        if self.gauged.elapsed() >= GAUGE_INTERVAL {
            listener.gauges(self.model.gauges());
            self.gauged = Instant::now();
        }
        listener.proceed(Progress { position: self.model.position(), generated })
    }

    /// Ends with a window, and returns its last row, unless the listener leaves first.
    fn read_prompt(
        &mut self,
        prompt: &[u32],
        mut stops: Vec<u32>,
        listener: &mut dyn Listener,
    ) -> Result<Option<u32>, Fault> {
        let Capacities { chunk, window, context, state_bytes, .. } = self.capacities;
        let (mut position, end) = (self.model.position(), prompt.len() as u32);
        let interval = (context / 16).min(2048);
        let (opening_end, answer_start) = (stops.first().copied(), stops.last().copied());
        let mut previous = position;
        stops.retain(|&stop| {
            let gain = if Some(stop) == answer_start { 1 } else { LEAST_SNAPSHOT_GAIN };
            let useful = state_bytes > 0 && stop >= previous + gain;
            previous = if useful { stop } else { previous };
            useful
        });
        let mut saved = position;
        while self.proceed(0, listener) {
            let stop = stops.iter().copied().find(|&stop| stop > position);
            let left = stop.unwrap_or(end) - position;
            let is_chunk = left > WINDOWS_PER_CHUNK * window;
            let count = if is_chunk { chunk.min(left - u32::from(stop.is_none())) } else { window.min(left) };
            let tokens = &prompt[position as usize..][..count as usize];
            self.cache.claim(self.model, position + count)?;
            if is_chunk {
                self.model.feed(tokens)?
            } else {
                self.model.window(tokens)?
            }
            self.cache.extend(tokens);
            position += count;
            if position == end {
                return Ok(Some(count - 1));
            }
            let mark = match Some(position) {
                here if here == stop && here == opening_end && here != answer_start => Mark::Opening,
                here if here == stop => Mark::Turn,
                _ if state_bytes > 0 && count == chunk && position - saved >= interval => Mark::Interval,
                _ => continue,
            };
            self.cache.snapshot(self.model, mark)?;
            saved = position;
        }
        Ok(None)
    }

    /// Each token is sampled from the model's own logits. A guess only decides whether the next row is usable too.
    fn decode(
        &mut self,
        answer: &mut Answer,
        row: u32,
        outcome: &mut Outcome,
        listener: &mut dyn Listener,
    ) -> Result<Finish, Fault> {
        let mut finish = answer.advance(self.model, row, listener)?;
        self.speculator.begin();
        let mut window = Vec::new();
        loop {
            if let Some(finish) = finish {
                return Ok(finish);
            }
            if !self.proceed(answer.generated, listener) {
                return Ok(Finish::Cancelled);
            }
            let (position, most) = (self.model.position(), self.capacities.window.min(answer.room()));
            self.cache.claim(self.model, position + most)?;
            window.clear();
            window.extend(answer.tokens.last());
            window.extend(self.speculator.guess(self.model, &mut answer.sampler, &answer.tokens, most as usize - 1)?);
            let started = Instant::now();
            self.model.window(&window)?;
            let took = started.elapsed();

            let mut kept = 0;
            while finish.is_none() && window.get(kept).is_some_and(|token| Some(token) == answer.tokens.last()) {
                finish = answer.advance(self.model, kept as u32, listener)?;
                kept += 1;
            }
            self.model.keep(kept as u32);
            self.cache.extend(&window[..kept]);
            self.speculator.learn(&answer.tokens[position as usize + 1..], window.len(), took);
            outcome.drafted_tokens += window.len() as u32 - 1;
            outcome.accepted_tokens += kept as u32 - 1;
        }
    }
}
