//! Blocks as GGUF stores them.

use super::codebooks::{self, FP4_LEVELS, IQ4_LEVELS};
use crate::half_to_float;
use strata_plan::WeightType;

/// The bytes of one block. Offsets count bytes.
#[derive(Clone, Copy)]
pub(super) struct Block<'a>(pub &'a [u8]);

impl Block<'_> {
    #[inline(always)]
    pub fn bytes<const N: usize>(self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.0[offset..offset + N]);
        bytes
    }

    #[inline(always)]
    pub fn u8(self, offset: usize) -> u32 {
        self.0[offset].into()
    }

    #[inline(always)]
    pub fn u16(self, offset: usize) -> u32 {
        u16::from_le_bytes(self.bytes(offset)).into()
    }

    #[inline(always)]
    pub fn u32(self, offset: usize) -> u32 {
        u32::from_le_bytes(self.bytes(offset))
    }

    #[inline(always)]
    pub fn u64(self, offset: usize) -> u64 {
        u64::from_le_bytes(self.bytes(offset))
    }

    #[inline(always)]
    fn f16(self, offset: usize) -> f32 {
        half_to_float(self.u16(offset))
    }

    /// Item `k` of a packed array of `width`-bit items.
    #[inline(always)]
    pub fn field(self, offset: usize, width: usize, k: usize) -> u32 {
        bits(self.u8(offset + k * width / 8), k * width % 8, width)
    }

    /// Item `k`, where each `run` bytes give `run` items from their lowest `width` bits, then from the next, and so on.
    #[inline(always)]
    pub fn plane(self, offset: usize, width: usize, run: usize, k: usize) -> u32 {
        let layers = 8 / width;
        bits(self.u8(offset + run * (k / (run * layers)) + k % run), width * (k / run % layers), width)
    }

    /// The 6-bit scale and minimum of a group of Q4_K or Q5_K.
    #[inline(always)]
    pub fn scale_and_minimum(self, group: usize) -> (u32, u32) {
        let [first, second, third] = [self.u8(group), self.u8(4 + group), self.u8(8 + group)];
        match group {
            0..4 => (second & 63, third & 63),
            _ => ((third & 15) | (first >> 6 << 4), (third >> 4) | (second >> 6 << 4)),
        }
    }

    /// The 6-bit scale of a group of IQ4_XS, less 32.
    #[inline(always)]
    pub fn iq4_xs_scale(self, group: usize) -> i8 {
        (self.field(4, 4, group) + 16 * self.field(2, 2, group)) as i8 - 32
    }
}

#[inline(always)]
const fn bits(word: u32, first: usize, count: usize) -> u32 {
    (word >> first) & ((1 << count) - 1)
}

fn sign(bit: u32) -> f32 {
    1.0 - 2.0 * bit as f32
}

/// Seven signs are stored, and the eighth makes the number of minus signs even.
fn even_sign(seven: u32, j: usize) -> f32 {
    sign(bits(seven | (seven.count_ones() << 7), j, 1))
}

fn odd(n: u32) -> f32 {
    (2 * n + 1) as f32
}

pub const fn e4m3(byte: u32) -> f32 {
    match (bits(byte, 3, 4), bits(byte, 0, 3)) {
        _ if byte == 127 => 0.0,
        (0, mantissa) => mantissa as f32 / 512.0,
        (exponent, mantissa) => ((8 + mantissa) << exponent) as f32 / 1024.0,
    }
}

#[inline(always)]
fn each_value(format: WeightType, blocks: &[u8], out: &mut [f32], value: impl Fn(Block, usize) -> f32) {
    let (values, bytes) = format.block();
    for (block, out) in blocks.chunks_exact(bytes as usize).zip(out.chunks_exact_mut(values as usize)) {
        for (i, out) in out.iter_mut().enumerate() {
            *out = value(Block(block), i);
        }
    }
}

/// Decodes as many whole blocks as both `blocks` and `out` hold.
pub fn decode_gguf(format: WeightType, blocks: &[u8], out: &mut [f32]) {
    macro_rules! formulas {
        ($b:ident, $i:ident; $($name:ident => $value:expr,)*) => {
            match format {
                $(WeightType::$name => each_value(WeightType::$name, blocks, out, |$b, $i| $value),)*
            }
        };
    }
    let iq4 = |index: u32| f32::from(IQ4_LEVELS[index as usize]);
    let fp4 = |index: u32| f32::from(FP4_LEVELS[index as usize]);
    let iq1 = |entry: u32, i: usize| f32::from(codebooks::IQ1.values[entry as usize][i % 8]);
    formulas! { b, i;
        F32 => f32::from_bits(b.u32(4 * i)),
        F16 => b.f16(2 * i),
        BF16 => f32::from_bits(b.u16(2 * i) << 16),
        Q2_0 => b.f16(0) * (b.field(2, 2, i) as f32 - 1.0),
        Q4_0 => b.f16(0) * (b.plane(2, 4, 16, i) as f32 - 8.0),
        Q4_1 => b.f16(0) * b.plane(4, 4, 16, i) as f32 + b.f16(2),
        Q5_0 => b.f16(0) * ((b.plane(6, 4, 16, i) + 16 * b.field(2, 1, i)) as f32 - 16.0),
        Q5_1 => b.f16(0) * (b.plane(8, 4, 16, i) + 16 * b.field(4, 1, i)) as f32 + b.f16(2),
        Q8_0 => b.f16(0) * f32::from(b.u8(2 + i) as i8),
        IQ4_NL => b.f16(0) * iq4(b.plane(2, 4, 16, i)),
        MXFP4 => f64::from_bits(u64::from(b.u8(0) + 1023 - 128) << 52) as f32 * fp4(b.plane(1, 4, 16, i)),
        NVFP4 => e4m3(b.u8(i / 16)) / 2.0 * fp4(b.plane(4, 4, 8, i)),
        Q2_K => {
            let pair = b.u8(i / 16);
            b.f16(80) * ((pair & 15) * b.plane(16, 2, 32, i)) as f32 - b.f16(82) * (pair >> 4) as f32
        },
        Q3_K => {
            let scale = (b.plane(96, 4, 8, i / 16) + 16 * b.plane(104, 2, 4, i / 16)) as f32 - 32.0;
            b.f16(108) * scale * ((b.plane(32, 2, 32, i) + 4 * b.plane(0, 1, 32, i)) as f32 - 4.0)
        },
        Q4_K => {
            let (scale, minimum) = b.scale_and_minimum(i / 32);
            b.f16(0) * (scale * b.plane(16, 4, 32, i)) as f32 - b.f16(2) * minimum as f32
        },
        Q5_K => {
            let (scale, minimum) = b.scale_and_minimum(i / 32);
            let code = b.plane(48, 4, 32, i) + 16 * b.plane(16, 1, 32, i);
            b.f16(0) * (scale * code) as f32 - b.f16(2) * minimum as f32
        },
        Q6_K => {
            let code = b.plane(0, 4, 64, i) + 16 * b.plane(128, 2, 32, i);
            b.f16(208) * f32::from(b.u8(192 + i / 16) as i8) * (code as f32 - 32.0)
        },
        IQ1_S => {
            let word = b.u16(34 + 2 * (i / 32));
            let entry = b.u8(2 + i / 8) + 256 * bits(word, 3 * (i / 8 % 4), 3);
            b.f16(0) * odd(bits(word, 12, 3)) * (iq1(entry, i) + sign(word >> 15) / 8.0)
        },
        IQ1_M => {
            let d = half_to_float((0..4).map(|k| b.u16(48 + 2 * k) >> 12 << (4 * k)).sum());
            let scale = odd(bits(b.u16(48 + 2 * (i / 64)), 3 * (i / 16 % 4), 3));
            let nibble = b.field(32, 4, i / 8);
            d * scale * (iq1(b.u8(i / 8) + 256 * (nibble & 7), i) + sign(nibble >> 3) / 8.0)
        },
        IQ2_XXS => {
            let word = b.u32(6 + 8 * (i / 32));
            let level = codebooks::IQ2_XXS.values[b.u8(2 + 8 * (i / 32) + i / 8 % 4) as usize][i % 8];
            b.f16(0) * odd(word >> 28) / 8.0 * f32::from(level) * even_sign(bits(word, 7 * (i / 8 % 4), 7), i % 8)
        },
        IQ2_XS => {
            let word = b.u16(2 + 2 * (i / 8));
            let level = codebooks::IQ2_XS.values[word as usize % 512][i % 8];
            b.f16(0) * odd(b.field(66, 4, i / 16)) / 8.0 * f32::from(level) * even_sign(word >> 9, i % 8)
        },
        IQ2_S => {
            let level = codebooks::IQ2_S.values[(b.u8(2 + i / 8) + 256 * b.field(66, 2, i / 8)) as usize][i % 8];
            b.f16(0) * odd(b.field(74, 4, i / 16)) / 8.0 * f32::from(level) * sign(b.field(34, 1, i))
        },
        IQ3_XXS => {
            let word = b.u32(66 + 4 * (i / 32));
            let level = codebooks::IQ3_XXS.values[b.u8(2 + i / 4) as usize][i % 4];
            b.f16(0) * odd(word >> 28) / 4.0 * f32::from(level) * even_sign(bits(word, 7 * (i / 8 % 4), 7), i % 8)
        },
        IQ3_S => {
            let level = codebooks::IQ3_S.values[(b.u8(2 + i / 4) + 256 * b.field(66, 1, i / 4)) as usize][i % 4];
            b.f16(0) * odd(b.field(106, 4, i / 32)) * f32::from(level) * sign(b.field(74, 1, i))
        },
        IQ4_XS => b.f16(0) * f32::from(b.iq4_xs_scale(i / 32)) * iq4(b.plane(8, 4, 16, i)),
    }
}
