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
    last_width: usize,
}

/// Hopeful, so that every width gets measured.
fn first_guess(index: usize) -> f64 {
    1.0 + 0.1 * index as f64
}

impl StepCosts {
    pub fn new(rows: usize) -> Self {
        Self { single: 0.0, ratios: (0..rows).map(first_guess).collect(), last_width: 1 }
    }

    pub fn seconds(&self, width: usize) -> f64 {
        self.single * self.ratios[width - 1]
    }

    /// A surprise just after a change of width is put down to the width, and any other to drift.
    pub fn observe(&mut self, width: usize, seconds: f64) {
        let ratio = &mut self.ratios[width - 1];
        if width == 1 || width == self.last_width || self.single == 0.0 {
            self.single = follow(self.single, seconds / *ratio);
        } else {
            *ratio = ratio.midpoint((seconds / self.single).clamp(1.0, 2.0 * width as f64));
        }
        self.last_width = width;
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
}
