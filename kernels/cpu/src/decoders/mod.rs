//! One small decoder for each type, from the repacked form to bytes and scales, on any instruction set.

mod codebooks;
mod permuted;

pub(crate) use codebooks::*;

use crate::simd::{Floats, Simd, Words, each};
use crate::tile::{Cursor, GROUP, Line, expand_quad};
use std::hint::black_box;
use strata_plan::WeightType;
use strata_quant::codebooks::{FP4_LEVELS, IQ4_LEVELS};

pub(crate) trait Decoder {
    const FORMAT: WeightType;
    /// Whether it uses byte permutes, on a set that has them.
    #[cfg(target_arch = "x86_64")]
    const PERMUTES_BYTES: bool = {
        use WeightType::*;
        matches!(Self::FORMAT, IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S)
    };

    /// Writes the group's values into the lanes from `row` on of a line for each column.
    fn expand<S: Simd>(at: Cursor<S>, lines: &mut [Line; GROUP], row: usize);
}

/// A type whose values are `scale * (code - ZERO) + offset`, with a byte for a code.
pub(crate) trait BlockDecoder: Decoder {
    const ZERO: u8;
    const LARGEST: u8;
    /// Whether the halves of a group differ in scale.
    const HALVES: bool;

    /// A group's indices into the codebook, where they must be put together from two planes. Other types have none.
    type Indices<S: Simd>: Copy;

    fn indices<S: Simd>(at: Cursor<S>) -> Self::Indices<S>;
    fn group<S: Simd>(at: Cursor<S>, indices: &Self::Indices<S>) -> Group<S>;
}

pub(crate) struct Group<S: Simd> {
    /// Value `i` is byte `lane(i)` of quad `i / 4`.
    pub quads: [Words<S>; 8],
    /// For each half.
    pub scales: [Floats<S>; 2],
    pub offsets: Option<[Floats<S>; 2]>,
}

/// Evaluates the first expression with `$D` as a block type's decoder, or the second, if given, for a float type.
macro_rules! with_decoder {
    ($format:expr, $D:ident => $any:expr) => {
        with_decoder!($format, $D => $any, floats => $any)
    };
    ($format:expr, $D:ident => $blocks:expr, floats => $floats:expr) => {
        with_decoder!(@ $format, $D, $floats; F32 F16 BF16, $blocks; Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 NVFP4
            Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS)
    };
    (@ $format:expr, $D:ident, $($body:expr; $($name:ident)*),*) => {
        match $format {
            $($(strata_plan::WeightType::$name => {
                #[allow(unused_imports)]
                use $crate::decoders::$name as $D;
                $body
            })*)*
        }
    };
}
pub(crate) use with_decoder;

macro_rules! float_types {
    ($($name:ident: $words:ident => $values:expr;)*) => {$(
        pub(crate) struct $name;

        impl Decoder for $name {
            const FORMAT: WeightType = WeightType::$name;

            #[inline(always)]
            fn expand<S: Simd>(at: Cursor<S>, lines: &mut [Line; GROUP], row: usize) {
                let per_line = 8 / Self::FORMAT.block().1 as usize;
                for line in 0..GROUP / per_line {
                    let $words = at.codes(line);
                    let values = $values;
                    for i in 0..per_line {
                        values[i].store(&mut lines[line * per_line + i].0[row..]);
                    }
                }
            }
        }
    )*};
}

float_types! {
    F32: words => [words[0].float_bits(), words[1].float_bits()];
    F16: words => {
        let ([a, b], [c, d]) = (words[0].halves(), words[1].halves());
        [a, b, c, d]
    };
    BF16: words => each!(i in [0 1 2 3] => (words[i as usize / 2] >> (16 * (i % 2)) << 16).float_bits());
}

macro_rules! block_types {
    ($at:ident; $(
        $name:ident(zero $zero:literal, largest $largest:literal, halves $halves:literal)
        $(with $indices:ident[$k:ident] below $entries:literal = $index:expr)? => $group:expr;
    )*) => {$(
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub(crate) struct $name;

        impl Decoder for $name {
            const FORMAT: WeightType = WeightType::$name;

            #[inline(always)]
            fn expand<S: Simd>(at: Cursor<S>, lines: &mut [Line; GROUP], row: usize) {
                let Group { quads, scales, offsets } = Self::group(at, &Self::indices(at));
                let offsets = offsets.unwrap_or([Floats::splat(-0.0); 2]);
                // With its length hidden, this loop is not unrolled for every type, which would be slow to compile.
                for (q, lines) in black_box(lines.as_chunks_mut::<4>().0).iter_mut().enumerate() {
                    expand_quad(quads[q % 8], $zero, [scales[q / 4 % 2], offsets[q / 4 % 2]], lines, row);
                }
            }
        }

        impl BlockDecoder for $name {
            const ZERO: u8 = $zero;
            const LARGEST: u8 = $largest;
            const HALVES: bool = $halves;

            type Indices<S: Simd> = ($([Indices<S, $entries>; 4],)?);

            #[inline(always)]
            #[allow(unused_variables, clippy::unused_unit)]
            fn indices<S: Simd>($at: Cursor<S>) -> Self::Indices<S> {
                ($(each!($k in [0 1 2 3] => Indices::new($index)),)?)
            }

            #[inline(always)]
            fn group<S: Simd>($at: Cursor<S>, ($($indices,)?): &Self::Indices<S>) -> Group<S> {
                $group
            }
        }
    )*};
}
use block_types;

block_types! { at;
    Q2_0(zero 1, largest 3, halves false) => whole(crumbs(at.codes(0)), at.scale());
    Q4_0(zero 8, largest 15, halves false) => whole(nibbles(four_words(at)), at.scale());
    Q4_1(zero 0, largest 15, halves false) => with_offset(nibbles(four_words(at)), at.scale_words()[0].halves());
    Q5_0(zero 16, largest 31, halves false) => whole(five_bits(at), at.scale());
    Q5_1(zero 0, largest 31, halves false) => with_offset(five_bits(at), at.scale_words()[0].halves());
    Q8_0(zero 128, largest 255, halves false) => {
        let lines = each!(line in [0 1 2 3] => at.codes(line as usize));
        whole(each!(q in [0 1 2 3 4 5 6 7] => lines[q as usize / 2][q as usize % 2] ^ 0x8080_8080), at.scale())
    };
    IQ4_NL(zero 128, largest 255, halves false) => whole(iq4_codes(at), at.scale());
    IQ4_XS(zero 128, largest 255, halves false) => whole(iq4_codes(at), at.scale() * signed_byte(at.sub(), 0));
    MXFP4(zero 12, largest 24, halves false) => {
        whole(indexed(at, const { &raised(FP4_LEVELS, 12) }), at.sub().gather(&HALF_E8M0).float_bits())
    };
    NVFP4(zero 12, largest 24, halves true) => {
        let scales = each!(h in [0 1] => (at.sub() >> (8 * h)).gather(&HALF_E4M3).float_bits());
        halved(indexed(at, const { &raised(FP4_LEVELS, 12) }), scales)
    };
    Q2_K(zero 0, largest 3, halves true) => {
        let ([d, m], sub) = (at.scale_words()[0].halves(), at.sub());
        let offsets = Some(each!(h in [0 1] => m * -1.0 * sub.field(8 * h + 4, 4).to_floats()));
        Group { quads: crumbs(at.codes(0)), scales: each!(h in [0 1] => d * sub.field(8 * h, 4).to_floats()), offsets }
    };
    Q3_K(zero 4, largest 7, halves true) => {
        let (low, top) = (at.sub(), at.block_extra() >> (4 * at.index()));
        let scales = each!(h in [0 1] => (low.field(4 * h, 4) | (top.field(2 * h, 2) << 4)).to_floats() + -32.0);
        halved(with_top_bit(crumbs(at.codes(0)), at.extra(), 2), [at.scale() * scales[0], at.scale() * scales[1]])
    };
    Q4_K(zero 0, largest 15, halves false) => with_offset(nibbles(four_words(at)), k_scale_and_offset(at));
    Q5_K(zero 0, largest 31, halves false) => with_offset(five_bits(at), k_scale_and_offset(at));
    Q6_K(zero 32, largest 63, halves true) => {
        let (low, top) = (nibbles(four_words(at)), at.codes(2));
        let quads = each!(q in [0 1 2 3 4 5 6 7] => {
            low[q as usize] | (move_bits(top[q as usize / 4], 2 * (q % 4), 4) & 0x3030_3030)
        });
        halved(quads, each!(h in [0 1] => at.scale() * signed_byte(at.sub(), h)))
    };
}

const fn raised(levels: [i8; 16], zero: u8) -> [u8; 16] {
    let (mut codes, mut i) = ([0; 16], 0);
    while i < 16 {
        codes[i] = zero.wrapping_add_signed(levels[i]);
        i += 1;
    }
    codes
}

/// The bits of half of each scale, since the FP4 levels are doubled.
static HALF_E8M0: [u32; 256] = {
    let (mut scales, mut byte) = ([0; 256], 0);
    while byte < 256 {
        scales[byte as usize] = if byte < 2 { 1 << (21 + byte) } else { (byte - 1) << 23 };
        byte += 1;
    }
    scales
};

static HALF_E4M3: [u32; 256] = {
    let (mut scales, mut byte) = ([0; 256], 0);
    while byte < 256 {
        scales[byte as usize] = (strata_quant::e4m3(byte) / 2.0).to_bits();
        byte += 1;
    }
    scales
};

#[inline(always)]
fn whole<S: Simd>(quads: [Words<S>; 8], scale: Floats<S>) -> Group<S> {
    halved(quads, [scale; 2])
}

#[inline(always)]
fn halved<S: Simd>(quads: [Words<S>; 8], scales: [Floats<S>; 2]) -> Group<S> {
    Group { quads, scales, offsets: None }
}

#[inline(always)]
fn with_offset<S: Simd>(quads: [Words<S>; 8], [scale, offset]: [Floats<S>; 2]) -> Group<S> {
    Group { quads, scales: [scale; 2], offsets: Some([offset; 2]) }
}

#[inline(always)]
fn k_scale_and_offset<S: Simd>(at: Cursor<S>) -> [Floats<S>; 2] {
    let ([d, m], sub) = (at.scale_words()[0].halves(), at.sub());
    [d * sub.field(0, 8).to_floats(), m * -1.0 * (sub >> 8).to_floats()]
}

#[inline(always)]
fn signed_byte<S: Simd>(word: Words<S>, byte: u32) -> Floats<S> {
    (word >> (8 * byte) << 24).to_floats() * (1.0 / (1 << 24) as f32)
}

#[inline(always)]
fn move_bits<S: Simd>(word: Words<S>, from: u32, to: u32) -> Words<S> {
    if from > to { word >> (from - to) } else { word << (to - from) }
}

#[inline(always)]
fn four_words<S: Simd>(at: Cursor<S>) -> [Words<S>; 4] {
    let ([a, b], [c, d]) = (at.codes(0), at.codes(1));
    [a, b, c, d]
}

#[inline(always)]
fn nibbles<S: Simd>(words: [Words<S>; 4]) -> [Words<S>; 8] {
    each!(q in [0 1 2 3 4 5 6 7] => (words[q as usize / 2] >> (4 * (q % 2))) & 0x0f0f_0f0f)
}

#[inline(always)]
fn crumbs<S: Simd>(words: [Words<S>; 2]) -> [Words<S>; 8] {
    each!(q in [0 1 2 3 4 5 6 7] => (words[q as usize / 4] >> (2 * (q % 4))) & 0x0303_0303)
}

#[inline(always)]
fn with_top_bit<S: Simd>(quads: [Words<S>; 8], bits: Words<S>, place: u32) -> [Words<S>; 8] {
    each!(q in [0 1 2 3 4 5 6 7] => quads[q as usize] | (move_bits(bits, q, place) & (0x0101_0101 << place)))
}

#[inline(always)]
fn five_bits<S: Simd>(at: Cursor<S>) -> [Words<S>; 8] {
    with_top_bit(nibbles(four_words(at)), at.extra(), 4)
}

/// Looks up the indices coding.
#[inline(always)]
fn indexed<S: Simd>(at: Cursor<S>, table: &[u8; 16]) -> [Words<S>; 8] {
    let words = four_words(at);
    each!(q in [0 1 2 3 4 5 6 7] => {
        let (word, first) = (words[q as usize / 2], 16 * (q % 2));
        (Words(S::join_halves((word >> first).0, move_bits(word, first + 4, 16).0)) & 0x0f0f_0f0f).look_up(table)
    })
}

#[inline(always)]
fn iq4_codes<S: Simd>(at: Cursor<S>) -> [Words<S>; 8] {
    if !S::CENTRES_BYTES {
        return indexed(at, const { &raised(IQ4_LEVELS, 128) });
    }
    // Raised in this way, the compiler sees that centring undoes it.
    let signed = indexed(at, const { &raised(IQ4_LEVELS, 0) });
    each!(q in [0 1 2 3 4 5 6 7] => signed[q as usize] ^ 0x8080_8080)
}
