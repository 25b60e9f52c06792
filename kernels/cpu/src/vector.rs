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

/// The products of `a` with two others.
#[inline(always)]
pub(super) fn two_dots<S: Simd>(a: &[f32], b: &[f32], c: &[f32]) -> (f32, f32) {
    let (mut with_b, mut with_c) = (Floats::<S>::splat(0.0), Floats::<S>::splat(0.0));
    let (b, c, whole) = (&b[..a.len()], &c[..a.len()], a.len() / S::LANES * S::LANES);
    for ((a, b), c) in a.chunks_exact(S::LANES).zip(b.chunks_exact(S::LANES)).zip(c.chunks_exact(S::LANES)) {
        with_b = Floats::load(a).mul_add(Floats::load(b), with_b);
        with_c = Floats::load(a).mul_add(Floats::load(c), with_c);
    }
    (whole..a.len()).fold((with_b.sum(), with_c.sum()), |sums, i| (sums.0 + a[i] * b[i], sums.1 + a[i] * c[i]))
}

#[inline(always)]
pub(super) fn prefetch_all<S: Simd>(bytes: &[u8]) {
    let skew = bytes.as_ptr().addr() % 64;
    for line in 0..(skew + bytes.len()).div_ceil(64) {
        S::prefetch(bytes.as_ptr().wrapping_add(64 * line).wrapping_sub(skew));
    }
}

#[inline(always)]
pub(super) fn widen_in<S: Simd>(halves: &[u16], out: &mut [f32]) {
    let halves = &halves[..out.len()];
    for (halves, out) in halves.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
        Floats::<S>::load_halves(halves).store(out);
    }
    for i in out.len() / S::LANES * S::LANES..out.len() {
        out[i] = half_to_float(halves[i].into());
    }
}

vectorised! {
    pub(super) fn dot<S>(a: &[f32], b: &[f32]) -> f32 {
        let (mut even, mut odd, step) = (Floats::<S>::splat(0.0), Floats::splat(0.0), 2 * S::LANES);
        for (a, b) in a.chunks_exact(step).zip(b[..a.len()].chunks_exact(step)) {
            even = Floats::load(a).mul_add(Floats::load(b), even);
            odd = Floats::load(&a[S::LANES..]).mul_add(Floats::load(&b[S::LANES..]), odd);
        }
        (a.len() / step * step..a.len()).fold((even + odd).sum(), |sum, i| sum + a[i] * b[i])
    }

    /// From the bits of f16 values.
    pub(super) fn widen<S>(halves: &[u16], out: &mut [f32]) {
        widen_in::<S>(halves, out);
    }

    /// To the bits of f16 values, saturating.
    pub(super) fn narrow<S>(values: &[f32], out: &mut [u16]) {
        for (values, out) in values[..out.len()].chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
            let mut bounded = [0.0; 16];
            bounded.iter_mut().zip(values).for_each(|(bounded, &value)| *bounded = saturate(value, LARGEST_HALF));
            Floats::<S>::load(&bounded).store_halves(out);
        }
        for i in out.len() / S::LANES * S::LANES..out.len() {
            out[i] = half::f16::from_f32(saturate(values[i], LARGEST_HALF)).to_bits();
        }
    }

    /// `out = factor * norm_weight * values`.
    pub(super) fn scale_by<S>(values: &[f32], factor: f32, norm_weight: &[f32], out: &mut [f32]) {
        for ((out, value), norm_weight) in out.iter_mut().zip(values).zip(norm_weight) {
            *out = value * factor * norm_weight;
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

pub(super) const LARGEST_HALF: f32 = 65504.0;

/// A NaN stays one.
#[inline(always)]
pub(super) fn saturate(value: f32, limit: f32) -> f32 {
    value.clamp(-limit, limit)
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

/// `out = rms(values; norm_weight)`.
pub(super) fn normalise(set: Supported, values: &[f32], norm_weight: &[f32], epsilon: f32, out: &mut [f32]) {
    scale_by(set, values, inverse_rms(set, values, epsilon), norm_weight, out);
}

/// Row `index` of an array whose rows are `width` long.
#[inline(always)]
pub(super) fn row<T>(array: &[T], width: usize, index: usize) -> &[T] {
    &array[index * width..][..width]
}
