//! Arithmetic on slices. Plain loops here are left to the compiler to vectorise for each instruction set.

use crate::simd::{Floats, Simd, Supported, half_to_float, vectorised};

/// Adding this rounds a small float to the nearest integer, and leaves that in the low bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Within two units of the last place, without a branch. It is 0 below -64, which keeps subnormals out of the sums.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let bounded = x.clamp(-64.0, 88.0);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let r = (bounded - (rounded - ROUNDER) * LN_2_HIGH) - (rounded - ROUNDER) * LN_2_LOW;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -64.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn dot_in<S: Simd>(a: &[f32], b: &[f32]) -> f32 {
    let (mut a, mut b) = (a.chunks_exact(2 * S::LANES), b[..a.len()].chunks_exact(2 * S::LANES));
    let (mut even, mut odd) = (Floats::<S>::splat(0.0), Floats::splat(0.0));
    while let (Some(a), Some(b)) = (a.next(), b.next()) {
        even = Floats::load(a).mul_add(Floats::load(b), even);
        odd = Floats::load(&a[S::LANES..]).mul_add(Floats::load(&b[S::LANES..]), odd);
    }
    a.remainder().iter().zip(b.remainder()).fold((even + odd).sum(), |sum, (a, b)| sum + a * b)
}

#[inline(always)]
pub(super) fn widen_in<S: Simd>(halves: &[u16], out: &mut [f32]) {
    let (mut halves, mut out) = (halves[..out.len()].chunks_exact(S::LANES), out.chunks_exact_mut(S::LANES));
    while let (Some(halves), Some(out)) = (halves.next(), out.next()) {
        Floats::<S>::load_halves(halves).store(out);
    }
    for (&half, out) in halves.remainder().iter().zip(out.into_remainder()) {
        *out = half_to_float(half.into());
    }
}

vectorised! {
    pub(super) fn dot<S>(a: &[f32], b: &[f32]) -> f32 {
        dot_in::<S>(a, b)
    }

    /// From the bits of f16 values.
    pub(super) fn widen<S>(halves: &[u16], out: &mut [f32]) {
        widen_in::<S>(halves, out);
    }

    /// To the bits of f16 values.
    pub(super) fn narrow<S>(values: &[f32], out: &mut [u16]) {
        let (mut values, mut out) = (values[..out.len()].chunks_exact(S::LANES), out.chunks_exact_mut(S::LANES));
        while let (Some(values), Some(out)) = (values.next(), out.next()) {
            Floats::<S>::load(values).store_halves(out);
        }
        for (&value, out) in values.remainder().iter().zip(out.into_remainder()) {
            *out = half::f16::from_f32(value).to_bits();
        }
    }

    /// `out = factor * gain * values`.
    pub(super) fn scale_by<S>(values: &[f32], factor: f32, gain: &[f32], out: &mut [f32]) {
        for ((out, value), gain) in out.iter_mut().zip(values).zip(gain) {
            *out = value * factor * gain;
        }
    }

    /// `values *= sigmoid(gates)`.
    pub(super) fn gate<S>(values: &mut [f32], gates: &[f32]) {
        for (value, &gate) in values.iter_mut().zip(gates) {
            *value *= sigmoid(gate);
        }
    }

    pub(super) fn silu<S>(values: &mut [f32]) {
        for value in values {
            *value *= sigmoid(*value);
        }
    }
}

/// `sums += factor * values`.
#[inline(always)]
pub(super) fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

pub(super) fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

pub(super) fn inverse_rms(set: Supported, values: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(set, values, values) / values.len() as f32 + epsilon).sqrt()
}

/// `out = rms(values; gain)`.
pub(super) fn normalise(set: Supported, values: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
    scale_by(set, values, inverse_rms(set, values, epsilon), gain, out);
}

/// Row `index` of an array whose rows are `width` long.
#[inline(always)]
pub(super) fn row<T>(array: &[T], width: usize, index: usize) -> &[T] {
    &array[index * width..][..width]
}
