//! The sequences that a benchmark decodes together. Each reads its own part of the stream.

use crate::{Error, Result, random_tokens};
use strata_generate::{Capacities, Model, Sampler, Segment};

/// Sequence `s` starts this many times `s` into the stream.
const STREAM_STRIDE: u32 = 1 << 20;

pub fn next_tokens(model: &dyn Model, sequence: u32, count: u32) -> Vec<u32> {
    let start = sequence * STREAM_STRIDE + model.position(sequence);
    random_tokens::tokens(start..start + count, model.capacities().vocabulary)
}

pub struct Batch {
    sequences: u32,
    /// How many are in each step. They take turns if there are more than rows.
    pub width: u32,
    next: u32,
}

impl Batch {
    /// Gives each sequence room for `positions`.
    pub fn new(model: &mut dyn Model, sequences: u32, positions: u32) -> Result<Self> {
        let Capacities { sequences: slots, pool, alignment, rows, .. } = model.capacities();
        let stride = positions.next_multiple_of(alignment);
        if sequences > slots {
            return Err(Error::Unfit(format!(
                "the benchmark has {sequences} sequences and the plan {slots}; build one with `--sequences {sequences}`"
            )));
        }
        let needed = u64::from(sequences - 1) * u64::from(stride) + u64::from(positions);
        if needed > u64::from(pool) {
            return Err(Error::Unfit(format!(
                "{sequences} sequences at this depth need a KV pool of {needed} positions, and the plan's has {pool}; \
                 choose smaller --depths or fewer --sequences"
            )));
        }
        (0..sequences).try_for_each(|sequence| model.set_base(sequence, sequence * stride))?;
        Ok(Self { sequences, width: sequences.min(rows), next: 0 })
    }

    /// Brings all sequences but the first, whose prompt is timed, to `depth`.
    pub fn catch_up(&self, model: &mut dyn Model, depth: u32) -> Result<()> {
        for sequence in 1..self.sequences {
            if model.position(sequence) > depth {
                model.reset(sequence)?;
            }
            while let count @ 1.. = model.capacities().chunk.min(depth - model.position(sequence)) {
                model.prefill(sequence, &next_tokens(model, sequence, count))?;
            }
        }
        Ok(())
    }

    /// Runs a decode step with `tokens` rows for each sequence, samples from every row, and keeps each one's first.
    pub fn step(&mut self, model: &mut dyn Model, sampler: &mut Sampler, tokens: u32) -> Result<()> {
        let sequences = (self.next..self.next + self.width).map(|sequence| sequence % self.sequences);
        let inputs: Vec<_> = sequences.map(|sequence| (sequence, next_tokens(model, sequence, tokens))).collect();
        let segments: Vec<_> =
            inputs.iter().map(|(sequence, tokens)| Segment { sequence: *sequence, tokens }).collect();
        self.next = (self.next + self.width) % self.sequences;
        model.decode(&segments)?;
        for (index, Segment { sequence, .. }) in (0..).zip(segments) {
            let first = model.position(sequence) + 1 - tokens;
            for row in 0..tokens {
                sampler.sample(model, index * tokens + row, first + row)?;
            }
            model.keep(sequence, 1);
        }
        Ok(())
    }
}
