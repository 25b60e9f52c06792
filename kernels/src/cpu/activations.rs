//! The input of a product: rows of floats, and for fast products the same in 8 bits.

use super::Arithmetic;
use super::parts::{rows_per_task, runs};
use super::pool::Pool;
use super::scratch::Scratch;
use super::vector::{self, ROUNDER};
use crate::simd::vectorised;
use crate::weights::layout::lane;
use crate::weights::tile::GROUP;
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

/// The nearest multiples of a scale, which is the largest magnitude over 127. It is not finite if a value is not.
#[inline(always)]
pub(super) fn round_to_bytes(values: &[f32; GROUP]) -> ([i32; GROUP], f32) {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    let largest = f32::from_bits(largest);
    let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
    let mut codes = [0; GROUP];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    }
    (codes, largest / 127.0)
}

vectorised! {
    fn quantise<S>(floats: &[f32], groups: &mut [Quantised]) {
        for (values, group) in floats.as_chunks().0.iter().zip(groups) {
            let (codes, scale) = round_to_bytes(values);
            let (mut bytes, mut sums) = ([0i8; GROUP], [0i32; 2]);
            for i in 0..GROUP {
                bytes[i] = codes[(i & !3) | lane(i)] as i8;
                sums[i / 16] = sums[i / 16].wrapping_add(codes[i]);
            }
            let half_totals = [scale * sums[0] as f32, scale * sums[1] as f32];
            *group = Quantised { quads: bytemuck::cast(bytes), scale, total: half_totals[0] + half_totals[1], half_totals };
        }
    }
}
