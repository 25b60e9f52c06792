//! One head's key or value at one position, as the cache holds it.

use super::activations::round_to_bytes;
use super::vector::{narrow, saturate, widen_in};
use crate::simd::{Simd, Supported, half_to_float, vectorised};
use crate::tile::GROUP;
use strata_plan::op::KvFormat;

/// 127 times 512: the largest code times its rounded scale is then still an f16.
const LARGEST_QUANTISED: f32 = 65024.0;

/// A row's length in the 16-bit units in which the cache is addressed.
pub(super) fn units(format: KvFormat, head_width: u32) -> usize {
    format.row_bytes(head_width) as usize / 2
}

pub(super) fn encode(set: Supported, format: KvFormat, values: &[f32], row: &mut [u16]) {
    match format {
        KvFormat::F16 => narrow(set, values, row),
        KvFormat::Int8 => encode_bytes(set, values, row),
        KvFormat::Q4 => encode_nibbles(values, row),
    }
}

#[inline(always)]
fn saturated(group: &[f32; GROUP]) -> [f32; GROUP] {
    let mut group = *group;
    for value in &mut group {
        *value = saturate(*value, LARGEST_QUANTISED);
    }
    group
}

vectorised! {
    fn encode_bytes<S>(values: &[f32], row: &mut [u16]) {
        let (bytes, scales) = row.split_at_mut(values.len() / 2);
        let bytes = bytemuck::cast_slice_mut::<u16, u8>(bytes).as_chunks_mut().0;
        for ((values, bytes), scale) in values.as_chunks().0.iter().zip(bytes).zip(scales) {
            *scale = half::f16::from_f32(round_to_bytes::<S>(&saturated(values), bytes).0).to_bits();
        }
    }
}

fn encode_nibbles(values: &[f32], row: &mut [u16]) {
    let (nibbles, scales) = row.split_at_mut(values.len() / 4);
    let groups = values.as_chunks::<GROUP>().0.iter().zip(nibbles.as_chunks_mut::<{ GROUP / 4 }>().0);
    for ((values, nibbles), stored_scale) in groups.zip(scales) {
        let values = saturated(values);
        let (least, most) = values.iter().fold((0f32, 0f32), |(least, most), &v| (least.min(v), most.max(v)));
        let scale = if most >= -least { most } else { least } / -8.0;
        nibbles.fill(0);
        for (index, value) in values.iter().enumerate() {
            let steps = if scale == 0.0 { 0.0 } else { (value / scale).round_ties_even().min(7.0) };
            let (unit, shift) = nibble_place(index);
            nibbles[unit] |= ((steps + 8.0) as u16) << shift;
        }
        *stored_scale = half::f16::from_f32(scale).to_bits();
    }
}

#[inline(always)]
fn nibble_place(index: usize) -> (usize, usize) {
    (index / 8 * 2 + index % 2, index % 8 / 2 * 4)
}

/// Multiplies a key or a query by the format's Hadamard matrix.
pub(super) fn hadamard(format: KvFormat, head: &mut [f32]) {
    let width = format.hadamard_width(head.len() as u32);
    if width == 1 {
        return;
    }
    for distance in (0..width.ilog2()).map(|stage| 1 << stage) {
        for run in head.chunks_exact_mut(2 * distance) {
            let (first, second) = run.split_at_mut(distance);
            first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    super::vector::scale(head, (width as f32).sqrt().recip());
}

#[inline(always)]
pub(super) fn decode<S: Simd>(format: KvFormat, row: &[u16], values: &mut [f32]) {
    match format {
        KvFormat::F16 => widen_in::<S>(row, values),
        KvFormat::Int8 => {
            let (bytes, scales) = row.split_at(values.len() / 2);
            let bytes = bytemuck::cast_slice::<u16, i8>(bytes).as_chunks::<GROUP>().0;
            for ((values, bytes), &scale) in values.as_chunks_mut::<GROUP>().0.iter_mut().zip(bytes).zip(scales) {
                let scale = half_to_float(scale.into());
                for (value, &byte) in values.iter_mut().zip(bytes) {
                    *value = scale * f32::from(byte);
                }
            }
        }
        KvFormat::Q4 => {
            let (nibbles, scales) = row.split_at(values.len() / 4);
            let groups = values.as_chunks_mut::<GROUP>().0.iter_mut().zip(nibbles.as_chunks::<{ GROUP / 4 }>().0);
            for ((values, nibbles), &scale) in groups.zip(scales) {
                let scale = half_to_float(scale.into());
                for (index, value) in values.iter_mut().enumerate() {
                    let (unit, shift) = nibble_place(index);
                    *value = scale * (f32::from(nibbles[unit] >> shift & 15) - 8.0);
                }
            }
        }
    }
}
