//! Where to cut the layers between GPUs: for speed by the cost model, and for room by trials.

use super::choices::Choice;
use super::{Fit, Fitter, Trial};
use crate::Result;
use crate::estimate::CostModel;
use crate::layout::{MIN_CONTEXT, Placement};
use crate::ledger::Resource;
use std::cmp::Reverse;

impl Fitter<'_> {
    /// The best of the first cuts, the fastest and the roomiest. The largest context is that of the roomiest, which
    /// do not depend on the context asked for, so whatever it is said to be can then be had.
    pub(super) fn fit_with_best_cuts(&self) -> Result<(Self, Fit)> {
        let first = self.fit_as_shared()?;
        if self.placement.cuts.is_empty() {
            return Ok((self.clone(), first));
        }
        let (roomiest, max_context) = self.roomiest_cuts(first.max_context)?;
        let mut others = vec![
            fastest_cuts(&self.cost_model(&first.trial.layout.plan), &self.placement, self.model.layers()),
            roomiest,
        ];
        others.dedup();
        let rank = |(_, fit): &(Self, Fit)| {
            let seconds = fit.estimate.request_seconds();
            (!fit.fits, Reverse(fit.trial.layout.plan.model.context), fit.trial.ledger.shortfall(), seconds)
        };
        let mut best = (self.clone(), first);
        for cuts in others.into_iter().filter(|cuts| *cuts != self.placement.cuts) {
            let moved = self.cut_at(cuts);
            let fit = moved.fit_as_shared()?;
            let other = (moved, fit);
            if rank(&other) < rank(&best) {
                best = other;
            }
        }
        best.1.max_context = max_context;
        Ok(best)
    }

    /// Cuts at which `context` fits, and the trial that shows it, with the weights anywhere that the options allow.
    pub(super) fn trial_that_fits(&self, context: u32) -> Result<Option<(Vec<u32>, Trial)>> {
        for fitter in self.placements()? {
            for choice in fitter.leanest_choices() {
                if let Some(found) = fitter.fill_in_order(choice, context)? {
                    return Ok(Some(found));
                }
            }
        }
        Ok(None)
    }

    fn cut_at(&self, cuts: Vec<u32>) -> Self {
        Self { placement: Placement { cuts, ..self.placement.clone() }, ..self.clone() }
    }

    /// With their largest context, given that of the present cuts.
    fn roomiest_cuts(&self, mut most: u32) -> Result<(Vec<u32>, u32)> {
        let mut fitter = self.clone();
        while most < self.longest_context()
            && let Some((cuts, _)) = fitter.trial_that_fits(MIN_CONTEXT.max(most + 1))?
        {
            let roomier = self.cut_at(cuts);
            let reached = roomier.expert_placements().try_fold(most, |most, each| each.max_context(most))?;
            if reached == most {
                break;
            }
            (fitter, most) = (roomier, reached);
        }
        Ok((fitter.placement.cuts, most))
    }

    /// Gives each GPU in turn as many layers as it holds, until all fit. If any cuts would do, that finds some.
    fn fill_in_order(&self, choice: Choice, context: u32) -> Result<Option<(Vec<u32>, Trial)>> {
        let try_cuts =
            |cuts: &[u32]| self.cut_at(cuts.to_vec()).trial(choice, context, self.least_conversation_bytes());
        let is_short = |trial: &Trial, gpu| {
            trial.ledger.limits().iter().any(|limit| limit.resource == Resource::Gpu(gpu) && limit.shortfall() > 0)
        };
        let mut cuts = self.placement.cuts.clone();
        let mut trial = try_cuts(&cuts)?;
        let short = (0..=cuts.len()).filter(|&gpu| is_short(&trial, gpu)).count();
        for gpu in (0..cuts.len()).filter(|_| (1..self.target.devices.len()).contains(&short)) {
            let least = gpu.checked_sub(1).map_or(0, |before| cuts[before]) + 1;
            let most = self.model.layers() - (cuts.len() - gpu) as u32;
            while !trial.ledger.fits() && !is_short(&trial, gpu) && cuts[gpu] < most {
                let cut = cuts[gpu] + 1;
                (cut..).zip(&mut cuts[gpu..]).for_each(|(least, later)| *later = least.max(*later));
                trial = try_cuts(&cuts)?;
            }
            while is_short(&trial, gpu) && cuts[gpu] > least {
                cuts[gpu] -= 1;
                trial = try_cuts(&cuts)?;
            }
        }
        Ok(trial.ledger.fits().then_some((cuts, trial)))
    }
}

/// Moves one cut at a time to its best place between its neighbours, until none moves.
fn fastest_cuts(model: &CostModel, start: &Placement, layers: u32) -> Vec<u32> {
    let mut placement = start.clone();
    let mut least = model.predict(&placement.shares(layers));
    loop {
        let before = placement.cuts.clone();
        for index in 0..before.len() {
            let shares = placement.shares(layers);
            for cut in shares[index].start + 1..shares[index + 1].end {
                let mut moved = placement.clone();
                moved.cuts[index] = cut;
                let cost = model.predict(&moved.shares(layers));
                if cost < least {
                    (placement, least) = (moved, cost);
                }
            }
        }
        if placement.cuts == before {
            return before;
        }
    }
}
