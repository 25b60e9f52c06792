//! Decode steps, which the answers of several requests share.

use super::turns::Turn;
use super::{Engine, Listeners, RequestId};
use crate::answer::Answer;
use crate::cache::Ending;
use crate::speculation::{Drafting, Drafts};
use crate::{Fault, Finish, Outcome, Segment};
use std::time::Instant;

pub(super) struct Decoding {
    pub id: RequestId,
    pub outcome: Outcome,
    pub started: Instant,
    pub answer: Answer,
    pub drafts: Drafts,
    pub turn: Turn,
    /// The rows that it may have in the next step: none while it waits for memory.
    pub granted: u32,
    pub finish: Option<Finish>,
}

impl Engine<'_> {
    /// The answers whose turn it is: as many from the front of the line as the slots and the pool hold.
    pub(super) fn next_batch(&mut self) -> Vec<RequestId> {
        self.decoding.sort_by_key(|job| (job.turn.place, job.id));
        let mut batch = Vec::new();
        for job in &mut self.decoding {
            let (position, most) = (self.cache.position(job.id), self.capacities.rows_per_sequence);
            job.granted = self.cache.grow(job.id, position + most.min(job.answer.room())) - position;
            if job.granted > 0 && batch.len() < self.capacities.sequences as usize {
                batch.push(job.id);
                if !self.cache.pool_holds(&batch) {
                    batch.pop();
                }
            }
        }
        batch
    }

    /// Each token is sampled from the model's own logits. A guess only decides whether the next row is usable too.
    pub(super) fn decode(&mut self, batch: &[RequestId], listeners: &mut dyn Listeners) -> Result<(), Fault> {
        self.cache.activate(self.model, batch)?;
        let mut jobs: Vec<_> = self.decoding.iter_mut().filter(|job| batch.contains(&job.id)).collect();
        jobs.sort_by_key(|job| job.turn.stepped);
        jobs.truncate(self.capacities.rows as usize);
        let mut drafting = Vec::new();
        for Decoding { id, answer, drafts, granted, .. } in &mut jobs {
            self.cache.claim(self.model, *id, self.cache.position(*id) + *granted)?;
            let (sequence, most) = (self.cache.slot(*id), *granted as usize - 1);
            drafting.push(Drafting { sequence, history: &answer.tokens, sampler: &mut answer.sampler, drafts, most });
        }
        let turn_started = self.model.now();
        self.speculator.guess(self.model, &mut drafting)?;
        let inputs: Vec<(u32, Vec<u32>)> = drafting.iter().map(|each| (each.sequence, each.tokens())).collect();
        let segments: Vec<_> =
            inputs.iter().map(|(sequence, tokens)| Segment { sequence: *sequence, tokens }).collect();
        let step_started = self.model.now();
        self.model.decode(&segments)?;
        let took = self.model.now() - step_started;

        let mut first_row = 0;
        for (job, &Segment { sequence, tokens }) in jobs.iter_mut().zip(&segments) {
            let (answer, mut kept) = (&mut job.answer, 0);
            while job.finish.is_none() && tokens.get(kept).is_some_and(|token| Some(token) == answer.tokens.last()) {
                job.finish = answer.advance(self.model, (first_row + kept) as u32, listeners.of(job.id))?;
                kept += 1;
            }
            self.model.keep(sequence, kept as u32);
            self.speculator.learn(&job.drafts, &answer.tokens[self.cache.position(job.id) as usize + 1..]);
            self.cache.extend(job.id, &tokens[..kept]);
            job.outcome.drafted_tokens += tokens.len() as u32 - 1;
            job.outcome.accepted_tokens += kept as u32 - 1;
            first_row += tokens.len();
        }
        self.speculator.count_step(first_row, took);
        self.turns.count_decode(self.model.now() - turn_started, jobs.into_iter().map(|job| &mut job.turn));
        self.end_answers()
    }

    /// Lets go of every answer that has its finish.
    pub(super) fn end_answers(&mut self) -> Result<(), Fault> {
        let now = self.model.now();
        for job in self.decoding.extract_if(.., |job| job.finish.is_some()) {
            let Decoding { id, mut outcome, started, answer, finish, .. } = job;
            outcome.finish = finish.expect("it has one");
            outcome.decode_time = now - started;
            (outcome.generated_tokens, outcome.reasoning_tokens) = (answer.generated, answer.reasoned);
            (outcome.answered, outcome.repaired_calls) = (answer.output.has_answered(), answer.output.repaired_calls());
            let is_finite = !matches!(outcome.finish, Finish::NonFinite(_));
            self.cache.end(self.model, id, if is_finite { Ending::Finite } else { Ending::NonFinite })?;
            self.ended.push((id, outcome));
        }
        Ok(())
    }
}
