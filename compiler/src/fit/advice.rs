//! The smallest changes of option that would make a plan fit. Each is tried before it is offered.

use super::{Fit, Fitter};
use crate::Result;
use crate::ledger::Resource;
use crate::machine::{self, CATALOGUE, Card};
use crate::options::{Kv, Machine, Request, Settings};
use rayon::prelude::*;
use strata_command::units::GIB;

impl Fitter<'_> {
    /// Flags, any one of which is enough. They keep the context, but for the first.
    pub fn advice(&self, fit: &Fit) -> Vec<String> {
        let context = fit.trial.layout.plan.model.context;
        let shorter = (fit.max_context > 0).then(|| format!("--ctx {}", fit.max_context));
        if fit.trial.ledger.fits() {
            return shorter.into_iter().collect();
        }
        let settings = &self.request.settings;
        let with = |machine| Settings { machine, ..settings.clone() };
        let mut changes = Vec::new();
        if self.model.has_draft() {
            changes.push(("--draft none".into(), Settings { draft: Some("none".into()), ..settings.clone() }));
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
        for limit in fit.trial.ledger.limits().iter().filter(|limit| limit.shortfall() > 0) {
            let whole = limit.planned.div_ceil(GIB);
            let machine = settings.machine.clone();
            match limit.resource {
                Resource::Gpu(_) => {
                    ladders.push(self.larger_cards(limit.planned));
                    let cpu = with(Machine { gpu: Some("none".into()), ..machine });
                    changes.push(("--gpu none".into(), Settings { cubin_arch: None, ..cpu }));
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
        shorter.into_iter().chain(ladders.into_par_iter().filter_map(first_rung).collect::<Vec<_>>()).collect()
    }

    fn would_fit(&self, changed: &Settings, context: u32) -> Result<bool> {
        let request = Request { model: self.request.model.clone(), recipe: None, settings: changed.clone() };
        let reopened = (changed.draft != self.request.settings.draft).then(|| request.open_model()).transpose()?;
        let fitter = Fitter::new(reopened.as_ref().unwrap_or(self.model), &request)?;
        fitter.ways().iter().try_fold(false, |fits, way| Ok(fits || way.fits_somehow(context)?))
    }

    /// The few smallest cards of the catalogue that may hold `bytes`.
    fn larger_cards(&self, bytes: u64) -> Vec<(String, Settings)> {
        let total = |card: &&Card| card.total_bytes(self.target.host.os);
        let mut cards: Vec<&Card> =
            CATALOGUE.cards.iter().filter(|card| !card.unified && total(card) > bytes).collect();
        cards.sort_by_key(total);
        let change = |card: &&Card| {
            let name = card.name.to_lowercase().replace(' ', "-");
            let machine = Machine { gpu: Some(name.clone()), ..self.request.settings.machine.clone() };
            (format!("--gpu {name}"), Settings { machine, ..self.request.settings.clone() })
        };
        cards.iter().take(4).map(change).collect()
    }
}
