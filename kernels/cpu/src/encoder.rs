//! The operations of an image encoder.

use super::activations::Activations;
use super::linear::{BAND, sweep, tiles_per_task};
use super::parts::{Bands, grid, rows_per_task, runs};
use super::rope::{Frequencies, Rotation};
use super::scratch::Scratch;
use super::softmax::{Query, Rows, SLAB, Softmax, TRAILER, Wide};
use super::vector::{self, exp, row, sigmoid};
use super::{Fault, Operator, Run, limits};
use crate::simd::vectorised;
use crate::tile::ROWS;
use strata_plan::abi::Row;
use strata_plan::op::{Affine, Epilogue, LayerNorm, PatchAttention, PositionEmbedding, padded};

/// Panels of queries that go through the keys together, which are then fetched once.
const PANELS: usize = 4;
/// The panels of heads this wide fit a thread's own space.
const MAX_HEAD_WIDTH: u64 = 256;

/// A patch's time, row and column.
fn place(rows: &[Row], merge: u32, patch: usize) -> [u32; 3] {
    let (within, [_, y, x]) = (patch as u32 % (merge * merge), rows[patch / (merge * merge) as usize].rope);
    [0, y.wrapping_mul(merge).wrapping_add(within / merge), x.wrapping_mul(merge).wrapping_add(within % merge)]
}

impl Operator for LayerNorm {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::counts(&[("count of patches", self.patches), ("width", self.stride)])
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        let (set, width, stride) = (run.arithmetic.set, self.width as usize, self.stride as usize);
        let patches = run.tokens * self.patches as usize;
        let input = run.buffers.read::<f32>(self.input, patches * width)?;
        let (weight, bias) = (run.buffers.read::<f32>(self.weight, width)?, run.buffers.read(self.bias, width)?);
        let (output, rows) = (run.buffers.write::<u16>(self.output, patches * stride)?, rows_per_task(width));
        run.pool.for_each(runs(output, rows * stride), |mut task, output| {
            let (centred, normalised) = (task.local.take::<f32>(width), task.local.take(width));
            for (output, patch) in output.chunks_mut(stride).zip(task.index * rows..) {
                let input = row(input, width, patch);
                let mean = input.iter().sum::<f32>() / width as f32;
                centred.iter_mut().zip(input).for_each(|(centred, value)| *centred = value - mean);
                vector::normalise(set, centred, weight, self.epsilon, normalised);
                vector::add_scaled(normalised, 1.0, bias);
                vector::narrow(set, normalised, &mut output[..width]);
                output[width..].fill(0);
            }
        });
        Ok(())
    }
}

impl Operator for Affine {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::counts(&[("count of patches", self.patches), ("count of outputs", self.matrix.shape.rows)])
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        Activations::take(tokens * self.patches as usize, self.matrix.shape.columns, scratch);
    }

    fn run(&self, mut run: Run) -> Result<(), Fault> {
        let (arithmetic, shape, patches) = (run.arithmetic, self.matrix.shape, run.tokens * self.patches as usize);
        let (outputs, stride) = (shape.rows as usize, self.stride() as usize);
        let mut input = Activations::take(patches, shape.columns, &mut run.scratch);
        input.fill_from_halves(run.pool, arithmetic, run.buffers.read(self.input, input.floats.len())?);
        let (matrix, bias) = (run.buffers.matrix(self.matrix)?, run.buffers.read_if::<f32>(self.bias, outputs)?);
        // Whole multiples of the padding, so that no strip holds nothing else.
        let strip = ROWS * tiles_per_task(run.pool, shape, patches.div_ceil(BAND), patches).next_multiple_of(2);
        let biased = |first: usize, sums: &[f32; ROWS]| {
            let mut values = sums.map(|sum| matrix.factor * sum);
            vector::add_scaled(&mut values, 1.0, bias.map_or(&[], |bias| &bias[first..]));
            values
        };
        if self.epilogue.is_f32() {
            let output = run.buffers.write::<f32>(self.output, patches * stride)?;
            run.pool.for_each(grid(output, stride, Bands::Height(BAND), strip), |task, mut cell| {
                let first = cell.columns().start;
                sweep(task, arithmetic, &matrix, &input, cell.rows(), cell.columns(), |patch, column, sums| {
                    for (out, value) in cell.row(patch)[column..].iter_mut().zip(biased(first + column, sums)) {
                        *out = if self.epilogue == Epilogue::Add { *out + value } else { value };
                    }
                });
            });
            return Ok(());
        }
        let output = run.buffers.write::<u16>(self.output, patches * stride)?;
        run.pool.for_each(grid(output, stride, Bands::Height(BAND), strip), |task, mut cell| {
            let own = cell.columns().start..cell.columns().end.min(outputs);
            cell.rows().for_each(|patch| cell.row(patch)[own.len()..].fill(0));
            sweep(task, arithmetic, &matrix, &input, cell.rows(), own.clone(), |patch, column, sums| {
                let mut values = biased(own.start + column, sums);
                activate(arithmetic.set, self.epilogue, &mut values);
                vector::narrow(arithmetic.set, &values, &mut cell.row(patch)[column..own.len().min(column + ROWS)]);
            });
        });
        Ok(())
    }
}

/// The normal distribution's function, within 1e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

vectorised! {
    fn activate<S>(epilogue: Epilogue, values: &mut [f32; ROWS]) {
        if epilogue == Epilogue::Gelu {
            for x in values {
                *x *= normal_cdf(*x);
            }
        } else if epilogue == Epilogue::GeluTanh {
            for x in values {
                *x *= sigmoid(1.595_769_2 * (*x + 0.044_715 * *x * *x * *x));
            }
        }
    }
}

impl Operator for PositionEmbedding {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::at_most("side of a token", self.merge, 16)?;
        limits::counts(&[("width", self.width)])
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        let (width, side, patches) = (self.width as usize, self.side as usize, run.tokens * self.merge.pow(2) as usize);
        let table = run.buffers.read::<f32>(self.table, side * side * width)?;
        let (residual, rows) = (run.buffers.write::<f32>(self.residual, patches * width)?, rows_per_task(4 * width));
        let last = place(run.rows, self.merge, patches - 1);
        run.pool.for_each(runs(residual, rows * width), |task, residual| {
            for (values, patch) in residual.chunks_mut(width).zip(task.index * rows..) {
                let own = place(run.rows, self.merge, patch);
                let [down, across] = [1, 2].map(|axis| {
                    let at = own[axis] as f32 * (side - 1) as f32 / last[axis].max(1) as f32;
                    let before = (at as usize).min(side - 1);
                    [(before, 1.0 - (at - before as f32)), ((before + 1).min(side - 1), at - before as f32)]
                });
                for (y, y_weight) in down {
                    for (x, x_weight) in across {
                        vector::add_scaled(values, y_weight * x_weight, row(table, width, y * side + x));
                    }
                }
            }
        });
        Ok(())
    }
}

/// `[query, key, value][head][patch][head width]`.
fn head_space<'a>(op: &PatchAttention, tokens: usize, scratch: &mut Scratch<'a>) -> &'a mut [f32] {
    scratch.take(3 * op.heads as usize * tokens * op.merge.pow(2) as usize * op.head_width as usize)
}

impl Operator for PatchAttention {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::at_most("side of a token", self.merge, 16)?;
        limits::at_most("head width", self.head_width, MAX_HEAD_WIDTH)?;
        limits::counts(&[("count of heads", self.heads)])
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        head_space(self, tokens, scratch);
    }

    fn run(&self, mut run: Run) -> Result<(), Fault> {
        let (set, heads, width) = (run.arithmetic.set, self.heads as usize, self.head_width as usize);
        let (patches, stride) =
            (run.tokens * self.merge.pow(2) as usize, padded(self.heads * self.head_width) as usize);
        let (by_head, frequencies) =
            (head_space(self, run.tokens, &mut run.scratch), Frequencies::new(&self.rope, &run)?);
        let qkv = run.buffers.read::<f32>(self.qkv, by_head.len())?;
        let output = run.buffers.write::<u16>(self.output, patches * stride)?;

        // A task takes some patches through all heads, which share their angles.
        run.pool.for_each(
            grid(by_head, patches * width, Bands::Height(3 * heads), ROWS * width),
            |mut task, mut cell| {
                let mut rotation = Rotation::new(&frequencies, &mut task.local);
                for (index, patch) in (cell.columns().start / width..cell.columns().end / width).enumerate() {
                    rotation.go_to(place(run.rows, self.merge, patch));
                    for head in 0..3 * heads {
                        let values = &mut cell.row(head)[index * width..][..width];
                        values.copy_from_slice(row(qkv, width, patch * 3 * heads + head));
                        if head < 2 * heads {
                            rotation.rotate(values);
                        }
                        if head < heads {
                            vector::scale(values, 1.0 / (width as f32).sqrt());
                        }
                    }
                }
            },
        );

        run.pool.for_each(grid(output, stride, Bands::Height(PANELS * ROWS), width), |mut task, mut cell| {
            let (head, own) = (cell.columns().start / width, cell.rows());
            if head >= heads {
                return own.for_each(|patch| cell.row(patch).fill(0));
            }
            let [queries, keys, values] = [0, 1, 2].map(|part| row(by_head, patches * width, part * heads + head));
            let mut panels = [const { None }; PANELS];
            for (panel, first) in panels.iter_mut().zip(own.clone().step_by(ROWS)) {
                let query = |patch| Query { values: row(queries, width, patch), last_position: 0 };
                *panel = Some(Wide::new((first..own.end.min(first + ROWS)).map(query), width, &mut task.local));
            }
            for (keys, values) in keys.chunks(SLAB * width).zip(values.chunks(SLAB * width)) {
                // With every patch at position 0, none is masked.
                let zeros = &[0; SLAB][..keys.len() / width];
                let rows = |floats| Rows { units: &[], starts: zeros, ahead: &[0; SLAB], cache: &[], floats };
                for panel in panels.iter_mut().flatten() {
                    panel.add_keys(set, &rows(keys), zeros);
                    panel.add_values(set, &rows(values));
                }
            }
            let partials = task.local.take::<f32>(ROWS * (width + TRAILER));
            for (panel, first) in panels.into_iter().flatten().zip(own.clone().step_by(ROWS)) {
                panel.finish(partials);
                for (partial, patch) in partials.chunks_mut(width + TRAILER).zip(first..own.end) {
                    let total = partial[width + 1];
                    vector::scale(partial, 1.0 / total);
                    vector::narrow(set, partial, cell.row(patch));
                }
            }
        });
        Ok(())
    }
}
