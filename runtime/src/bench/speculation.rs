//! `--speculate`: an answer from the engine, with guesses. With `--acceptance`, how many are right is set beforehand.

use super::line::Speculation;
use super::{DECODE_STEPS, rounded};
use crate::{Result, random_tokens};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use strata_generate::{
    Capacities, ChatFormat, Engine, Event, Fault, Gauges, Listener, Model, Progress, Sampling, Segment,
};
use strata_plan::abi::TopK;

/// Where the context has room. Over fewer, the luck of the guesses moves the result by several per cent.
const TIMED_TOKENS: u32 = 1024;

/// Notes when the answer has warmed up, and with how many tokens.
struct Stopwatch(Option<(Instant, u32)>);

impl Listener for Stopwatch {
    fn event(&mut self, _: Event) {}

    fn proceed(&mut self, progress: Progress) -> bool {
        if progress.generated >= DECODE_STEPS.0 {
            self.0.get_or_insert_with(|| (Instant::now(), progress.generated));
        }
        true
    }
}

/// Continues the stream from `depth`, as for a request.
pub fn speculate(
    model: &mut dyn Model,
    chat_format: &Arc<ChatFormat>,
    depth: u32,
    acceptance: Option<f64>,
) -> Result<Speculation> {
    let mut request = chat_format.completion(random_tokens::tokens(0..depth, model.capacities().vocabulary))?;
    let tokens = (DECODE_STEPS.0 + TIMED_TOKENS).min(model.capacities().context - depth);
    (request.max_tokens, request.ignore_end) = (Some(tokens), true);
    let mut steered;
    let model = match acceptance {
        Some(acceptance) => {
            request.sampling = Sampling { temperature: 0.0, ..Sampling::recommended(&Default::default()) };
            steered = Steered { model, acceptance, best: Vec::new(), guesses: 0 };
            &mut steered
        }
        None => model,
    };
    let (mut engine, mut stopwatch) = (Engine::new(model, chat_format.clone()), Stopwatch(None));
    let outcome = engine.run(request, &mut stopwatch)?;
    outcome.failure().map_or(Ok(()), Err)?;
    let (started, warm) = stopwatch.0.expect("nothing but its limit ends the answer");
    Ok(Speculation {
        speculative_decode: rounded(f64::from(outcome.generated_tokens - warm) / started.elapsed().as_secs_f64(), 1),
        drafted: outcome.drafted_tokens,
        accepted: outcome.accepted_tokens,
        derived_at_acceptance: acceptance,
    })
}

/// Does all of a model's work, but makes the stream's token the best of every row, and of a share of the draft's rows.
struct Steered<'a> {
    model: &'a mut dyn Model,
    acceptance: f64,
    /// For each row.
    best: Vec<u32>,
    guesses: u32,
}

impl Model for Steered<'_> {
    fn decode(&mut self, segments: &[Segment]) -> Result<(), Fault> {
        let vocabulary = self.capacities().vocabulary;
        let following = |segment: &Segment| {
            let first = self.model.position(segment.sequence) + 1;
            random_tokens::tokens(first..first + segment.tokens.len() as u32, vocabulary)
        };
        self.best = segments.iter().flat_map(following).collect();
        self.model.decode(segments)
    }

    fn draft(&mut self, sequence: u32, token: u32, ahead: u32) -> Result<(), Fault> {
        const CHANCES: u32 = 1 << 16;
        let (next, vocabulary) = (self.position(sequence) + ahead + 1, self.capacities().vocabulary);
        self.guesses += 1;
        let draw = random_tokens::tokens(!self.guesses..!self.guesses + 1, CHANCES)[0];
        let is_wrong = f64::from(draw) >= self.acceptance * f64::from(CHANCES);
        self.best = vec![(random_tokens::tokens(next..next + 1, vocabulary)[0] + u32::from(is_wrong)) % vocabulary];
        self.model.draft(sequence, token, ahead)
    }

    fn top_k(&self, row: u32) -> TopK {
        let mut top = self.model.top_k(row);
        (top.tokens[0], top.logits[0]) = (self.best[row as usize], top.logits[0] + 1.0);
        top
    }

    fn capacities(&self) -> Capacities {
        self.model.capacities()
    }

    fn position(&self, sequence: u32) -> u32 {
        self.model.position(sequence)
    }

    fn set_base(&mut self, sequence: u32, base: u32) -> Result<(), Fault> {
        self.model.set_base(sequence, base)
    }

    fn reset(&mut self, sequence: u32) -> Result<(), Fault> {
        self.model.reset(sequence)
    }

    fn steps_per_chunk(&self) -> u32 {
        self.model.steps_per_chunk()
    }

    fn expect(&mut self, tokens: &[u32]) {
        self.model.expect(tokens);
    }

    fn prefill(&mut self, sequence: u32, tokens: &[u32]) -> Result<(), Fault> {
        self.model.prefill(sequence, tokens)
    }

    fn keep(&mut self, sequence: u32, count: u32) {
        self.model.keep(sequence, count);
    }

    fn logits(&mut self, row: u32, out: &mut [f32]) -> Result<(), Fault> {
        self.model.logits(row, out)
    }

    fn kv_bytes(&self, range: Range<u32>) -> u64 {
        self.model.kv_bytes(range)
    }

    fn copy_kv(&mut self, from: Range<u32>, to: u32) -> Result<(), Fault> {
        self.model.copy_kv(from, to)
    }

    fn save_kv(&mut self, range: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.model.save_kv(range, offset)
    }

    fn load_kv(&mut self, range: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.model.load_kv(range, offset)
    }

    fn save_state(&mut self, sequence: u32, offset: u64) -> Result<(), Fault> {
        self.model.save_state(sequence, offset)
    }

    fn resume(&mut self, sequence: u32, tokens: &[u32], offset: u64) -> Result<(), Fault> {
        self.model.resume(sequence, tokens, offset)
    }

    fn gauges(&mut self) -> Gauges {
        self.model.gauges()
    }
}
