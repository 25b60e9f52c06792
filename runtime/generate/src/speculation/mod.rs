//! Guesses the next tokens, so that one decode step can confirm several.
//!
//! Each step deals its spare rows to the drafters and answers that promise the most tokens a second in all, by measured
//! acceptance and measured time. A drafter that does not pay is still asked for one token now and then, which is
//! compared with the real one but gets no row. That costs next to nothing, and shows when it has started to pay.

mod costs;
mod lookup;

use crate::{Capacities, Fault, Model, Sampler, Speculation};
use costs::{Acceptance, StepCosts};
use std::time::Duration;

/// The share of decoding time that trials of idle drafters may take.
const TRIAL_SHARE: f64 = 0.015;
/// A draft must promise this much more than plain decoding, since the estimates are noisy.
const MARGIN: f64 = 1.03;
/// After so many steps with guesses one goes without, which shows whether they still pay.
const STEPS_BETWEEN_PLAIN_ONES: u32 = 48;

/// Serves one answer.
pub trait Drafter {
    /// Whether it has a guess at what follows, and if so of which grade. Acceptance is measured for each grade apart.
    fn offer(&mut self, history: &[u32]) -> Option<usize>;

    /// After an offer: the token that follows the history and the guesses so far.
    fn next(
        &mut self,
        model: &mut dyn Model,
        sequence: u32,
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
        sequence: u32,
        sampler: &mut Sampler,
        history: &[u32],
        guesses: &[u32],
    ) -> Result<Option<u32>, Fault> {
        let Some(&token) = guesses.last().or(history.last()) else { return Ok(None) };
        model.draft(sequence, token, guesses.len() as u32)?;
        Ok(sampler.guess(&model.top_k(0), (history.len() + guesses.len()) as u32))
    }
}

/// A kind of drafter, and what all answers have shown of it.
struct Source {
    make: Box<dyn Fn() -> Box<dyn Drafter>>,
    by_grade: Vec<Acceptance>,
    seconds_per_token: f64,
    /// Time that it may still spend on trials.
    credit: f64,
}

/// One answer's drafter, with this step's offer and guesses.
struct Draft {
    drafter: Box<dyn Drafter>,
    grade: Option<usize>,
    guesses: Vec<u32>,
}

/// One answer's drafts, one from each source.
pub(crate) struct Drafts {
    all: Vec<Draft>,
    /// The one that gets rows.
    chosen: Option<usize>,
}

/// An answer in the step that is being made up.
pub(crate) struct Drafting<'a> {
    pub sequence: u32,
    pub history: &'a [u32],
    pub sampler: &'a mut Sampler,
    pub drafts: &'a mut Drafts,
    /// The guesses that it has room for.
    pub most: usize,
}

impl Drafting<'_> {
    /// Its rows: the newest token, and the guesses.
    pub fn tokens(&self) -> Vec<u32> {
        let guesses = self.drafts.chosen.map_or(&[][..], |index| &self.drafts.all[index].guesses);
        self.history.last().into_iter().chain(guesses).copied().collect()
    }

    /// Returns the seconds that each guess took.
    fn draft(&mut self, model: &mut dyn Model, source: usize, count: usize) -> Result<f64, Fault> {
        let (started, Draft { drafter, guesses, .. }) = (model.now(), &mut self.drafts.all[source]);
        while guesses.len() < count {
            let Some(token) = drafter.next(model, self.sequence, self.sampler, self.history, guesses)? else { break };
            guesses.push(token);
        }
        Ok((model.now() - started).as_secs_f64() / guesses.len().max(1) as f64)
    }
}

/// One way of dealing out some of the spare rows.
#[derive(Clone, Default)]
struct Deal {
    /// The answer, the source and the number of guesses.
    shares: Vec<(usize, usize, usize)>,
    /// What the guesses are expected to add, and the time that it takes to make them.
    tokens: f64,
    seconds: f64,
}

pub(crate) struct Speculator {
    sources: Vec<Source>,
    costs: StepCosts,
    rows: usize,
    steps_with_guesses: u32,
}

impl Speculator {
    pub fn new(choice: Speculation, capacities: Capacities) -> Self {
        let rows = capacities.rows as usize;
        let mut speculator = Self { sources: Vec::new(), costs: StepCosts::new(rows), rows, steps_with_guesses: 0 };
        if matches!(choice, Speculation::Auto | Speculation::Lookup) {
            speculator.add(|| Box::new(lookup::Lookup::new()));
        }
        if matches!(choice, Speculation::Auto | Speculation::Draft) && capacities.drafts {
            speculator.add(|| Box::new(DraftBlock));
        }
        speculator
    }

    pub fn add(&mut self, make: impl Fn() -> Box<dyn Drafter> + 'static) {
        self.sources.push(Source { make: Box::new(make), by_grade: Vec::new(), seconds_per_token: 0.0, credit: 0.0 });
    }

    pub fn begin(&self) -> Drafts {
        let draft = |source: &Source| Draft { drafter: (source.make)(), grade: None, guesses: Vec::new() };
        Drafts { all: self.sources.iter().map(draft).collect(), chosen: None }
    }

    /// Fills in the drafts of a step's answers, within the rows that their own tokens leave.
    pub fn guess(&mut self, model: &mut dyn Model, answers: &mut [Drafting]) -> Result<(), Fault> {
        let (plain, has_rows) = (answers.len(), answers.len() < self.rows);
        for Drafting { history, drafts, most, .. } in answers.iter_mut() {
            drafts.chosen = None;
            for (draft, source) in drafts.all.iter_mut().zip(&mut self.sources) {
                draft.guesses.clear();
                draft.grade = if has_rows && *most > 0 { draft.drafter.offer(history) } else { None };
                let grades = source.by_grade.len().max(draft.grade.map_or(0, |grade| grade + 1));
                source.by_grade.resize(grades, Acceptance::default());
            }
        }
        let is_due = self.steps_with_guesses == STEPS_BETWEEN_PLAIN_ONES || !self.costs.is_known();
        let Deal { shares, .. } = if is_due { Deal::default() } else { self.best_deal(answers) };
        self.steps_with_guesses = if shares.is_empty() { 0 } else { self.steps_with_guesses + 1 };
        for (index, answer) in answers.iter_mut().enumerate() {
            for (number, source) in self.sources.iter_mut().enumerate().take(answer.drafts.all.len()) {
                let share = shares.iter().find(|&&(answer, source, _)| (answer, source) == (index, number));
                let is_tried = answer.drafts.all[number].grade.is_some() && source.credit >= 0.0;
                let Some(count) = share.map(|&(.., count)| count).or(is_tried.then_some(1)) else { continue };
                let seconds = answer.draft(model, number, count)?;
                source.seconds_per_token = costs::follow(source.seconds_per_token, seconds);
                match share {
                    Some(_) => answer.drafts.chosen = Some(number),
                    // A first run that was slow must not put off the next trial for long.
                    None => source.credit -= source.seconds_per_token.min(self.costs.seconds(plain)),
                }
            }
        }
        Ok(())
    }

    /// A knapsack: for each number of spare rows, the fastest deal among the answers so far that uses just those.
    fn best_deal(&self, answers: &[Drafting]) -> Deal {
        let plain = answers.len();
        let speed =
            |rows: usize, tokens, seconds| (plain as f64 + tokens) / (self.costs.seconds(plain + rows) + seconds);
        let mut best: Vec<Option<Deal>> = vec![None; self.rows - plain + 1];
        best[0] = Some(Deal::default());
        for (index, answer) in answers.iter().enumerate() {
            for rows in (1..best.len()).rev() {
                for (number, (draft, source)) in answer.drafts.all.iter().zip(&self.sources).enumerate() {
                    let Some(grade) = draft.grade else { continue };
                    for count in 1..=answer.most.min(rows) {
                        let Some(rest) = &best[rows - count] else { continue };
                        let tokens = rest.tokens + source.by_grade[grade].expected_tokens(count) - 1.0;
                        let seconds = rest.seconds + count as f64 * source.seconds_per_token;
                        let is_beaten =
                            |old: &Deal| speed(rows, tokens, seconds) > speed(rows, old.tokens, old.seconds);
                        if best[rows].as_ref().is_none_or(is_beaten) {
                            let shares = rest.shares.iter().copied().chain([(index, number, count)]).collect();
                            best[rows] = Some(Deal { shares, tokens, seconds });
                        }
                    }
                }
            }
        }
        let deals = best.into_iter().enumerate().filter_map(|(rows, deal)| Some((rows, deal?)));
        let rated = deals.map(|(rows, deal)| (speed(rows, deal.tokens, deal.seconds), deal));
        let paying = rated.filter(|(rate, _)| *rate > MARGIN * speed(0, 0.0, 0.0));
        paying.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, deal)| deal).unwrap_or_default()
    }

    /// Takes in the tokens that really followed an answer's drafts.
    pub fn learn(&mut self, drafts: &Drafts, tokens: &[u32]) {
        for (draft, source) in drafts.all.iter().zip(&mut self.sources) {
            let Some(grade) = draft.grade else { continue };
            for (guess, token) in draft.guesses.iter().zip(tokens) {
                source.by_grade[grade].observe(guess == token);
                if guess != token {
                    break;
                }
            }
        }
    }

    pub fn count_step(&mut self, rows: usize, took: Duration) {
        self.costs.observe(rows, took.as_secs_f64());
        for source in &mut self.sources {
            source.credit = (source.credit + TRIAL_SHARE * took.as_secs_f64()).min(0.0);
        }
    }
}
