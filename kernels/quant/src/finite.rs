//! Finds infinities and NaNs in GGUF blocks without decoding them.

use strata_plan::WeightType;

const F16_EXPONENT: u16 = 0x7c00;
/// In a bf16, and in the upper half of an f32.
const F32_EXPONENT: u16 = 0x7f80;

/// The index of the first block with a value or a scale that is not finite.
pub fn first_non_finite(format: WeightType, blocks: &[u8]) -> Option<usize> {
    use WeightType::*;
    let word = |block: &[u8], at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
    let half = |block: &[u8], at| word(block, at) & F16_EXPONENT == F16_EXPONENT;
    let single = |block: &[u8], at| word(block, at) & F32_EXPONENT == F32_EXPONENT;
    let size = format.block().1 as usize;
    match format {
        F32 => find(blocks, 4, |block| single(block, 2)),
        BF16 => find(blocks, 2, |block| single(block, 0)),
        F16 => find(blocks, 2, |block| half(block, 0)),
        Q4_1 | Q5_1 | Q4_K | Q5_K => find(blocks, size, |block| half(block, 0) | half(block, 2)),
        Q2_K => find(blocks, size, |block| half(block, 80) | half(block, 82)),
        Q3_K | Q6_K => find(blocks, size, |block| half(block, size - 2)),
        // Its scale is spread over the top nibbles of four words, and the exponent is in the last two.
        IQ1_M => find(blocks, size, |block| (block[53] & 0xc0 == 0xc0) & (block[55] & 0x70 == 0x70)),
        // 255 is the NaN of an E8M0 scale.
        MXFP4 => find(blocks, size, |block| block[0] == 255),
        NVFP4 => None,
        Q2_0 | Q4_0 | Q5_0 | Q8_0 | IQ4_NL | IQ1_S | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_XS => {
            find(blocks, size, |block| half(block, 0))
        }
    }
}

#[inline(always)]
fn find(blocks: &[u8], size: usize, is_bad: impl Fn(&[u8]) -> bool) -> Option<usize> {
    // The first pass has no early exit, so it vectorises; nearly always it is the only one.
    let any = blocks.chunks_exact(size).fold(false, |any, block| any | is_bad(block));
    any.then(|| blocks.chunks_exact(size).position(is_bad)).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode_gguf;

    #[test]
    fn agrees_with_decoding_on_random_blocks() {
        let mut state = 1u32;
        // MXFP4's largest exponents overflow without being NaN.
        for format in WeightType::ALL.into_iter().filter(|&format| format != WeightType::MXFP4) {
            let (values, bytes) = format.block();
            for _ in 0..2000 {
                let mut random = |_| {
                    state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                    (state >> 24) as u8
                };
                let block: Vec<u8> = (0..bytes).map(&mut random).collect();
                let mut decoded = vec![0.0; values as usize];
                decode_gguf(format, &block, &mut decoded);
                let expected = decoded.iter().any(|value| !value.is_finite()).then_some(3);
                let blocks = [vec![0; 3 * block.len()], block].concat();
                assert_eq!(first_non_finite(format, &blocks), expected, "{format:?}");
            }
        }
    }
}
