//! One head's key or value at one position, as the cache holds it.

use super::activations::round_to_bytes;
use super::vector::{narrow, widen_in};
use crate::simd::{Simd, Supported, half_to_float, vectorised};
use crate::weights::tile::GROUP;
use strata_plan::op::KvFormat;

/// A row's length in the 16-bit units in which the cache is addressed.
pub(super) fn units(format: KvFormat, head_width: u32) -> usize {
    format.row_bytes(head_width) as usize / 2
}

pub(super) fn encode(set: Supported, format: KvFormat, values: &[f32], row: &mut [u16]) {
    match format {
        KvFormat::F16 => narrow(set, values, row),
        KvFormat::Int8 => encode_bytes(set, values, row),
    }
}

vectorised! {
    fn encode_bytes<S>(values: &[f32], row: &mut [u16]) {
        let (bytes, scales) = row.split_at_mut(values.len() / 2);
        let bytes = bytemuck::cast_slice_mut::<u16, u8>(bytes).as_chunks_mut().0;
        for ((values, bytes), scale) in values.as_chunks().0.iter().zip(bytes).zip(scales) {
            *scale = half::f16::from_f32(round_to_bytes::<S>(values, bytes).0).to_bits();
        }
    }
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
    }
}
