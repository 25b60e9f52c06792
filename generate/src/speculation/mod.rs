//! Guesses the next tokens, so that one window can confirm several.
//!
//! Each step takes the drafter and the length that promise the most tokens a second, by measured acceptance and
//! measured time. A drafter that does not pay is still asked for one token now and then, which is compared with the
//! real one but not put in the window. That costs next to nothing, and shows when it has started to pay.

mod costs;
mod lookup;

use crate::{Fault, Model, Sampler, Speculation};
use costs::{Acceptance, WindowCosts};
use std::time::{Duration, Instant};

/// The share of decoding time that trials of idle drafters may take.
const TRIAL_SHARE: f64 = 0.015;
/// A draft must promise this much more than plain decoding, since the estimates are noisy.
const MARGIN: f64 = 1.03;

pub trait Drafter {
    /// A new answer starts, so earlier histories mean nothing.
    fn begin(&mut self) {}

    /// Whether it has a guess at what follows, and if so of which grade. Acceptance is measured for each grade apart.
    fn offer(&mut self, history: &[u32]) -> Option<usize>;

    /// After an offer: the token that follows the history and the guesses so far.
    fn next(
        &mut self,
        model: &mut dyn Model,
        sampler: &mut Sampler,
        history: &[u32],
        guesses: &[u32],
    ) -> Result<Option<u32>, Fault>;
}

/// The plan's draft program.
struct DraftBlock;

impl Drafter for DraftBlock {
    fn offer(&mut self, _history: &[u32]) -> Option<usize> {
        Some(0)
    }

    fn next(
        &mut self,
        model: &mut dyn Model,
        sampler: &mut Sampler,
        history: &[u32],
        guesses: &[u32],
    ) -> Result<Option<u32>, Fault> {
        let Some(&token) = guesses.last().or(history.last()) else { return Ok(None) };
        model.draft(token, guesses.len() as u32)?;
        Ok(sampler.guess(&model.shortlist(0), (history.len() + guesses.len()) as u32))
    }
}

struct Source {
    drafter: Box<dyn Drafter>,
    by_grade: Vec<Acceptance>,
    seconds_per_token: f64,
    /// Time that it may still spend on trials.
    credit: f64,
    /// This step's offer and guesses.
    grade: Option<usize>,
    guesses: Vec<u32>,
}

impl Source {
    fn draft(
        &mut self,
        model: &mut dyn Model,
        sampler: &mut Sampler,
        history: &[u32],
        count: usize,
    ) -> Result<(), Fault> {
        let started = Instant::now();
        while self.guesses.len() < count {
            let Some(token) = self.drafter.next(model, sampler, history, &self.guesses)? else { break };
            self.guesses.push(token);
        }
        let seconds = started.elapsed().as_secs_f64() / self.guesses.len().max(1) as f64;
        self.seconds_per_token = costs::follow(self.seconds_per_token, seconds);
        Ok(())
    }
}

pub(crate) struct Speculator {
    sources: Vec<Source>,
    costs: WindowCosts,
}

impl Speculator {
    pub fn new(choice: Speculation, has_draft_block: bool) -> Self {
        let mut speculator = Self { sources: Vec::new(), costs: WindowCosts::default() };
        if matches!(choice, Speculation::Auto | Speculation::Lookup) {
            speculator.add(Box::new(lookup::Lookup::default()));
        }
        if matches!(choice, Speculation::Auto | Speculation::Draft) && has_draft_block {
            speculator.add(Box::new(DraftBlock));
        }
        speculator
    }

    pub fn add(&mut self, drafter: Box<dyn Drafter>) {
        let (by_grade, guesses) = (Vec::new(), Vec::new());
        self.sources.push(Source { drafter, by_grade, seconds_per_token: 0.0, credit: 0.0, grade: None, guesses });
    }

    pub fn begin(&mut self) {
        self.sources.iter_mut().for_each(|source| source.drafter.begin());
    }

    /// Up to `most` tokens to put in the window after the history's last.
    pub fn guess(
        &mut self,
        model: &mut dyn Model,
        sampler: &mut Sampler,
        history: &[u32],
        most: usize,
    ) -> Result<&[u32], Fault> {
        let (mut best, mut best_speed) = (None, MARGIN / self.costs.seconds(1));
        for (index, source) in self.sources.iter_mut().enumerate() {
            source.guesses.clear();
            source.grade = source.drafter.offer(history).filter(|_| most > 0);
            let Some(grade) = source.grade else { continue };
            source.by_grade.resize(source.by_grade.len().max(grade + 1), Acceptance::default());
            for count in 1..=most {
                let seconds = self.costs.seconds(count + 1) + count as f64 * source.seconds_per_token;
                let speed = source.by_grade[grade].expected_tokens(count) / seconds;
                if speed > best_speed {
                    (best, best_speed) = (Some((index, count)), speed);
                }
            }
        }
        for (index, source) in self.sources.iter_mut().enumerate() {
            match best {
                Some((chosen, count)) if chosen == index => source.draft(model, sampler, history, count)?,
                _ if source.grade.is_some() && source.credit >= 0.0 => {
                    source.draft(model, sampler, history, 1)?;
                    // A first run that was slow must not put off the next trial for long.
                    source.credit -= source.seconds_per_token.min(self.costs.seconds(1));
                }
                _ => {}
            }
        }
        Ok(best.map_or(&[], |(index, _)| &self.sources[index].guesses))
    }

    /// Takes in the tokens that really followed, and the time that a window of `width` took.
    pub fn learn(&mut self, tokens: &[u32], width: usize, took: Duration) {
        self.costs.record(width, took.as_secs_f64());
        for source in &mut self.sources {
            source.credit = (source.credit + TRIAL_SHARE * took.as_secs_f64()).min(0.0);
            let Some(grade) = source.grade else { continue };
            for (guess, token) in source.guesses.iter().zip(tokens) {
                source.by_grade[grade].record(guess == token);
                if guess != token {
                    break;
                }
            }
        }
    }
}
