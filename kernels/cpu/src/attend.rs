//! Softmax attention over the cache.
//!
//! Up to 16 queries that read the same keys form a *panel*. When there are few panels, their positions are split over
//! several tasks, which are then merged. A task takes a *bundle* of panels through the positions together: those of
//! one key head share its decoding, and those of several read the cache in longer runs.

use super::parts::{Bands, grid, rows_per_task};
use super::scratch::Scratch;
use super::softmax::{Narrow, Query, Rows, SLAB, Softmax, TRAILER, Wide};
use super::vector::{self, exp, prefetch_all, row};
use super::{Fault, Run, kv_row};
use crate::simd::{Supported, vectorised};
use crate::tile::ROWS;
use std::ops::Range;
use strata_plan::op::{Attention, KvFormat, Queries};

/// Positions are split until there are this many partial results. It does not follow the threads, so neither do the
/// results.
const PARTIALS: usize = 512;
const MOST_SPLITS: usize = 16;
const LEAST_SPLIT: usize = 128;
const MOST_BUNDLED: usize = 8;
/// The most that a bundle's head widths add up to, which keeps it within a thread's own space.
const BUNDLE_WIDTH: usize = 512;

/// A position's rows are each head's key, then its value.
#[derive(Clone, Copy)]
pub(super) struct Cache<'a> {
    pub units: &'a [u16],
    pub format: KvFormat,
    pub heads: usize,
    pub row_units: usize,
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
    count: usize,
    splits: usize,
}

impl Panels {
    fn new(kv_heads: usize, heads: usize, tokens: usize, span: usize, positions: usize) -> Self {
        let group = heads / kv_heads;
        let per_team = (span * group).div_ceil(ROWS);
        let (lanes, count) = ((span * group).div_ceil(per_team), tokens / span * kv_heads * per_team);
        let splits = (PARTIALS / (count * lanes)).min(positions / LEAST_SPLIT).clamp(1, MOST_SPLITS);
        Self { kv_heads, group, span, per_team, lanes, count, splits }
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
        (split * self.count + team * self.per_team + slot / self.lanes) * self.lanes + slot % self.lanes
    }
}

/// Enough for the partial results of any run of up to `tokens`. A team's panels have under one idle lane each.
pub(super) fn partial_floats(op: &Attention, heads: usize, tokens: usize) -> usize {
    let queries = tokens * heads;
    if queries == 0 { 0 } else { (queries + queries.div_ceil(8)).max(PARTIALS) * (op.head_width as usize + TRAILER) }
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
    let (panel_floats, per_span) = (panels.lanes * (width + TRAILER), cache.heads * panels.per_team);
    let partials = &mut partials[..panels.splits * panels.count * panel_floats];
    let bundle = (panels.splits * panels.count / (2 * run.pool.threads())).min(BUNDLE_WIDTH / width);
    let bundle = 1 << bundle.clamp(1, MOST_BUNDLED).ilog2();

    let cells = grid(partials, per_span * panel_floats, Bands::Height(1), bundle * panel_floats);
    run.pool.for_each(cells, |mut task, mut cell| {
        let band = cell.band();
        let (split, span_index) = (band / (tokens / span), band % (tokens / span));
        let first_panel = span_index * per_span + cell.columns().start / panel_floats;
        let last_token = (span_index + 1) * span - 1;
        let positions = Positions::new(selected, last_token, position + last_token + 1);
        let bound = |split: usize| positions.count() * split / panels.splits;
        let members = cell.row(band).chunks_mut(panel_floats).zip(first_panel..).filter_map(|(partials, panel)| {
            let (token, head) = panels.queries(panel).last()?;
            let end = bound(split + 1).min(positions.count() - (last_token - token));
            let queries = panels.queries(panel).map(move |(token, head)| Query {
                values: row(queries, width, token * heads + head),
                last_position: position + token,
            });
            Some((Member { kv_head: head / panels.group, end, partials }, queries))
        });
        let reading = Reading { set, cache, positions: &positions, first: bound(split), width };
        if Narrow::suits(panels.lanes, width, cache.format) {
            reading.feed::<Narrow>(members, &mut task.local);
        } else {
            reading.feed::<Wide>(members, &mut task.local);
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

/// A panel in a bundle.
struct Member<'a> {
    kv_head: usize,
    /// The index of the first position that it does not read.
    end: usize,
    partials: &'a mut [f32],
}

/// One task's way through the cache, from the position with index `first`.
struct Reading<'a> {
    set: Supported,
    cache: Cache<'a>,
    positions: &'a Positions<'a>,
    first: usize,
    width: usize,
}

impl Reading<'_> {
    fn feed<'a, 'l, F: Softmax<'l>>(
        self,
        members: impl Iterator<Item = (Member<'a>, impl Iterator<Item = Query<'a>> + Clone)>,
        local: &mut Scratch<'l>,
    ) {
        let Self { set, cache, positions, first, width } = self;
        let (mut bundle, mut heads, mut end) = ([const { None }; MOST_BUNDLED], cache.heads..0, first);
        for (slot, (member, queries)) in bundle.iter_mut().zip(members) {
            (heads, end) = (heads.start.min(member.kv_head)..member.kv_head + 1, end.max(member.end));
            *slot = Some((member, F::new(queries, width, local)));
        }
        let (rows, row_units) = (2 * heads.start..2 * heads.end, cache.row_units);
        // Gives a slab's positions, and lists their rows in the order of memory, which is the fastest to fetch.
        let list = |first: usize, starts: &mut [usize]| {
            let mut list = [0; SLAB];
            for ((slot, starts), index) in list.iter_mut().zip(starts.chunks_mut(rows.len())).zip(first..end) {
                *slot = positions.get(index);
                let first_row = *slot * 2 * cache.heads + rows.start;
                starts.iter_mut().zip(first_row..).for_each(|(start, row)| *start = row * row_units);
            }
            list
        };
        let (slab, ahead) = (local.take(SLAB * width), local.take(SLAB * rows.len()));
        ahead.fill(0);
        let mut next = list(first, ahead);
        fetch_rows(set, cache, ahead);
        for first in (first..end).step_by(SLAB) {
            let present = std::mem::replace(&mut next, list(first + SLAB, ahead));
            let starts = present.map(|position| position * 2 * cache.heads * row_units);
            for (which, ahead) in rows.clone().zip(ahead.as_chunks().0) {
                let (units, count) = (&cache.units[which * row_units..], SLAB.min(end - first));
                let stored = Rows { units, starts: &starts[..count], cache: cache.units, ahead, floats: &[] };
                if F::TAKES_FLOATS {
                    decode_rows(set, cache, &stored, &mut slab[..count * width]);
                }
                let readers = bundle.iter_mut().flatten().filter(|(member, _)| member.kv_head == which / 2);
                for (member, softmax) in readers.filter(|(member, _)| member.end > first) {
                    let count = count.min(member.end - first);
                    let rows = Rows { starts: &starts[..count], floats: &slab[..count * width], ..stored };
                    match which % 2 {
                        0 => softmax.add_keys(set, &rows, &present[..count]),
                        _ => softmax.add_values(set, &rows),
                    }
                }
            }
        }
        bundle.into_iter().flatten().for_each(|(member, softmax)| softmax.finish(member.partials));
    }
}

vectorised! {
    fn fetch_rows<S>(cache: Cache, starts: &[usize]) {
        for &start in starts {
            prefetch_all::<S>(bytemuck::cast_slice(&cache.units[start..][..cache.row_units]));
        }
    }

    fn decode_rows<S>(cache: Cache, rows: &Rows, out: &mut [f32]) {
        let width = out.len() / rows.starts.len();
        for ((out, &start), &later) in out.chunks_exact_mut(width).zip(rows.starts).zip(rows.ahead) {
            prefetch_all::<S>(bytemuck::cast_slice(&rows.cache[later..][..cache.row_units]));
            kv_row::decode::<S>(cache.format, &rows.units[start..][..cache.row_units], out);
        }
    }
}
