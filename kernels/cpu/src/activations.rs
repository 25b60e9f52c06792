//! The input of a product: rows of floats, and for fast products the same in 8 bits.

use super::Arithmetic;
use super::parts::{rows_per_task, runs};
use super::pool::Pool;
use super::scratch::Scratch;
use super::vector::{self, ROUNDER};
use crate::simd::{Floats, Simd, vectorised};
use crate::tile::GROUP;
use bytemuck::{Pod, Zeroable};
use strata_plan::Precision;

/// One group of activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Quantised {
    /// Signed bytes, in the order in which the decoders give weights.
    pub quads: [[u32; 4]; 2],
    pub scale: f32,
    /// The sum of the rounded values, and of each half's. They meet the weights' offsets.
    pub total: f32,
    pub half_totals: [f32; 2],
}

pub(super) struct Activations<'a> {
    pub columns: usize,
    pub floats: &'a mut [f32],
    /// Filled only at [`Precision::Fast`].
    pub groups: &'a mut [Quantised],
}

impl<'a> Activations<'a> {
    pub fn take(rows: usize, columns: u32, scratch: &mut Scratch<'a>) -> Self {
        let columns = columns as usize;
        Self { columns, floats: scratch.take(rows * columns), groups: scratch.take(rows * columns / GROUP) }
    }

    /// Has `fill` write each row, given its index.
    pub fn fill(&mut self, pool: &mut Pool, arithmetic: Arithmetic, fill: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let (columns, rows) = (self.columns, rows_per_task(4 * self.columns));
        let parts = (runs(self.floats, rows * columns), runs(self.groups, rows * columns / GROUP));
        pool.for_each(parts, |task, (floats, groups)| {
            floats.chunks_mut(columns).zip(task.index * rows..).for_each(|(floats, row)| fill(row, floats));
            quantise_if_fast(arithmetic, floats, groups);
        });
    }

    pub fn fill_from_halves(&mut self, pool: &mut Pool, arithmetic: Arithmetic, halves: &[u16]) {
        self.fill(pool, arithmetic, &|row, out| vector::widen(arithmetic.set, &halves[row * out.len()..], out));
    }
}

pub(super) fn quantise_if_fast(arithmetic: Arithmetic, floats: &[f32], groups: &mut [Quantised]) {
    if arithmetic.precision == Precision::Fast {
        quantise(arithmetic.set, floats, groups);
    }
}

/// Rounds to multiples of the largest magnitude over 127. Gives that scale, which is not finite if a value is not, and
/// the sum of each half's signed bytes.
#[inline(always)]
pub(super) fn round_to_bytes<S: Simd>(values: &[f32; GROUP], bytes: &mut [u8; GROUP]) -> (f32, [f32; 2]) {
    let mut magnitudes = Floats::<S>::splat(0.0);
    for part in 0..GROUP / S::LANES {
        let values = Floats::load(&values[part * S::LANES..]);
        magnitudes = magnitudes.max(values.max(values * -1.0));
    }
    let largest = S::largest(magnitudes.0);
    let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
    let mut sums = [Floats::<S>::splat(0.0); 2];
    for part in 0..GROUP / S::LANES {
        let first = part * S::LANES;
        let rounded = Floats::load(&values[first..]) * inverse + ROUNDER;
        rounded.store_low_bytes(&mut bytes[first..]);
        sums[first / 16] = sums[first / 16] + (rounded + -ROUNDER);
    }
    // The sums notice a NaN, where the largest magnitude may not.
    let sums = [sums[0].sum(), sums[1].sum()];
    (largest / 127.0 + 0.0 * (sums[0] + sums[1]), sums)
}

vectorised! {
    fn quantise<S>(floats: &[f32], groups: &mut [Quantised]) {
        for (values, group) in floats.as_chunks().0.iter().zip(groups) {
            let mut bytes = [0; GROUP];
            let (scale, [first, second]) = round_to_bytes::<S>(values, &mut bytes);
            let mut quads: [u32; 8] = bytemuck::cast(bytes);
            for quad in &mut quads {
                *quad = (*quad & 0xff00_00ff) | (quad.swap_bytes() & 0x00ff_ff00);
            }
            let (total, half_totals) = (scale * (first + second), [scale * first, scale * second]);
            *group = Quantised { quads: bytemuck::cast(quads), scale, total, half_totals };
        }
    }
}
