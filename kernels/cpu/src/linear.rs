//! Products of whole matrices with every token.

use super::activations::Activations;
use super::matmul::{BATCH, Multiplier};
use super::parts::{Bands, Cell, grid};
use super::pool::{Pool, Task};
use super::scratch::Scratch;
use super::vector::add_scaled;
use super::{Arithmetic, Fault, Operator, Run, limits};
use crate::tile::{ROWS, Repacked};
use std::ops::Range;
use strata_plan::op::{Linear, LinearAdd, Projection, Shape, Update};
use strata_quant::layout::{matrix_bytes, tiles};

/// The most input rows in one task.
pub(super) const BAND: usize = 4 * BATCH;
/// Matrices that share one pass over the pool.
const TOGETHER: usize = 4;

/// A matrix, and its `[input rows][matrix rows]` result.
pub(super) type Target<'a> = (Repacked<'a>, &'a mut [f32]);

pub(super) fn input_space<'a>(projections: &[Projection], tokens: usize, scratch: &mut Scratch<'a>) -> Activations<'a> {
    Activations::take(tokens, projections.first().map_or(0, |first| first.matrix.shape.columns), scratch)
}

impl Operator for Linear {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::at_most("number of projections", self.projections.len() as u64, limits::MAX_COUNT)
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        input_space(&self.projections, tokens, scratch);
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        linear(self, run)
    }
}

fn linear(op: &Linear, mut run: Run) -> Result<(), Fault> {
    let mut input = input_space(&op.projections, run.tokens, &mut run.scratch);
    input.fill_from_halves(run.pool, run.arithmetic, run.buffers.read(op.input, input.floats.len())?);
    for projections in op.projections.chunks(TOGETHER) {
        let mut targets = [const { None }; TOGETHER];
        for (slot, projection) in targets.iter_mut().zip(projections) {
            *slot = Some(target(projection, &run)?);
        }
        multiply_all(run.pool, run.arithmetic, &input, op.scale, targets);
    }
    Ok(())
}

pub(super) fn target<'a>(projection: &Projection, run: &Run<'a>) -> Result<Target<'a>, Fault> {
    let output = run.buffers.write(projection.output, run.tokens * projection.matrix.shape.rows as usize)?;
    Ok((run.buffers.matrix(projection.matrix)?, output))
}

impl Operator for LinearAdd {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.update.residual)
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        Activations::take(tokens, self.matrix.shape.columns, scratch);
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        linear_add(self, run)
    }
}

fn linear_add(op: &LinearAdd, mut run: Run) -> Result<(), Fault> {
    let mut input = Activations::take(run.tokens, op.matrix.shape.columns, &mut run.scratch);
    input.fill_from_halves(run.pool, run.arithmetic, run.buffers.read(op.input, input.floats.len())?);
    let (matrix, (residual, join)) = (run.buffers.matrix(op.matrix)?, Join::new(&op.update, &run)?);
    let strip = ROWS * tiles_per_task(run.pool, matrix.shape, run.tokens.div_ceil(BAND), run.tokens);
    let cells = grid(residual, matrix.shape.rows as usize, Bands::Height(BAND * join.streams), strip);
    run.pool.for_each(cells, |task, mut cell| {
        let tokens = cell.rows().start / join.streams..cell.rows().end / join.streams;
        sweep(task, run.arithmetic, &matrix, &input, tokens, cell.columns(), |token, column, sums| {
            join.add(&mut cell, token, column, matrix.factor, sums);
        });
    });
    Ok(())
}

/// Sets each target to `scale` times its matrix's product with every row of `input`.
pub(super) fn multiply_all<const N: usize>(
    pool: &mut Pool,
    arithmetic: Arithmetic,
    input: &Activations,
    scale: f32,
    targets: [Option<Target>; N],
) {
    let rows = input.floats.len() / input.columns;
    let matrices = targets.each_ref().map(|target| target.as_ref().map(|(matrix, _)| *matrix));
    let grids = targets.map(|target| {
        let (Repacked { shape, .. }, output) = target?;
        let strip = ROWS * tiles_per_task(pool, shape, rows.div_ceil(BAND), rows);
        Some(grid(output, shape.rows as usize, Bands::Height(BAND), strip))
    });
    pool.for_each(grids, |task, (which, mut cell)| {
        let Some(matrix) = &matrices[which] else { return };
        sweep(task, arithmetic, matrix, input, cell.rows(), cell.columns(), |row, column, sums| {
            cell.row(row)[column..].iter_mut().zip(sums).for_each(|(out, sum)| *out = scale * matrix.factor * sum);
        });
    });
}

/// Cuts a matrix so that, over `bands` bands of `rows` input rows in all, each thread gets a few tasks, none of which
/// is too small to be worth handing over, and whose weights stay in the L2 cache if they are read again.
pub(super) fn tiles_per_task(pool: &Pool, shape: Shape, bands: usize, rows: usize) -> usize {
    let tiles = tiles(shape) as usize;
    let tile_bytes = matrix_bytes(shape) as usize / tiles;
    let even = tiles.div_ceil((4 * pool.threads()).div_ceil(bands.max(1)));
    let least = (16_384 * bands).div_ceil(ROWS * shape.columns as usize * rows.max(1));
    let most = if rows > BATCH { (256 << 10) / tile_bytes } else { tiles };
    even.min(most).max(least).max(1)
}

/// Multiplies some rows of a matrix with some of the input, and gives `emit` each input row's sums for each tile,
/// with the tile's place among those rows.
pub(super) fn sweep(
    mut task: Task,
    arithmetic: Arithmetic,
    matrix: &Repacked,
    input: &Activations,
    input_rows: Range<usize>,
    matrix_rows: Range<usize>,
    mut emit: impl FnMut(usize, usize, &[f32; ROWS]),
) {
    let mut multiplier = Multiplier::new(arithmetic, &mut task.local);
    let tiles = matrix_rows.start / ROWS..matrix_rows.end.div_ceil(ROWS);
    for first in input_rows.clone().step_by(BATCH) {
        let rows = &consecutive(first)[..BATCH.min(input_rows.end - first)];
        for index in tiles.clone() {
            let tile = matrix.tile(index).followed_by(tiles.contains(&(index + 1)).then(|| matrix.tile(index + 1)));
            for (sums, row) in multiplier.multiply(&tile, input, rows).iter().zip(first..) {
                emit(row, (index - tiles.start) * ROWS, &sums.0);
            }
        }
    }
}

pub(super) fn consecutive(first: usize) -> [u32; BATCH] {
    std::array::from_fn(|i| (first + i) as u32)
}

/// How results join a residual that is seen as `[tokens * streams][width]`.
#[derive(Clone, Copy)]
pub(super) struct Join<'a> {
    pub streams: usize,
    weights: Option<&'a [f32]>,
    scale: f32,
}

impl<'a> Join<'a> {
    pub const PLAIN: Self = Self { streams: 1, weights: None, scale: 1.0 };

    /// Also gives the residual.
    pub fn new(update: &Update, run: &Run<'a>) -> Result<(&'a mut [f32], Self), Fault> {
        let streams = update.residual.streams as usize;
        let residual =
            run.buffers.write(update.residual.buffer, run.tokens * streams * update.residual.width as usize)?;
        let weights = run.buffers.read_if(update.weights, run.tokens * streams)?;
        Ok((residual, Self { streams, weights, scale: update.scale }))
    }

    /// Adds `factor * values` from the cell's column `column` on.
    pub fn add(&self, cell: &mut Cell<f32>, token: usize, column: usize, factor: f32, values: &[f32; ROWS]) {
        for row in token * self.streams..(token + 1) * self.streams {
            let weight = self.weights.map_or(1.0, |weights| weights[row]);
            add_scaled(&mut cell.row(row)[column..], self.scale * weight * factor, values);
        }
    }
}
