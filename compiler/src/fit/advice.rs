//! The smallest changes of option that would make a plan fit. Each is tried before it is offered.

use super::{Fit, Fitter};
use crate::Result;
use crate::ledger::Resource;
use crate::machine::{self, CATALOGUE, Card};
use crate::options::{Context, Kv, Machine, Request, Settings, Slots, Split};
use rayon::prelude::*;
use strata_command::units::GIB;

impl Fitter<'_> {
    /// Flags, any one of which is enough. They keep the context, but for the first.
    pub fn advice(&self, fit: &Fit) -> Vec<String> {
        let context = fit.trial.layout.plan.model.context;
        let shorter = (fit.max_context > 0).then(|| format!("--ctx {}", fit.max_context));
        let too_long = matches!(self.request.settings.ctx, Some(Context::Tokens(tokens)) if tokens > context);
        if too_long || fit.trial.ledger.fits() {
            return shorter.into_iter().collect();
        }
        let settings = &self.request.settings;
        let with = |machine| Settings { machine, ..settings.clone() };
        let mut changes = Vec::new();
        if self.model.has_draft() {
            changes.push(("--draft none".into(), Settings { draft: Some("none".into()), ..settings.clone() }));
        }
        if self.model.has_encoder() {
            changes.push(("--vision none".into(), Settings { vision: Some("none".into()), ..settings.clone() }));
        }
        let halves = std::iter::successors(Some(fit.trial.choice.chunk / 2), |chunk| Some(chunk / 2));
        let chunks = halves.take_while(|&chunk| chunk >= 128);
        let chunks =
            chunks.map(|chunk| (format!("--chunk {chunk}"), Settings { chunk: Some(chunk), ..settings.clone() }));
        let mut ladders: Vec<Vec<(String, Settings)>> = vec![chunks.collect()];
        let kv = |(name, kv)| (format!("--kv {name}"), Settings { kv: Some(kv), ..settings.clone() });
        ladders.push([("int8", Kv::Int8), ("q4", Kv::Q4)].map(kv).into());
        let halves =
            std::iter::successors(settings.kv_resident.or(fit.trial.choice.resident), |tokens| Some(tokens / 2));
        let resident = |n| (format!("--kv-resident {n}"), Settings { kv_resident: Some(n), ..settings.clone() });
        ladders.push(halves.skip(1).take_while(|&tokens| tokens >= 4096).map(resident).collect());
        if let Some(Slots::Count(count)) = settings.expert_slots {
            let halves = std::iter::successors(Some(count), |&count| (count > 0).then_some(count / 2));
            let slots = |n| {
                (format!("--expert-slots {n}"), Settings { expert_slots: Some(Slots::Count(n)), ..settings.clone() })
            };
            ladders.push(halves.skip(1).map(slots).collect());
        }
        changes.extend(
            self.cpu_layers_that_help(context).map(|count| {
                (format!("--cpu-layers {count}"), Settings { cpu_layers: Some(count), ..settings.clone() })
            }),
        );
        if matches!(settings.split, Some(Split::Layers | Split::Peer)) {
            changes.push(("--split auto".into(), Settings { split: Some(Split::Auto), ..settings.clone() }));
        }
        for limit in fit.trial.ledger.limits().iter().filter(|limit| limit.shortfall() > 0) {
            let whole = limit.planned.div_ceil(GIB);
            let machine = settings.machine.clone();
            match limit.resource {
                Resource::Gpu(_) => {
                    ladders.push(self.larger_cards(limit.planned));
                    changes.push(("--gpu none".into(), with(Machine { gpu: Some("none".into()), ..machine })));
                }
                Resource::Ram | Resource::Unified => {
                    changes.push(("--conversations 0".into(), Settings { conversations: Some(0), ..settings.clone() }));
                    let enough = |(_, more): &(String, Settings)| {
                        machine::resolve(&more.machine, None, false)
                            .is_ok_and(|(_, host)| host.budget_bytes >= limit.planned)
                    };
                    let sizes = (whole..whole + 32)
                        .map(|gb| (format!("--ram {gb}GB"), with(Machine { ram: Some(gb * GIB), ..machine.clone() })));
                    changes.extend(sizes.into_iter().find(enough));
                }
                Resource::Pinned => {
                    changes.push((format!("--pin {whole}GB"), with(Machine { pin: Some(whole * GIB), ..machine })));
                }
                Resource::Disk => {
                    changes.push((format!("--disk {whole}GB"), with(Machine { disk: Some(whole * GIB), ..machine })));
                }
            }
        }
        ladders.extend(changes.into_iter().map(|change| vec![change]));
        let fits = |(_, changed): &(String, Settings)| self.would_fit(changed, context).unwrap_or(false);
        // Each ladder runs from the smallest change to the largest, so if its last rung fails, all do.
        let first_rung = |ladder: Vec<(String, Settings)>| {
            let (last, others) = ladder.split_last().filter(|(last, _)| fits(last))?;
            Some(others.iter().find(|rung| fits(rung)).unwrap_or(last).0.clone())
        };
        let mut flags: Vec<String> = shorter.into_iter().collect();
        for flag in ladders.into_par_iter().filter_map(first_rung).collect::<Vec<_>>() {
            // Two GPUs that are short have the same remedies.
            flags.extend((!flags.contains(&flag)).then_some(flag));
        }
        flags
    }

    fn would_fit(&self, changed: &Settings, context: u32) -> Result<bool> {
        let request = Request { settings: changed.clone(), ..self.request.clone() };
        let own = &self.request.settings;
        let reopened =
            (changed.draft != own.draft || changed.vision != own.vision).then(|| request.open_model()).transpose()?;
        let fitter = Fitter::new(reopened.as_ref().unwrap_or(self.model), &request)?;
        for way in fitter.ways()?.iter().flatten() {
            if let Some((_, trial)) = way.trial_that_fits(context)? {
                return Ok(strata_plan::verify_without_cubins(&trial.layout.plan).is_ok());
            }
        }
        Ok(false)
    }

    /// The few smallest reference cards that may hold `bytes`.
    fn larger_cards(&self, bytes: u64) -> Vec<(String, Settings)> {
        let total = |card: &&Card| card.total_bytes(self.target.host.os);
        let mut cards: Vec<&Card> =
            CATALOGUE.cards.iter().filter(|card| !card.unified && !card.minor && total(card) > bytes).collect();
        cards.sort_by_key(total);
        let change = |card: &&Card| {
            let name = machine::typed(card);
            let machine = Machine { gpu: Some(name.clone()), ..self.request.settings.machine.clone() };
            (format!("--gpu {name}"), Settings { machine, ..self.request.settings.clone() })
        };
        cards.iter().take(4).map(change).collect()
    }
}
