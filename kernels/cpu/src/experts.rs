//! Gated networks applied to lists of tokens, in two passes over the pool however many networks there are.
//!
//! The first pass is cut by expert and hidden unit. The second is cut by output column, and each task goes through all
//! experts in order, so no sum is shared between threads or depends on their number.

use super::Arithmetic;
use super::activations::{Activations, quantise_if_fast};
use super::linear::{BAND, Join, consecutive, tiles_per_task};
use super::matmul::{BATCH, Multiplier};
use super::parts::{Bands, grid, runs};
use super::pool::{Poll, Pool};
use super::scratch::Scratch;
use super::vector;
use crate::tile::{GROUP, Line, ROWS, Repacked};
use std::ops::Range;
use strata_plan::op::{Routed, Shape};
use strata_quant::layout::{expert_bytes, matrix_bytes};

/// One expert to apply to one token.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ExpertJob {
    pub token: u32,
    pub expert: u32,
    pub weight: f32,
}

const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

/// The gate, up and down matrices of some networks of one shape.
#[derive(Clone, Copy)]
pub(super) struct Networks<'a> {
    /// For each matrix: its shape, and the bytes from the first network's on.
    matrices: [(Shape, &'a [u8]); 3],
    stride: usize,
}

impl<'a> Networks<'a> {
    pub fn routed(op: &Routed, blobs: &'a [u8]) -> Self {
        let (gate, up) = (matrix_bytes(op.gate) as usize, matrix_bytes(op.up) as usize);
        let from = |offset: usize| blobs.get(offset..).unwrap_or_default();
        Self {
            matrices: [(op.gate, blobs), (op.up, from(gate)), (op.down, from(gate + up))],
            stride: expert_bytes(op) as usize,
        }
    }

    pub fn single(matrices: [Repacked<'a>; 3]) -> Self {
        Self { matrices: matrices.map(|matrix| (matrix.shape, matrix.bytes)), stride: 0 }
    }

    fn matrix(&self, network: u32, which: usize) -> Repacked<'a> {
        let (shape, bytes) = self.matrices[which];
        Repacked::new(shape, &bytes[network as usize * self.stride..])
    }
}

/// Jobs sorted by network and cut into bands, each of one network, and the jobs' hidden units.
pub(super) struct Jobs<'a> {
    counts: &'a mut [u32],
    tokens: &'a mut [u32],
    weights: &'a mut [f32],
    bands: usize,
    band_networks: &'a mut [u32],
    band_bounds: &'a mut [u32],
    hidden: Activations<'a>,
}

impl<'a> Jobs<'a> {
    pub fn take(networks: u32, jobs: usize, hidden_width: u32, scratch: &mut Scratch<'a>) -> Self {
        Self {
            counts: scratch.take(networks as usize),
            tokens: scratch.take(jobs),
            weights: scratch.take(jobs),
            bands: 0,
            band_networks: scratch.take(jobs),
            band_bounds: scratch.take(jobs + 1),
            hidden: Activations::take(jobs, hidden_width, scratch),
        }
    }

    pub fn largest_hidden(&self) -> f32 {
        self.hidden.floats.iter().fold(0.0, |largest, value| value.abs().max(largest))
    }

    pub fn sort(&mut self, jobs: impl Iterator<Item = ExpertJob> + Clone) {
        self.counts.fill(0);
        jobs.clone().for_each(|job| self.counts[job.expert as usize] += 1);
        let mut end = 0;
        for (count, network) in self.counts.iter_mut().zip(0..).filter(|(count, _)| **count > 0) {
            // The count becomes the place of the network's next job.
            (*count, end) = (end, end + *count);
            for start in (*count..end).step_by(BAND) {
                (self.band_networks[self.bands], self.band_bounds[self.bands]) = (network, start);
                self.bands += 1;
            }
        }
        self.band_bounds[self.bands] = end;
        for job in jobs {
            let place = &mut self.counts[job.expert as usize];
            (self.tokens[*place as usize], self.weights[*place as usize]) = (job.token, job.weight);
            *place += 1;
        }
    }
}

/// The routed experts and the dense network, or one of them.
pub(super) type Banks<'a> = [Option<(Networks<'a>, Jobs<'a>)>; 2];

pub(super) fn sums_space<'a>(tokens: usize, width: u32, scratch: &mut Scratch<'a>) -> &'a mut [Line] {
    scratch.take(tokens * (width as usize).div_ceil(ROWS))
}

fn batches(jobs: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    jobs.clone().step_by(BATCH).map(move |first| first..jobs.end.min(first + BATCH))
}

/// Leaves `silu(gate input) * (up input)` for every job.
pub(super) fn fill_hidden(pool: &mut Pool, poll: Poll, arithmetic: Arithmetic, input: &Activations, banks: &mut Banks) {
    let (mut lists, mut grids) = ([None; 2], [None, None]);
    for (which, bank) in banks.iter_mut().enumerate() {
        let Some((networks, Jobs { tokens, bands, band_networks, band_bounds, hidden, .. })) = bank else { continue };
        let tiles = tiles_per_task(pool, networks.matrices[GATE].0, *bands, tokens.len());
        let (bands, groups) = (Bands::Bounds(&band_bounds[..=*bands]), (tiles * ROWS).div_ceil(GROUP));
        let floats = grid(hidden.floats, hidden.columns, bands, groups * GROUP);
        grids[which] = Some((floats, grid(hidden.groups, hidden.columns / GROUP, bands, groups)));
        lists[which] = Some((*networks, &**tokens, &**band_networks));
    }
    pool.for_each_polling(grids, poll, |mut task, (which, (mut floats, mut groups))| {
        let Some((networks, tokens, band_networks)) = lists[which] else { return };
        let [gate, up] = [GATE, UP].map(|which| networks.matrix(band_networks[floats.band()], which));
        let mut multiplier = Multiplier::new(arithmetic, &mut task.local);
        let (gates, tiles) =
            (task.local.take::<Line>(BATCH), floats.columns().start / ROWS..floats.columns().end / ROWS);
        for jobs in batches(floats.rows()) {
            let (tokens, gates) = (&tokens[jobs.clone()], &mut gates[..jobs.len()]);
            for index in tiles.clone() {
                gates.copy_from_slice(multiplier.multiply(
                    &gate.tile(index).followed_by(Some(up.tile(index))),
                    input,
                    tokens,
                ));
                vector::scale(bytemuck::cast_slice_mut(gates), gate.factor);
                vector::silu(arithmetic.set, bytemuck::cast_slice_mut(gates));
                let next = tiles.contains(&(index + 1)).then(|| gate.tile(index + 1));
                let ups = multiplier.multiply(&up.tile(index).followed_by(next), input, tokens);
                for ((job, gates), ups) in jobs.clone().zip(&*gates).zip(ups) {
                    let out = &mut floats.row(job)[(index - tiles.start) * ROWS..][..ROWS];
                    out.iter_mut().zip(&gates.0).zip(&ups.0).for_each(|((out, gate), value)| {
                        *out = vector::saturate(gate * up.factor * value, arithmetic.hidden_limit)
                    });
                }
            }
            jobs.for_each(|job| quantise_if_fast(arithmetic, floats.row(job), groups.row(job)));
        }
    });
}

/// Adds each job's weight times `down hidden` to its token's rows of `residual`.
pub(super) fn add_outputs(
    pool: &mut Pool,
    poll: Poll,
    arithmetic: Arithmetic,
    banks: &Banks,
    sums: &mut [Line],
    residual: &mut [f32],
    join: Join,
) {
    let Some((networks, jobs)) = banks.iter().flatten().next() else { return };
    let (shape, width) = (networks.matrices[DOWN].0, networks.matrices[DOWN].0.rows as usize);
    let (tokens, strip) = (residual.len() / (join.streams * width), tiles_per_task(pool, shape, 1, jobs.tokens.len()));
    let cells = grid(residual, width, Bands::Height(tokens * join.streams), strip * ROWS);
    pool.for_each_polling((cells, runs(sums, strip * tokens)), poll, |mut task, (mut cell, sums)| {
        let mut multiplier = Multiplier::new(arithmetic, &mut task.local);
        let tiles = cell.columns().start / ROWS..cell.columns().end.div_ceil(ROWS);
        sums.fill(Line::ZERO);
        let bands = banks.iter().flatten().flat_map(|(networks, jobs)| {
            (0..jobs.bands).map(move |band| (networks.matrix(jobs.band_networks[band], DOWN), jobs, band))
        });
        let mut bands = bands.peekable();
        while let Some((down, jobs, band)) = bands.next() {
            let next_band = bands.peek().map(|(down, ..)| down.tile(tiles.start));
            for batch in batches(jobs.band_bounds[band] as usize..jobs.band_bounds[band + 1] as usize) {
                let rows = &consecutive(batch.start)[..batch.len()];
                for (index, sums) in tiles.clone().zip(sums.chunks_mut(tokens)) {
                    let next = if tiles.contains(&(index + 1)) { Some(down.tile(index + 1)) } else { next_band };
                    let projections = multiplier.multiply(&down.tile(index).followed_by(next), &jobs.hidden, rows);
                    for (job, product) in batch.clone().zip(projections) {
                        vector::add_scaled(
                            &mut sums[jobs.tokens[job] as usize].0,
                            jobs.weights[job] * down.factor,
                            &product.0,
                        );
                    }
                }
            }
        }
        for token in 0..tokens {
            (0..tiles.len())
                .for_each(|tile| join.add(&mut cell, token, tile * ROWS, 1.0, &sums[tile * tokens + token].0));
        }
    });
}
