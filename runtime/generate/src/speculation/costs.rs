//! Running estimates of what drafts yield and what decode steps cost.

/// The chance that a guess is right, given that those before it were.
#[derive(Clone, Copy)]
pub(super) struct Acceptance {
    right: f64,
    tried: f64,
}

impl Default for Acceptance {
    /// A drafter starts out distrusted, and earns its place in trials.
    fn default() -> Self {
        Self { right: 0.0, tried: 2.0 }
    }
}

impl Acceptance {
    /// About the last 32 guesses count.
    const MEMORY: f64 = 1.0 - 1.0 / 32.0;

    pub fn observe(&mut self, right: bool) {
        self.right = self.right * Self::MEMORY + f64::from(u8::from(right));
        self.tried = self.tried * Self::MEMORY + 1.0;
    }

    /// From a step with `guesses` guesses. One token is certain.
    pub fn expected_tokens(&self, guesses: usize) -> f64 {
        (0..guesses).fold(1.0, |tokens, _| 1.0 + tokens * self.right / self.tried)
    }
}

/// Moves an estimate of a time towards a measurement. Stalls only ever add time, so rises are trusted less than falls.
pub(super) fn follow(estimate: f64, measured: f64) -> f64 {
    if estimate == 0.0 || measured < estimate / 2.0 {
        return measured;
    }
    estimate + 0.25 * (measured.min(2.0 * estimate) - estimate)
}

/// A step's time is that of one row, which drifts with depth, times a ratio for its width in rows.
pub(super) struct StepCosts {
    single: f64,
    ratios: Vec<f64>,
    /// How often each width has been measured, up to [`SETTLING_STEPS`].
    samples: Vec<u32>,
    last_width: usize,
    steps: u32,
}

/// With offloaded experts one step says little, since its misses decide its time.
const SETTLING_STEPS: u32 = 8;
const HOPED_ROW_SHARE: f64 = 0.6;

/// Hopeful, so that every width gets measured.
fn first_guess(index: usize) -> f64 {
    1.0 + 0.1 * index as f64
}

impl StepCosts {
    pub fn new(rows: usize) -> Self {
        Self {
            single: 0.0,
            ratios: (0..rows).map(first_guess).collect(),
            samples: vec![0; rows],
            last_width: 1,
            steps: 0,
        }
    }

    /// Whether there have been enough steps to judge by. The first may have filled an expert cache.
    pub fn is_known(&self) -> bool {
        self.steps >= SETTLING_STEPS
    }

    /// A width that has not been measured costs at least as much as the next narrower one that has, and its further rows
    /// nearly as much as that one's.
    pub fn seconds(&self, width: usize) -> f64 {
        let own = self.ratios[width - 1];
        let narrower = (1..width - 1).rfind(|&index| self.samples[width - 1] == 0 && self.samples[index] > 0);
        let widened = |index: usize| {
            let (ratio, further) = (self.ratios[index], (width - 1 - index) as f64);
            ratio + HOPED_ROW_SHARE * further * (ratio - 1.0) / index as f64
        };
        self.single * narrower.map_or(own, |index| widened(index).max(own))
    }

    /// A surprise in a width's first steps, or just after a change of width, is put down to the width, and any other
    /// to drift.
    pub fn observe(&mut self, width: usize, seconds: f64) {
        let (ratio, samples) = (&mut self.ratios[width - 1], &mut self.samples[width - 1]);
        if width == 1 || self.single == 0.0 || (width == self.last_width && *samples == SETTLING_STEPS) {
            let before = self.single;
            self.single = follow(before, seconds / *ratio);
            // The width before has just been measured, and only its ratio can have been wrong.
            if width == 1 && self.last_width > 1 && before > 0.0 {
                let last = &mut self.ratios[self.last_width - 1];
                *last = (*last * before / self.single).max(1.0);
            }
        } else {
            *samples = SETTLING_STEPS.min(*samples + 1);
            let measured = (seconds / self.single).clamp(1.0, 2.0 * width as f64);
            *ratio += (measured - *ratio) / f64::from((*samples).min(4));
        }
        (self.last_width, self.steps) = (width, self.steps.saturating_add(1));
        // Old measurements fade, or a width that was unlucky once would never be tried again.
        for (index, ratio) in self.ratios.iter_mut().enumerate().filter(|&(index, _)| index + 1 != width) {
            *ratio += 0.001 * (first_guess(index) - *ratio);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn step_costs_follow_width_and_drift_but_not_a_stall() {
        let mut costs = StepCosts::new(8);
        for single in [1.0, 1.5] {
            for width in [1, 1, 4, 4].repeat(20) {
                costs.observe(width, single * if width == 4 { 2.0 } else { 1.0 });
            }
            assert!((costs.seconds(1) / single - 1.0).abs() < 0.02 && (costs.seconds(4) / single - 2.0).abs() < 0.04);
        }
        costs.observe(1, 1000.0);
        assert!(costs.seconds(1) < 2.0);
    }

    #[test]
    fn a_width_that_is_kept_is_not_mistaken_for_drift() {
        let mut costs = StepCosts::new(8);
        [1, 1, 1].into_iter().for_each(|width| costs.observe(width, 1.0));
        [1.6, 2.6].repeat(50).into_iter().for_each(|seconds| costs.observe(3, seconds));
        let [three, four] = [3, 4].map(|width| costs.seconds(width) / costs.seconds(1));
        assert!((three - 2.1).abs() < 0.15 && (three + 0.25..three + 0.55).contains(&four), "{three} {four}");
    }

    #[test]
    fn a_dear_second_row_does_not_hide_that_further_ones_are_cheap() {
        let mut costs = StepCosts::new(8);
        [(1, 1.0), (2, 1.3), (1, 1.0), (3, 1.36)]
            .repeat(8)
            .into_iter()
            .for_each(|(width, at)| costs.observe(width, at));
        assert!((1.4..1.5).contains(&(costs.seconds(4) / costs.seconds(1))));
    }

    #[test]
    fn a_first_step_that_filled_the_expert_cache_is_forgotten_before_any_is_judged() {
        for first in [1.9, 10.0] {
            let mut costs = StepCosts::new(8);
            costs.observe(1, first);
            while !costs.is_known() {
                costs.observe(1, 1.0);
            }
            assert!(costs.seconds(1) < 1.15);
        }
    }
}
