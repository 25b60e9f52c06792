//! How several GPUs share a model: by layers, with one as a peer that holds experts, or not at all.

use super::{Fit, Fitter};
use crate::estimate::{ANSWER_TOKENS, Estimate, PROMPT_TOKENS};
use crate::layout::Placement;
use crate::model::Model;
use crate::options::{Settings, Slots, Split};
use crate::{Error, Result, machine};
use rayon::prelude::*;
use serde::Serialize;
use std::cmp::Reverse;
use strata_command::Table;
use strata_command::units::grouped;
use strata_plan::{Device, Target};

/// No estimate for several GPUs has been checked against real ones, so another GPU is used unasked only if it promises to save this share of the time.
const LEAST_GAIN: f64 = 0.1;

/// One way to use the GPUs, and what it would give.
#[derive(Clone, Debug, Serialize)]
pub struct Candidate {
    /// `alone`, `layers` or `peer`.
    split: &'static str,
    description: String,
    fits: bool,
    ctx: u32,
    max_ctx: u32,
    #[serde(flatten, with = "ByReleasedNames")]
    estimate: Estimate,
}

#[derive(Serialize)]
#[serde(remote = "Estimate")]
struct ByReleasedNames {
    #[serde(rename = "prompt_tokens_per_second")]
    prefill: f64,
    #[serde(rename = "decode_tokens_per_second")]
    decode: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Decision {
    chosen: &'static str,
    /// The first layer of each GPU after the first.
    cuts: Vec<u32>,
    reason: String,
    candidates: Vec<Candidate>,
}

/// Where the search starts, and what advice is tried on. Layers are cut in proportion to the budgets.
pub(super) fn first_placement(model: &Model, target: &Target, settings: &Settings) -> Result<Placement> {
    let (devices, layers) = (target.devices.len() as u32, model.layers());
    let refuse = |cause: String| Err(Error::Usage(cause));
    match settings.split {
        Some(Split::Layers | Split::Peer) if devices < 2 => {
            refuse("--split needs at least two GPUs; list them with --gpu, or leave it out".into())
        }
        Some(Split::Peer) if devices > 2 => {
            refuse(format!("--split peer uses 2 GPUs, and --gpu has {devices}; name two"))
        }
        Some(Split::Peer) if !model.has_routed_experts() => {
            refuse(format!("--split peer needs routed experts, and {} has none; use --split layers", model.name()))
        }
        Some(Split::Peer) if settings.expert_slots == Some(Slots::All) => {
            refuse("--split peer keeps the experts on the host, and --expert-slots all forbids that; drop one".into())
        }
        None | Some(Split::Auto | Split::Layers) if devices > layers => {
            refuse(format!("{devices} GPUs cannot share {layers} layers; name fewer with --gpu"))
        }
        _ if devices > 1 && target.devices.iter().any(|device| device.unified) => {
            refuse("a GPU that shares the host's memory works alone; leave the others out of --gpu".into())
        }
        Some(Split::Peer) => Ok(Placement { peer: true, ..Placement::default() }),
        _ => {
            let budgets: Vec<f64> = target.devices.iter().map(|device| device.budget_bytes.max(1) as f64).collect();
            let mut cuts = Vec::new();
            for device in 1..devices {
                let share = budgets[..device as usize].iter().sum::<f64>() / budgets.iter().sum::<f64>();
                let least = cuts.last().map_or(1, |cut| cut + 1);
                cuts.push(((share * f64::from(layers)).round() as u32).clamp(least, layers - (devices - device)));
            }
            Ok(Placement { cuts, ..Placement::default() })
        }
    }
}

impl Fitter<'_> {
    pub(super) fn fit_on_several(&self) -> Result<Fit> {
        let ways = self.ways()?;
        let mut tried = ways.par_iter().map(|orders| Self::fit_in_best_order(orders)).collect::<Result<Vec<_>>>()?;
        let candidates: Vec<_> = tried.iter().map(|(fitter, fit)| fitter.candidate(fit)).collect();
        let max_context = tried.iter().map(|(_, fit)| fit.max_context).max().unwrap_or(0);
        let (index, reason) = if candidates.iter().any(|candidate| candidate.fits) {
            choose(&candidates)
        } else {
            let nearest = (0..tried.len())
                .min_by_key(|&at| (Reverse(tried[at].1.max_context), tried[at].1.trial.ledger.shortfall()));
            (nearest.unwrap_or(0), "it comes nearest to fitting".into())
        };
        let (fitter, fit) = tried.swap_remove(index);
        let decision = Decision { chosen: candidates[index].split, cuts: fitter.placement.cuts, reason, candidates };
        Ok(Fit { max_context, sharing: Some(decision), ..fit })
    }

    /// The same request for each way that the options allow, the one with the fewest GPUs first. A way that leaves open
    /// which GPU has the layers comes once for each, the best first.
    pub(super) fn ways(&self) -> Result<Vec<Vec<Self>>> {
        let (devices, settings) = (&self.target.devices, &self.request.settings);
        if devices.len() < 2 || !matches!(settings.split, None | Some(Split::Auto)) {
            return Ok(vec![vec![self.clone()]]);
        }
        let best = best_device(devices, None);
        let firsts = [best].into_iter().chain((0..devices.len()).filter(|&other| devices[other] != devices[best]));
        let way = |peer: bool| {
            let on = |first| {
                let chosen: Vec<_> =
                    [first].into_iter().chain(peer.then(|| best_device(devices, Some(first)))).collect();
                let target = machine::with_devices(&self.target, &settings.machine, &chosen)?;
                Ok(Self { target, placement: Placement { peer, ..Placement::default() }, ..self.clone() })
            };
            firsts.clone().map(on).collect::<Result<Vec<_>>>()
        };
        let mut ways = vec![way(false)?, vec![self.clone()]];
        if self.model.has_routed_experts() && settings.expert_slots != Some(Slots::All) {
            ways.push(way(true)?);
        }
        Ok(ways)
    }

    /// A slower GPU gets the layers only if it gives more context.
    fn fit_in_best_order(orders: &[Self]) -> Result<(Self, Fit)> {
        let reach =
            |fit: &Fit| (fit.fits, if fit.fits { fit.trial.layout.plan.model.context } else { fit.max_context });
        let mut best = orders[0].fit_with_best_cuts()?;
        for order in &orders[1..] {
            if best.1.max_context < order.longest_context() {
                let other = order.fit_with_best_cuts()?;
                let max_context = best.1.max_context.max(other.1.max_context);
                best = if reach(&other.1) > reach(&best.1) { other } else { best };
                best.1.max_context = max_context;
            }
        }
        Ok(best)
    }

    fn candidate(&self, fit: &Fit) -> Candidate {
        let devices = &self.target.devices;
        let (split, description) = match &devices[..] {
            [alone] => ("alone", format!("the {} alone", alone.name)),
            [first, peer] if self.placement.peer => {
                ("peer", format!("all layers on the {}, and experts on the {} too", first.name, peer.name))
            }
            _ => {
                let shares = self.placement.shares(self.model.layers()).into_iter().zip(devices);
                let parts =
                    shares.map(|(share, device)| format!("{}-{} on the {}", share.start, share.end - 1, device.name));
                ("layers", format!("layers {}", parts.collect::<Vec<_>>().join(", ")))
            }
        };
        let (fits, ctx) = (fit.fits, fit.trial.layout.plan.model.context);
        Candidate { split, description, fits, ctx, max_ctx: fit.max_context, estimate: fit.estimate }
    }
}

/// By memory and bandwidth together. Of two that are much alike it is the earlier, so that equal cards keep their order.
fn best_device(devices: &[Device], except: Option<usize>) -> usize {
    let worth = |index: usize| devices[index].budget_bytes as f64 * f64::from(devices[index].gigabytes_per_second);
    let others = (0..devices.len()).filter(|&index| Some(index) != except);
    others.reduce(|best, index| if worth(index) > 1.1 * worth(best) { index } else { best }).unwrap_or(0)
}

/// The index of the best candidate, of which some fit, and why it is.
fn choose(candidates: &[Candidate]) -> (usize, String) {
    let longest = candidates.iter().filter(|each| each.fits).map(|each| each.ctx).max();
    let rivals: Vec<_> =
        (0..candidates.len()).filter(|&at| candidates[at].fits && Some(candidates[at].ctx) == longest).collect();
    let seconds = |index: usize| candidates[index].estimate.request_seconds();
    let (simplest, fastest) = (rivals[0], rivals.iter().copied().min_by(|&a, &b| seconds(a).total_cmp(&seconds(b))));
    let fastest = fastest.unwrap_or(simplest);
    let gain = 1.0 - seconds(fastest) / seconds(simplest);
    let could_fit = candidates.iter().filter(|each| Some(each.max_ctx) >= longest).count();
    match candidates[simplest].split {
        _ if candidates.len() == 1 => (0, "--split asks for it".into()),
        _ if could_fit == 1 => (simplest, "no other way fits this context".into()),
        _ if rivals.len() == 1 => (simplest, "without --ctx, it gives the longest context".into()),
        "alone" if gain < LEAST_GAIN => {
            (simplest, format!("more GPUs would not save {:.0}% of the time", 100.0 * LEAST_GAIN))
        }
        "alone" => (fastest, format!("it should take {:.0}% less time than one GPU", 100.0 * gain)),
        _ => (fastest, "it is the fastest of the ways that fit this context".into()),
    }
}

impl Decision {
    pub fn notes(&self) -> Vec<String> {
        let chosen = self.candidates.iter().filter(|candidate| candidate.split == self.chosen);
        let mut notes: Vec<_> =
            chosen.map(|each| format!("The plan has {}: {}.", each.description, self.reason)).collect();
        if self.candidates.len() > 1 {
            let (prompt, answer) = (grouped(PROMPT_TOKENS), grouped(ANSWER_TOKENS));
            let mut table = Table::new("lrrrr", ["split", "context", "prefill tokens/s", "decode tokens/s", "seconds"]);
            for Candidate { split, fits, ctx, estimate, .. } in &self.candidates {
                let figures = [
                    grouped(*ctx),
                    format!("{:.0}", estimate.prefill),
                    format!("{:.0}", estimate.decode),
                    format!("{:.1}", estimate.request_seconds()),
                ];
                let unfit = ["does not fit", "-", "-", "-"].map(String::from);
                table.row([split.to_string()].into_iter().chain(if *fits { figures } else { unfit }));
            }
            notes.push(format!(
                "Rough estimates, to read {prompt} tokens and write {answer} without speculation; --split overrides them:\n{}",
                table.to_string().trim_end()
            ));
        }
        notes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Alone, layers and peer, each as its context (0 if it does not fit) and its speed.
    fn chosen(ways: [(u32, f64); 3]) -> usize {
        let candidate = |(split, (ctx, speed)): (&'static str, (u32, f64))| Candidate {
            split,
            description: String::new(),
            fits: ctx > 0,
            ctx,
            max_ctx: ctx,
            estimate: Estimate { prefill: 30.0 * speed, decode: speed },
        };
        choose(&["alone", "layers", "peer"].into_iter().zip(ways).map(candidate).collect::<Vec<_>>()).0
    }

    #[test]
    fn a_second_gpu_must_bring_context_or_a_clear_gain() {
        assert_eq!(chosen([(100, 50.0), (100, 54.0), (100, 40.0)]), 0);
        assert_eq!(chosen([(100, 50.0), (100, 60.0), (100, 70.0)]), 2);
        assert_eq!(chosen([(100, 50.0), (200, 30.0), (100, 70.0)]), 1);
        assert_eq!(chosen([(0, 90.0), (100, 30.0), (100, 31.0)]), 2);
    }
}
