//! Block keys, and the exact choice of each token's best blocks.

use super::matmul::{IN_ORDER, Strided, accumulate};
use super::parts::{Bands, Cell, grid, rows_per_task, runs};
use super::ring::Ring;
use super::rope::{Frequencies, Rotation};
use super::scratch::Scratch;
use super::top_k::{self, Candidate};
use super::vector::{self, row};
use super::{Fault, Run};
use crate::simd::Supported;
use crate::tile::{Line, ROWS};
use strata_plan::abi::Row;
use strata_plan::op::{Indexer, Selection};

/// Tokens that are scored together, so that scratch space does not grow with the chunk.
const BATCH: usize = 32;
/// Block keys that are widened at a time, and that make a task.
const SLAB: usize = 32;
const STRIP: usize = 8 * SLAB;

/// Adds the keys of the blocks that the run completes, and gives all keys so far.
pub(super) fn add_block_keys<'a>(
    op: &Indexer,
    epsilon: f32,
    frequencies: &Frequencies,
    run: &mut Run<'a>,
) -> Result<&'a [u16], Fault> {
    let (set, width, block) = (run.arithmetic.set, op.width as usize, op.block as usize);
    let norm_weight = run.buffers.read::<f32>(op.norm_weight, width)?;
    let ring = Ring::new(op.ring, op.ring_length(), width, run.buffers.read(op.raw_keys, run.tokens * width)?, run)?;
    let keys = run.buffers.write::<u16>(op.block_keys, (run.position + run.tokens) / block * width)?;
    let (rows, length) = (run.rows, op.ring_length() as usize);
    let mut rope_ring = op.rope_ring.map(|ring| run.buffers.write::<[u32; 4]>(ring, length)).transpose()?;
    let rope_at = |position: usize| match (position.checked_sub(rows[0].position as usize), &rope_ring) {
        (Some(token), _) => rows[token].rope,
        (None, Some(ring)) => [0, 1, 2].map(|axis| ring[position % length][axis]),
        (None, None) => [position as u32; 3],
    };
    let (first, blocks) = (run.position / block, rows_per_task(2 * block * width));
    run.pool.for_each(runs(&mut keys[first * width..], blocks * width), |mut task, keys| {
        let mut rotation = Rotation::new(frequencies, &mut task.local);
        let (mean, key) = (task.local.take(width), task.local.take(width));
        for (out, index) in keys.chunks_mut(width).zip(first + task.index * blocks..) {
            mean.fill(0.0);
            (index * block..(index + 1) * block).for_each(|position| vector::add_scaled(mean, 1.0, ring.at(position)));
            vector::scale(mean, 1.0 / block as f32);
            vector::normalise(set, mean, norm_weight, epsilon, key);
            rotation.go_to(rope_at(index * block));
            rotation.rotate(key);
            vector::narrow(set, key, out);
        }
    });
    ring.store();
    if let Some(ring) = &mut rope_ring {
        for &Row { position, rope: [time, height, width], .. } in rows.iter().rev().take(length) {
            ring[position as usize % length] = [time, height, width, 0];
        }
    }
    Ok(keys)
}

pub(super) struct Space<'a> {
    width: usize,
    block: usize,
    heads: usize,
    /// Panels of `width` lines, whose lanes are the heads of one token after another.
    queries: &'a mut [Line],
    scores: &'a mut [f32],
    candidates: &'a mut [Candidate],
}

impl<'a> Space<'a> {
    pub fn take(indexer: &Indexer, op: &Selection, tokens: usize, context: usize, scratch: &mut Scratch<'a>) -> Self {
        let (width, block, heads) = (indexer.width as usize, indexer.block.max(1) as usize, op.heads as usize);
        Self {
            width,
            block,
            heads,
            queries: scratch.take((tokens * heads).div_ceil(ROWS) * width),
            scores: scratch.take(tokens.min(BATCH) * (context / block)),
            candidates: scratch.take(tokens.min(BATCH) * top_k::room(op.kept as usize)),
        }
    }

    pub fn prepare_queries(
        &mut self,
        op: &Selection,
        epsilon: f32,
        frequencies: &Frequencies,
        run: &mut Run,
    ) -> Result<(), Fault> {
        let (set, rows, tokens, width, heads) = (run.arithmetic.set, run.rows, run.tokens, self.width, self.heads);
        let queries = run.buffers.read::<f32>(op.queries, tokens * heads * width)?;
        let norm_weight = run.buffers.read::<f32>(op.norm_weight, width)?;
        run.pool.for_each(runs(self.queries, heads * width), |mut task, panels| {
            let mut rotation = Rotation::new(frequencies, &mut task.local);
            let (query, halves) = (task.local.take(width), task.local.take(width));
            panels.fill(Line::ZERO);
            for (slot, index) in (0..ROWS * heads).zip(task.index * ROWS * heads..tokens * heads) {
                if index.is_multiple_of(heads) {
                    rotation.go_to(rows[index / heads].rope);
                }
                vector::normalise(set, row(queries, width, index), norm_weight, epsilon, query);
                rotation.rotate(query);
                vector::narrow(set, query, halves);
                vector::widen(set, halves, query);
                panels[slot / ROWS * width..]
                    .iter_mut()
                    .zip(&*query)
                    .for_each(|(line, &value)| line.0[slot % ROWS] = value);
            }
        });
        Ok(())
    }

    /// Gives `[tokens][kept]` blocks.
    pub fn select<'b>(self, op: &Selection, keys: &[u16], run: &mut Run<'b>) -> Result<&'b [u32], Fault> {
        let Self { width, block, heads, queries, scores, candidates } = self;
        let (set, kept) = (run.arithmetic.set, op.kept as usize);
        let selected = run.buffers.write::<u32>(op.blocks, run.tokens * kept)?;
        for (lists, first) in selected.chunks_mut(BATCH * kept).zip((0..).step_by(BATCH)) {
            let (position, tokens) = (run.position + first, lists.len() / kept);
            let blocks = (position + tokens) / block;
            let scores = &mut scores[..tokens * blocks];
            if blocks > kept {
                let panels = &queries[first * heads / ROWS * width..][..(tokens * heads).div_ceil(ROWS) * width];
                run.pool.for_each(grid(scores, blocks, Bands::Height(tokens), STRIP), |task, cell| {
                    score(set, panels, heads, keys, width, cell, task.local);
                });
            }
            let per_task = rows_per_task(blocks);
            let parts = (
                runs(lists, per_task * kept),
                runs(&mut candidates[..tokens * top_k::room(kept)], per_task * top_k::room(kept)),
            );
            run.pool.for_each(parts, |task, (lists, room)| {
                for (list, token) in lists.chunks_mut(kept).zip(task.index * per_task..) {
                    choose(&row(scores, blocks, token)[..(position + token + 1) / block], room, list);
                }
            });
        }
        Ok(selected)
    }
}

/// Fills a cell of the `[tokens][blocks]` scores.
fn score(
    set: Supported,
    panels: &[Line],
    heads: usize,
    keys: &[u16],
    width: usize,
    mut cell: Cell<f32>,
    mut local: Scratch,
) {
    let (slab, sums) = (local.take::<f32>(SLAB * width), local.take::<Line>(SLAB));
    let (tokens, blocks) = (cell.rows(), cell.columns());
    tokens.clone().for_each(|token| cell.row(token).fill(0.0));
    for first in blocks.clone().step_by(SLAB) {
        let count = SLAB.min(blocks.end - first);
        vector::widen(set, &keys[first * width..], &mut slab[..count * width]);
        let keys = Strided { values: slab, rows: &IN_ORDER[..count], row_stride: width, column_stride: 1 };
        for (index, panel) in panels.chunks(width).enumerate() {
            sums.fill(Line::ZERO);
            accumulate(set, panel, keys, sums);
            sums.iter_mut().for_each(|line| line.0 = line.0.map(|product| if product > 0.0 { product } else { 0.0 }));
            for (lane, slot) in (0..ROWS).zip(index * ROWS..tokens.end * heads) {
                let scores = &mut cell.row(slot / heads)[first - blocks.start..];
                scores.iter_mut().zip(&sums[..count]).for_each(|(score, line)| *score += line.0[lane]);
            }
        }
    }
}

/// Does not look at the scores if all their blocks are kept.
fn choose(scores: &[f32], room: &mut [Candidate], list: &mut [u32]) {
    if scores.len() <= list.len() {
        list.iter_mut()
            .zip(0..)
            .for_each(|(slot, index)| *slot = if index < scores.len() { index as u32 } else { u32::MAX });
        return;
    }
    let best = top_k::best(scores, list.len(), &mut room[..top_k::room(list.len())]);
    list.iter_mut().zip(best).for_each(|(slot, candidate)| *slot = candidate.index());
    list.sort_unstable();
}
