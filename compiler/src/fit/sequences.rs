//! How many sequences a plan holds, and how large a KV pool they share.

use super::{Experts, Fitter, Trial, choices, search};
use crate::Result;
use crate::layout::MAX_CONTEXT;
use crate::ledger::{Limit, Resource};
use serde::Serialize;
use strata_command::units::{grouped, size};
use strata_plan::{Plan, Role};

/// Without --sequences, a plan has the first of these that costs a lone request less than [`MOST_COST`] of its speed.
const DEFAULT_SEQUENCES: [u32; 3] = [8, 4, 2];
const MOST_COST: f64 = 0.02;

impl Fitter<'_> {
    /// The same layout with what its spare memory buys: more sequences, or a larger pool for those that were asked for.
    pub(super) fn with_room_for_sequences(&self, trial: Trial) -> Result<(Self, Trial)> {
        let (context, conversations) = (trial.layout.plan.model.context, self.least_conversation_bytes());
        let laid_out = |fitter: &Self| fitter.filled(trial.choice, context, conversations);
        if self.request.settings.sequences.is_none() {
            let alone = self.cost_model(&trial.layout.plan).estimate();
            for sequences in DEFAULT_SEQUENCES {
                let fitter = Self { sequences, ..self.clone() };
                let shared = laid_out(&fitter)?;
                let speed = self.cost_model(&shared.layout.plan).estimate();
                let kept = (speed.decode / alone.decode).min(speed.prefill / alone.prefill);
                if shared.ledger.fits() && shared.cpu_layers == trial.cpu_layers && kept > 1.0 - MOST_COST {
                    return Ok((fitter, shared));
                }
            }
            return Ok((self.clone(), trial));
        }
        // Where VRAM is short, more pool would cost speed.
        let is_paged = choices::resident(&trial.layout.plan).is_some();
        if self.sequences == 1 || self.experts != Experts::Resident || trial.cpu_layers > 0 || is_paged {
            return Ok((self.clone(), trial));
        }
        // Half of the spare RAM is left for the prefix cache and for other programs.
        let halved = |(limit, before): (Limit, Limit)| match limit.resource {
            Resource::Ram | Resource::Unified => Limit { budget: before.planned.midpoint(before.budget), ..limit },
            _ => limit,
        };
        let with_pool = |pool| Self { pool: Some(pool), ..self.clone() };
        let limits = |pool| {
            let limits = laid_out(&with_pool(pool))?.ledger.limits();
            Ok(limits.into_iter().zip(trial.ledger.limits()).map(halved).collect())
        };
        let alignment = trial.layout.plan.row_limits().alignment;
        let most = self.sequences.saturating_mul(context.next_multiple_of(alignment)).min(MAX_CONTEXT);
        let fitter = with_pool(search::largest_fitting(context, most, limits)?.unwrap_or(context));
        laid_out(&fitter).map(|trial| (fitter, trial))
    }
}

#[derive(Serialize)]
pub struct Sequences {
    sequences: u32,
    /// Positions that they share.
    kv_pool: u32,
    /// What each has to itself.
    sequence_state_bytes: u64,
    kv_bytes_per_token: u64,
}

impl Sequences {
    pub fn of(plan: &Plan) -> Self {
        let (mut state, mut per_token) = (0, 0);
        for buffer in &plan.buffers {
            match buffer.role {
                Role::Recurrent => state += buffer.bytes,
                Role::PerPosition { bytes, span } => per_token += u64::from(bytes.div_ceil(span)),
                _ => {}
            }
        }
        let (sequences, kv_pool) = (plan.model.sequences, plan.model.pool);
        Self { sequences, kv_pool, sequence_state_bytes: state / u64::from(sequences), kv_bytes_per_token: per_token }
    }

    pub fn note(&self, was_asked: bool) -> Option<String> {
        let Self { sequences, kv_pool, sequence_state_bytes, kv_bytes_per_token } = *self;
        let state = match sequence_state_bytes {
            0 => String::new(),
            bytes => format!(" Each has {} of state.", size(bytes)),
        };
        let shared = format!(
            "They share a KV pool of {} tokens, at {} a token.{state}",
            grouped(kv_pool),
            size(kv_bytes_per_token)
        );
        match (sequences, was_asked) {
            (1, true) => None,
            (1, false) => {
                Some("Requests take turns, since a second sequence would slow a lone one down or not fit.".into())
            }
            (_, true) => Some(format!("{sequences} sequences are decoded together. {shared}")),
            (_, false) => Some(format!(
                "{sequences} sequences are decoded together, which by the estimate costs a lone request under 2%; \
                 --sequences sets the number. {shared}"
            )),
        }
    }
}
