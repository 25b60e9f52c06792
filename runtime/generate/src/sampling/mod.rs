//! Chooses a token from a row of logits.
//!
//! The order is mask, bias and penalties, temperature, top-k, top-p, min-p. The draw is a Gumbel race between the best
//! survivors and one entry for all the rest, with noise that depends on the seed, the position and the token alone.
//! So speculation cannot change a choice, and a draft that races with the same noise usually picks the same winner.

use crate::{Error, Fault, Model};
use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use strata_plan::SamplingDefaults;
use strata_plan::abi::{TOP_K, TopK};

#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// The three penalties count the answer's tokens, not the prompt's.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    /// They count only so many of its last tokens.
    pub penalty_window: usize,
    pub bias: HashMap<u32, f32>,
    pub seed: u64,
}

impl Sampling {
    /// The publisher's settings, neutral ones where there are none, and a fresh seed.
    pub fn recommended(defaults: &SamplingDefaults) -> Self {
        Self {
            temperature: defaults.temperature.unwrap_or(1.0),
            top_k: defaults.top_k.unwrap_or(0),
            top_p: defaults.top_p.unwrap_or(1.0),
            min_p: defaults.min_p.unwrap_or(0.0),
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            penalty_window: usize::MAX,
            bias: HashMap::new(),
            seed: Self::random_seed(),
        }
    }

    pub fn random_seed() -> u64 {
        RandomState::new().hash_one(0)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let settings = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("presence_penalty", self.presence_penalty, -100.0, 100.0),
            ("frequency_penalty", self.frequency_penalty, -100.0, 100.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
        ];
        let biases = self.bias.values().map(|&bias| ("a logit_bias", bias, -100.0, 100.0));
        match settings.into_iter().chain(biases).find(|(_, value, least, most)| !(least..=most).contains(&value)) {
            Some((name, value, least, most)) => {
                Err(Error::Usage(format!("{name} is {value}, and must be between {least} and {most}")))
            }
            None => Ok(()),
        }
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature < 1e-5 || self.top_k == 1
    }

    pub fn penalises(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 || self.repetition_penalty != 1.0
    }

    fn can_raise_a_logit(&self) -> bool {
        self.presence_penalty < 0.0
            || self.frequency_penalty < 0.0
            || self.repetition_penalty < 1.0
            || self.bias.values().any(|&bias| bias > 0.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    fn best_first(a: &Self, b: &Self) -> Ordering {
        b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
    }
}

/// Says which tokens may come next.
pub(crate) type Allowed<'a> = Option<&'a dyn Fn(u32) -> bool>;

/// Noise keys that no token has.
const REST: u32 = u32::MAX;
const WITHIN_REST: u32 = u32::MAX - 1;

thread_local! {
    /// A whole row takes megabytes, so the samplers of all answers borrow the same buffers for it.
    static ROW_BUFFERS: Cell<(Vec<f32>, Vec<Candidate>)> = Cell::default();
}

pub struct Sampler {
    settings: Sampling,
    counts: HashMap<u32, u32>,
    counted: VecDeque<u32>,
    candidates: Vec<Candidate>,
    row: Vec<f32>,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        Self { settings, counts: HashMap::new(), counted: VecDeque::new(), candidates: Vec::new(), row: Vec::new() }
    }

    /// Chooses the token at `position` from a row of the last decode step, and counts it for the penalties.
    pub fn sample(&mut self, model: &mut dyn Model, row: u32, position: u32) -> Result<u32, Fault> {
        if !model.top_k(row).log_sum_exp.is_finite() {
            return Err(Fault::new(non_finite(position)));
        }
        let choice = self.choose(model, row, position, None)?.map(|choice| choice.token);
        choice.ok_or_else(|| Fault::new(format!("no token is possible at position {position}")))
    }

    /// As [`Self::sample`] for a finite row, with the model's own logit for the token. `None` if no token is allowed.
    pub(crate) fn choose(
        &mut self,
        model: &mut dyn Model,
        row: u32,
        position: u32,
        allowed: Allowed,
    ) -> Result<Option<Candidate>, Fault> {
        let top = model.top_k(row);
        let choice = match self.draw_from_top_k(&top, position, allowed) {
            Some(token) => entries(&top).find(|entry| entry.token == token),
            None => {
                (self.row, self.candidates) = ROW_BUFFERS.take();
                self.row.resize(model.capacities().vocabulary as usize, 0.0);
                model.logits(row, &mut self.row)?;
                let token = self.draw_from_row(position, allowed);
                let choice = token.map(|token| Candidate { token, logit: self.row[token as usize] });
                ROW_BUFFERS.set((std::mem::take(&mut self.row), std::mem::take(&mut self.candidates)));
                choice
            }
        };
        if let Some(choice) = choice.filter(|_| self.settings.penalises()) {
            self.count(choice.token);
        }
        Ok(choice)
    }

    fn count(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
        self.counted.push_back(token);
        if self.counted.len() > self.settings.penalty_window
            && let Some(Entry::Occupied(mut oldest)) = self.counted.pop_front().map(|token| self.counts.entry(token))
        {
            *oldest.get_mut() -= 1;
            if *oldest.get() == 0 {
                oldest.remove();
            }
        }
    }

    /// What [`Self::choose`] would pick if a draft's top k were the whole truth.
    pub(crate) fn guess(&mut self, top: &TopK, position: u32) -> Option<u32> {
        if !top.log_sum_exp.is_finite() {
            return None;
        }
        self.load_top_k(top, None);
        self.draw(position)
    }

    fn adjusted(&self, Candidate { token, mut logit }: Candidate) -> Candidate {
        let settings = &self.settings;
        if let Some(&count) = self.counts.get(&token) {
            logit = if logit > 0.0 { logit / settings.repetition_penalty } else { logit * settings.repetition_penalty };
            logit -= settings.presence_penalty + settings.frequency_penalty * count as f32;
        }
        Candidate { token, logit: (logit + settings.bias.get(&token).unwrap_or(&0.0)).clamp(f32::MIN, f32::MAX) }
    }

    fn load_top_k(&mut self, top: &TopK, allowed: Allowed) {
        self.candidates.clear();
        for entry in entries(top).filter(|entry| allowed.is_none_or(|allowed| allowed(entry.token))) {
            self.candidates.push(self.adjusted(entry));
        }
        self.candidates.sort_unstable_by(Candidate::best_first);
    }

    /// `None` if tokens that are not among the top k could change the outcome.
    fn draw_from_top_k(&mut self, top: &TopK, position: u32, allowed: Allowed) -> Option<u32> {
        if self.settings.can_raise_a_logit() {
            return None;
        }
        self.load_top_k(top, allowed);
        let last = TOP_K - 1;
        let floor = Candidate { token: top.tokens[last], logit: top.logits[last] };
        // Every unlisted token ranks below the floor, so these are the true leaders.
        let known = self.candidates.partition_point(|candidate| Candidate::best_first(candidate, &floor).is_le());
        self.candidates.truncate(known);
        let best = self.candidates.first()?.logit;

        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let floor_is_cut = weight(floor.logit, best, temperature) < f64::from(min_p);
        if self.settings.is_greedy() || (1..=known).contains(&(top_k as usize)) || (floor_is_cut && top_p >= 1.0) {
            return self.draw(position);
        }
        // The device's sum is the normaliser only of the unchanged distribution.
        let unchanged = allowed.is_none() && self.counts.is_empty() && self.settings.bias.is_empty();
        if !unchanged || temperature != 1.0 || top_k != 0 {
            return None;
        }
        let total = weight(top.log_sum_exp, best, 1.0);
        let rest = if self.cut(total) {
            0.0
        } else if top_p >= 1.0 && min_p == 0.0 {
            total - mass(&self.candidates, best, 1.0)
        } else {
            return None;
        };
        self.race(position, rest)
    }

    fn draw_from_row(&mut self, position: u32, allowed: Allowed) -> Option<u32> {
        self.candidates.clear();
        self.candidates.extend((0..).zip(&self.row).map(|(token, &logit)| Candidate { token, logit }));
        for &token in self.counts.keys().chain(self.settings.bias.keys()) {
            if let Some(&logit) = self.row.get(token as usize) {
                self.candidates[token as usize] = self.adjusted(Candidate { token, logit });
            }
        }
        if let Some(allowed) = allowed {
            self.candidates.retain(|candidate| allowed(candidate.token));
        }
        self.draw(position)
    }

    /// Draws from the candidates, taking them for all that there are.
    fn draw(&mut self, position: u32) -> Option<u32> {
        let best = self.candidates.iter().copied().min_by(Candidate::best_first)?;
        if self.settings.is_greedy() {
            return Some(best.token);
        }
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        if (1..self.candidates.len()).contains(&(top_k as usize)) {
            self.candidates.select_nth_unstable_by(top_k as usize, Candidate::best_first);
            self.candidates.truncate(top_k as usize);
        }
        if top_p < 1.0 {
            let total = mass(&self.candidates, best.logit, temperature);
            // Tokens this light cannot reach the nucleus even together, and need not be sorted.
            let negligible = total * f64::from(1.0 - top_p) / self.candidates.len() as f64;
            self.drop_lighter_than(negligible, best.logit);
            self.candidates.sort_unstable_by(Candidate::best_first);
            self.cut(total);
        } else {
            self.drop_lighter_than(f64::from(min_p), best.logit);
        }
        let leaders = self.candidates.len().min(TOP_K);
        if leaders < self.candidates.len() {
            self.candidates.select_nth_unstable_by(leaders, Candidate::best_first);
        }
        self.candidates[..leaders].sort_unstable_by(Candidate::best_first);
        let rest = mass(&self.candidates[leaders..], best.logit, temperature);
        self.race(position, rest).or_else(|| {
            let mut left = rest * uniform(self.settings.seed, position, WITHIN_REST);
            let others = &mut self.candidates[leaders..];
            others.sort_unstable_by_key(|candidate| candidate.token);
            let found = others.iter().find(|candidate| {
                left -= weight(candidate.logit, best.logit, temperature);
                left <= 0.0
            });
            found.or(others.last()).map(|candidate| candidate.token)
        })
    }

    fn drop_lighter_than(&mut self, least: f64, best: f32) {
        let lowest = best + self.settings.temperature * least.min(1.0).ln() as f32;
        self.candidates.retain(|candidate| candidate.logit >= lowest);
    }

    /// Applies top-p and min-p to sorted candidates, and says whether either was reached.
    fn cut(&mut self, total: f64) -> bool {
        let Sampling { temperature, top_p, min_p, .. } = self.settings;
        let best = self.candidates[0].logit;
        let mut sum = 0.0;
        let end = self.candidates.iter().position(|candidate| {
            let weight = weight(candidate.logit, best, temperature);
            let full = top_p < 1.0 && sum > 0.0 && sum >= f64::from(top_p) * total;
            sum += weight;
            full || weight < f64::from(min_p)
        });
        self.candidates.truncate(end.unwrap_or(usize::MAX));
        end.is_some()
    }

    /// The winner among the leading candidates, or `None` if it is the `rest`, weighed against the best.
    fn race(&self, position: u32, rest: f64) -> Option<u32> {
        let Sampling { temperature, seed, .. } = self.settings;
        let best = self.candidates[0].logit;
        let leaders = self.candidates.iter().take(TOP_K);
        let runners = leaders.map(|candidate| (candidate.token, weight(candidate.logit, best, temperature)));
        let speeds =
            runners.chain([(REST, rest)]).map(|(key, weight)| (key, weight / -uniform(seed, position, key).ln()));
        speeds.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(key, _)| key).filter(|&key| key != REST)
    }
}

pub(crate) fn non_finite(position: u32) -> String {
    format!(
        "the model's logits for position {position} are not finite; if that happens again, \
         check the weights with `stratac check PLAN --deep` and the kernels with `strata-run PLAN --self-test`"
    )
}

pub(crate) fn entries(top: &TopK) -> impl Iterator<Item = Candidate> {
    let all = top.tokens.iter().zip(&top.logits).map(|(&token, &logit)| Candidate { token, logit });
    all.filter(|entry| entry.token != u32::MAX && entry.logit.is_finite())
}

fn weight(logit: f32, best: f32, temperature: f32) -> f64 {
    f64::from(((logit - best) / temperature).exp())
}

fn mass(candidates: &[Candidate], best: f32, temperature: f32) -> f64 {
    candidates.iter().map(|candidate| weight(candidate.logit, best, temperature)).sum()
}

/// Strictly between 0 and 1.
fn uniform(seed: u64, position: u32, key: u32) -> f64 {
    fn split_mix(value: u64) -> u64 {
        let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        value ^ (value >> 31)
    }
    let bits = split_mix(split_mix(seed) ^ split_mix((u64::from(position) << 32) | u64::from(key)));
    ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}

#[cfg(test)]
mod tests;
