//! Softmax attention over the cache.
//!
//! Up to 16 queries that read the same keys form a *panel*, one in each lane, so the running softmax needs nothing
//! across lanes. When there are few panels, each one's positions are split over several tasks, which are then merged.

use super::multiply::{IN_ORDER, Strided, accumulate};
use super::parts::{Bands, grid, rows_per_task, runs};
use super::scratch::Scratch;
use super::vector::{self, exp, prefetch_all, row};
use super::{Fault, Run, kv_row};
use crate::simd::{Floats, Supported, vectorised};
use crate::weights::tile::{Line, ROWS};
use std::ops::Range;
use strata_plan::op::{Attention, KvFormat, Queries};

/// Positions are split until there are this many tasks. It does not follow the threads, so neither do the results.
const TASKS: usize = 32;
const LEAST_SPLIT: usize = 128;
/// Positions that are decoded at a time.
const SLAB: usize = 32;
/// A partial result is a head's unnormalised output, then its largest score and its sum of weights.
const TRAILER: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct Cache<'a> {
    pub units: &'a [u16],
    pub format: KvFormat,
    pub heads: usize,
    pub row_units: usize,
}

impl Cache<'_> {
    /// A position's rows are each head's key, then its value.
    #[inline(always)]
    fn row(&self, position: usize, which: usize) -> &[u16] {
        row(self.units, self.row_units, position * 2 * self.heads + which)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Selected<'a> {
    /// `[tokens][kept]`.
    pub blocks: &'a [u32],
    pub block: usize,
    pub kept: usize,
}

/// The positions that a panel reads: those of some blocks, then a range.
struct Positions<'a> {
    blocks: &'a [u32],
    block: usize,
    rest: Range<usize>,
}

impl<'a> Positions<'a> {
    fn new(selected: Option<Selected<'a>>, token: usize, end: usize) -> Self {
        match selected {
            Some(Selected { blocks, block, kept }) => Self {
                blocks: &row(blocks, kept, token)[..kept.min(end / block)],
                block,
                rest: end / block * block..end,
            },
            None => Self { blocks: &[], block: 1, rest: 0..end },
        }
    }

    fn count(&self) -> usize {
        self.blocks.len() * self.block + self.rest.len()
    }

    fn get(&self, index: usize) -> usize {
        match index.checked_sub(self.blocks.len() * self.block) {
            Some(beyond) => self.rest.start + beyond,
            None => self.blocks[index / self.block] as usize * self.block + index % self.block,
        }
    }
}

/// How queries are dealt into panels. A *team* is the queries of one key head, for a *span* of tokens that read the
/// same positions but for the causal mask: the whole run, or with selected blocks a single token.
#[derive(Clone, Copy)]
struct Panels {
    kv_heads: usize,
    group: usize,
    span: usize,
    per_team: usize,
    lanes: usize,
    splits: usize,
}

impl Panels {
    fn new(kv_heads: usize, heads: usize, tokens: usize, span: usize, positions: usize) -> Self {
        let group = heads / kv_heads;
        let per_team = (span * group).div_ceil(ROWS);
        let splits = (TASKS / (tokens / span * kv_heads * per_team)).min(positions / LEAST_SPLIT).max(1);
        Self { kv_heads, group, span, per_team, lanes: (span * group).div_ceil(per_team), splits }
    }

    /// The token and head in each lane of a panel.
    fn queries(self, panel: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
        let (team, first) = (panel / self.per_team, panel % self.per_team * self.lanes);
        (first..(first + self.lanes).min(self.span * self.group)).map(move |slot| {
            (
                team / self.kv_heads * self.span + slot / self.group,
                team % self.kv_heads * self.group + slot % self.group,
            )
        })
    }

    /// The index of a query's partial result from one split.
    fn partial(self, token: usize, head: usize, split: usize) -> usize {
        let (team, slot) =
            (token / self.span * self.kv_heads + head / self.group, token % self.span * self.group + head % self.group);
        ((team * self.per_team + slot / self.lanes) * self.splits + split) * self.lanes + slot % self.lanes
    }
}

/// Enough for the partial results of any run of up to `tokens`. A team's panels have under one idle lane each.
pub(super) fn partial_floats(op: &Attention, heads: usize, tokens: usize) -> usize {
    let queries = tokens * heads;
    if queries == 0 {
        0
    } else {
        (queries + queries.div_ceil(8)).max(TASKS * ROWS) * (op.head_width as usize + TRAILER)
    }
}

pub(super) fn attend(
    op: &Queries,
    queries: &[f32],
    cache: Cache,
    selected: Option<Selected>,
    partials: &mut [f32],
    run: Run,
) -> Result<(), Fault> {
    let (set, position, tokens, heads) = (run.arithmetic.set, run.position, run.tokens, op.heads as usize);
    let (width, span) = (queries.len() / (tokens * heads), if selected.is_some() { 1 } else { tokens });
    let gates = run.buffers.read_if::<f32>(op.gated.then_some(op.input), 2 * queries.len())?;
    let output = run.buffers.write::<u16>(op.output, queries.len())?;
    let panels = Panels::new(cache.heads, heads, tokens, span, Positions::new(selected, 0, position + 1).count());
    let task_floats = panels.lanes * (width + TRAILER);
    let partials = &mut partials[..tokens / span * cache.heads * panels.per_team * panels.splits * task_floats];

    run.pool.for_each(runs(partials, task_floats), |mut task, partials| {
        let (panel, split) = (task.index / panels.splits, task.index % panels.splits);
        let Some((last_token, head)) = panels.queries(panel).last() else { return };
        let mut softmax = Softmax::new(width, &mut task.local);
        for (lane, (token, head)) in panels.queries(panel).enumerate() {
            softmax.last_positions[lane] = (position + token) as u32;
            let query = row(queries, width, token * heads + head);
            softmax.queries.iter_mut().zip(query).for_each(|(line, &value)| line.0[lane] = value);
        }
        let positions = Positions::new(selected, last_token, position + last_token + 1);
        let bound = |split: usize| positions.count() * split / panels.splits;
        softmax.read(set, cache, head / panels.group, &positions, bound(split)..bound(split + 1));
        for (lane, partial) in partials.chunks_mut(width + TRAILER).enumerate() {
            let lines = softmax.outputs.iter().chain([&softmax.largest, &softmax.total]);
            partial.iter_mut().zip(lines).for_each(|(value, line)| *value = line.0[lane]);
        }
    });

    let per_task = rows_per_task(4 * width * panels.splits);
    let cells = grid(output, heads * width, Bands::Height(per_task.div_ceil(heads)), per_task * width);
    run.pool.for_each(cells, |mut task, mut cell| {
        let (merged, first_head) = (task.local.take::<f32>(width), cell.columns().start / width);
        for token in cell.rows() {
            for (out, head) in cell.row(token).chunks_mut(width).zip(first_head..) {
                let splits =
                    (0..panels.splits).map(|split| row(partials, width + TRAILER, panels.partial(token, head, split)));
                let largest = splits.clone().fold(f32::MIN, |largest, partial| largest.max(partial[width]));
                let total: f32 = splits.clone().map(|partial| exp(partial[width] - largest) * partial[width + 1]).sum();
                merged.fill(0.0);
                splits.for_each(|partial| vector::add_scaled(merged, exp(partial[width] - largest) / total, partial));
                if let Some(gates) = gates {
                    vector::gate(set, merged, row(gates, width, 2 * (token * heads + head) + 1));
                }
                vector::narrow(set, merged, out);
            }
        }
    });
    Ok(())
}

/// One panel's running softmax.
struct Softmax<'a> {
    queries: &'a mut [Line],
    last_positions: [u32; ROWS],
    outputs: &'a mut [Line],
    largest: Line,
    total: Line,
    scores: &'a mut [Line],
    slab: &'a mut [f32],
}

impl<'a> Softmax<'a> {
    fn new(width: usize, local: &mut Scratch<'a>) -> Self {
        let lines = local.take(2 * width);
        lines.fill(Line::ZERO);
        let (queries, outputs) = lines.split_at_mut(width);
        let (scores, slab) = (local.take(SLAB), local.take(SLAB * width));
        Self {
            queries,
            last_positions: [0; ROWS],
            outputs,
            largest: Line([f32::MIN; ROWS]),
            total: Line::ZERO,
            scores,
            slab,
        }
    }

    fn read(&mut self, set: Supported, cache: Cache, kv_head: usize, positions: &Positions, indices: Range<usize>) {
        let width = self.queries.len();
        let list = |first: usize, list: &mut [usize; SLAB]| {
            list.iter_mut().zip(first..indices.end).for_each(|(slot, index)| *slot = positions.get(index));
        };
        let mut next = [0; SLAB];
        list(indices.start, &mut next);
        for first in indices.clone().step_by(SLAB) {
            let (present, count) = (next, SLAB.min(indices.end - first));
            let (present, slab) = (&present[..count], count * width);
            list(first + SLAB, &mut next);

            decode_rows(set, cache, 2 * kv_head, present, &next, &mut self.slab[..slab]);
            self.scores.fill(Line::ZERO);
            let keys = Strided { values: self.slab, rows: &IN_ORDER[..count], row_stride: width, column_stride: 1 };
            accumulate(set, self.queries, keys, self.scores);
            weigh(set, self, present);
            decode_rows(set, cache, 2 * kv_head + 1, present, &next, &mut self.slab[..slab]);
            let values = Strided { values: self.slab, rows: &IN_ORDER[..width], row_stride: 1, column_stride: width };
            accumulate(set, &self.scores[..count], values, self.outputs);
        }
    }
}

vectorised! {
    /// Decodes row `which` of each position, and fetches that of each one to come.
    fn decode_rows<S>(cache: Cache, which: usize, positions: &[usize], to_come: &[usize], out: &mut [f32]) {
        let width = out.len() / positions.len();
        for ((out, position), later) in out.chunks_exact_mut(width).zip(positions).zip(to_come) {
            prefetch_all::<S>(bytemuck::cast_slice(cache.row(*later, which)));
            kv_row::decode::<S>(cache.format, cache.row(*position, which), out);
        }
    }

    /// Turns scores into weights, relative to the largest score so far.
    fn weigh<S>(softmax: &mut Softmax, positions: &[usize]) {
        let (scores, last) = (&mut softmax.scores[..positions.len()], softmax.last_positions);
        let mut largest = softmax.largest.0;
        for (scores, &position) in scores.iter_mut().zip(positions) {
            // The first lane's token is the earliest.
            if position as u32 > last[0] {
                let masked = scores.0.iter_mut().zip(last).take_while(|(_, last)| position as u32 > *last);
                masked.for_each(|(score, _)| *score = f32::NEG_INFINITY);
            }
        }
        for part in 0..ROWS / S::LANES {
            let lanes = &mut largest[part * S::LANES..];
            let mut most = Floats::<S>::load(lanes);
            for scores in scores.iter() {
                most = Floats::load(&scores.0[part * S::LANES..]).max(most);
            }
            most.store(lanes);
        }
        let (mut shrink, mut total) = (softmax.largest.0, softmax.total.0);
        for lane in 0..ROWS {
            shrink[lane] = exp(shrink[lane] - largest[lane]);
            total[lane] *= shrink[lane];
        }
        for scores in scores {
            for lane in 0..ROWS {
                scores.0[lane] = exp(scores.0[lane] - largest[lane]);
                total[lane] += scores.0[lane];
            }
        }
        (softmax.largest.0, softmax.total.0) = (largest, total);
        for outputs in softmax.outputs.iter_mut() {
            for part in 0..ROWS / S::LANES {
                let lanes = &mut outputs.0[part * S::LANES..];
                (Floats::<S>::load(lanes) * Floats::load(&shrink[part * S::LANES..])).store(lanes);
            }
        }
    }
}
