//! The one lossy step in the project, which only a draft block's experts take.

use half::f16;

const BLOCK_VALUES: usize = 64;
const BLOCK_BYTES: usize = 18;
const LANES: usize = 8;
const REFINEMENTS: usize = 3;

/// Encodes `values` as GGUF's Q2_0 blocks, each value becoming -1, 0, 1 or 2 times its block's scale.
pub fn quantise_q2_0(values: &[f32], blocks: &mut [u8]) {
    let (values, blocks) = (values.as_chunks::<BLOCK_VALUES>().0, blocks.as_chunks_mut::<BLOCK_BYTES>().0);
    assert_eq!(values.len(), blocks.len());
    for (values, block) in values.iter().zip(blocks) {
        let rms = (values.iter().map(|value| value * value).sum::<f32>() / BLOCK_VALUES as f32).sqrt();
        // The levels reach further on one side, and the scale's sign picks that side.
        let [positive, negative] = [rms, -rms].map(|start| refine(values, start));
        let scale = if positive.1 >= negative.1 { positive.0 } else { negative.0 };
        let scale = f16::from_f32(scale.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()));
        let inverse = inverse(scale.to_f32());
        block[..2].copy_from_slice(&scale.to_le_bytes());
        for (byte, quad) in block[2..].iter_mut().zip(values.as_chunks::<4>().0) {
            *byte = quad.iter().rev().fold(0, |byte, &value| byte << 2 | (level(value * inverse) + 1.0) as u8);
        }
    }
}

fn inverse(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

fn level(ratio: f32) -> f32 {
    let step = |reached: bool| if reached { 1.0 } else { 0.0 };
    step(ratio > 0.5) + step(ratio > 1.5) - step(ratio < -0.5)
}

/// Alternates between the nearest levels and the least-squares scale. Returns the scale and the energy that it keeps.
fn refine(values: &[f32; BLOCK_VALUES], mut scale: f32) -> (f32, f32) {
    let mut kept = 0.0;
    for _ in 0..REFINEMENTS {
        let inverse = inverse(scale);
        let (mut projections, mut squares) = ([0.0; LANES], [0.0; LANES]);
        for lanes in values.as_chunks::<LANES>().0 {
            for (lane, &value) in lanes.iter().enumerate() {
                let level = level(value * inverse);
                projections[lane] += level * value;
                squares[lane] += level * level;
            }
        }
        let product: f32 = projections.iter().sum();
        scale = product / squares.iter().sum::<f32>().max(1.0);
        kept = scale * product;
    }
    (scale, kept)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode_gguf;
    use strata_plan::WeightType;

    fn round_trip(values: &[f32]) -> Vec<f32> {
        let mut blocks = vec![0; values.len() / BLOCK_VALUES * BLOCK_BYTES];
        quantise_q2_0(values, &mut blocks);
        let mut decoded = vec![0.0; values.len()];
        decode_gguf(WeightType::Q2_0, &blocks, &mut decoded);
        decoded
    }

    #[test]
    fn values_on_the_levels_survive() {
        for scale in [0.25, -0.25, 0.0] {
            let values: Vec<f32> = (0..64).map(|i| scale * ((i * 7 % 4) as f32 - 1.0)).collect();
            assert_eq!(round_trip(&values), values);
        }
    }

    #[test]
    fn normal_values_lose_little_more_than_with_the_best_four_levels() {
        let mut state = 1u32;
        let mut uniform = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 8) as f32 / (1 << 24) as f32 - 0.5
        };
        let values: Vec<f32> = (0..1 << 14).map(|_| (0..12).map(|_| uniform()).sum()).collect();
        let error: f32 = values.iter().zip(round_trip(&values)).map(|(value, got)| (value - got).powi(2)).sum();
        // Lloyd and Max's four levels leave 0.1175 of the variance, and their three leave 0.190.
        let share = error / values.len() as f32;
        assert!(share < 0.15, "{share}");
    }
}
