//! The types that look their values up in a codebook, four or eight at a time.

use super::permuted::{ByteTables, interleave};
use super::*;
use crate::simd::Indices;
use strata_quant::codebooks::{self, IQ1_LEVELS, IQ2_LEVELS, IQ3_S_LEVELS, IQ3_XXS_LEVELS};

block_types! { at;
    IQ1_S(zero 9, largest 18, halves false)
    with indices[k] below 2048 = at.extra().field(8 * k, 8) | (at.sub() >> (3 * k) << 8) => {
        let word = at.sub();
        let words = each!(k in [0 1 2 3] => iq1_word(&indices[k as usize], word >> 15));
        whole(levels(words, &IQ1_CODES), at.scale() * odd(word.field(12, 3), 0.125))
    };
    IQ1_M(zero 9, largest 18, halves true)
    with indices[k] below 2048 = at.extra().field(8 * k, 8) | (at.sub() >> (4 * k) << 8) => {
        let (high, [first, second]) = (at.sub(), at.scale_words());
        let words = each!(k in [0 1 2 3] => iq1_word(&indices[k as usize], high.field(4 * k + 3, 1)));
        let d = first.field(12, 4) | (first >> 28 << 4) | (second.field(12, 4) << 8) | (second >> 28 << 12);
        let s = at.index();
        let scales = (if s < 4 { first } else { second }) >> (16 * (s / 2 % 2) + 6 * (s % 2));
        halved(levels(words, &IQ1_CODES), each!(h in [0 1] => d.halves()[0] * odd(scales.field(3 * h, 3), 0.125)))
    };
    IQ2_XXS(zero 43, largest 86, halves false) => {
        let [low, word] = at.codes(0);
        let signs = even_signs(spread_sevens(word));
        let quads = if const { S::PERMUTES_BYTES } {
            const { &ByteTables::new(&codebooks::IQ2_XXS, &IQ2_LEVELS, 43) }.iq2([low; 2], signs)
        } else {
            let entries = at.entries(0, &codebooks::IQ2_XXS.nibbles);
            levels(each!(k in [0 1 2 3] => with_signs(entries[k as usize], signs, k)), &IQ2_CODES)
        };
        whole(quads, at.scale() * odd(word >> 28, 0.125))
    };
    IQ2_XS(zero 43, largest 86, halves true) => {
        let [first, second] = at.codes(0);
        // The sign bytes of entries 0, 2, 1 and 3.
        let signs = even_signs(((first >> 9) & 0x007f_007f) | ((second >> 1) & 0x7f00_7f00));
        let quads = if const { S::PERMUTES_BYTES } {
            let tables = const { &ByteTables::new(&codebooks::IQ2_XS, &IQ2_LEVELS, 43) };
            let [a, b, e, f, c, d, g, h] = tables.iq2(interleave(first, second), signs);
            [a, b, c, d, e, f, g, h]
        } else {
            let entries = at.entries(0, &codebooks::IQ2_XS.nibbles);
            levels(each!(k in [0 1 2 3] => with_signs(entries[k as usize], signs, k % 2 * 2 + k / 2)), &IQ2_CODES)
        };
        halved(quads, each!(h in [0 1] => at.scale() * odd(at.sub().field(4 * h, 4), 0.125)))
    };
    IQ2_S(zero 43, largest 86, halves true)
    with indices[k] below 1024 = at.codes(0)[0].field(8 * k, 8) | (move_bits(at.sub(), 2 * k, 8) & 0x300) => {
        let ([low, signs], sub) = (at.codes(0), at.sub());
        let quads = if const { S::PERMUTES_BYTES } {
            let high = Words(S::bytes_at(sub.0, [0, 2, 4, 6]));
            const { &ByteTables::new(&codebooks::IQ2_S, &IQ2_LEVELS, 43) }.iq2([low, high], signs)
        } else {
            let table = &codebooks::IQ2_S.nibbles;
            levels(each!(k in [0 1 2 3] => with_signs(indices[k as usize].gather(table), signs, k)), &IQ2_CODES)
        };
        halved(quads, each!(h in [0 1] => at.scale() * odd(sub.field(8 + 4 * h, 4), 0.125)))
    };
    IQ3_XXS(zero 62, largest 124, halves false) => {
        let (word, table) = (at.extra(), const { &mirrored(&IQ3_XXS_LEVELS, 8, 62) });
        let signs = even_signs(spread_sevens(word));
        let quads = if const { S::PERMUTES_BYTES } {
            const { &ByteTables::new(&codebooks::IQ3_XXS, &IQ3_XXS_LEVELS, 62) }.iq3(at.codes(0), at.codes(0), signs)
        } else {
            let [[a, b, c, d], [e, f, g, h]] = each!(half in [0 1] => {
                let entries = at.entries(half, &codebooks::IQ3_XXS.nibbles);
                each!(k in [0 1 2 3] => signed_quad(entries[k as usize], signs, 4 * half + k, table))
            });
            [a, b, c, d, e, f, g, h]
        };
        whole(quads, at.scale() * odd(word >> 28, 0.25))
    };
    IQ3_S(zero 15, largest 30, halves false) => {
        let (top, signs, table) = (at.sub(), at.extra(), const { &mirrored(&IQ3_S_LEVELS, 8, 15) });
        let quads = if const { S::PERMUTES_BYTES } {
            let high = [Words(S::bytes_at(top.0, [0, 1, 2, 3])), Words(S::bytes_at(top.0, [4, 5, 6, 7]))];
            const { &ByteTables::new(&codebooks::IQ3_S, &IQ3_S_LEVELS, 15) }.iq3(at.codes(0), high, signs)
        } else {
            let [[a, b, c, d], [e, f, g, h]] = each!(half in [0 1] => {
                let entries = at.entries(half, &IQ3_S_PAIRS);
                each!(k in [0 1 2 3] => {
                    let q = 4 * half + k;
                    signed_quad(entries[k as usize] >> (move_bits(top, q, 2) & 4), signs, q, table)
                })
            });
            [a, b, c, d, e, f, g, h]
        };
        whole(quads, at.scale() * odd(at.block_extra().field(4 * at.index(), 4), 1.0))
    };
}

/// The codes of the levels, and from index `negative` on those of their negatives.
const fn mirrored(levels: &[i8], negative: usize, zero: u8) -> [u8; 16] {
    let (mut both, mut i) = ([0; 16], 0);
    while i < levels.len() {
        (both[i], both[negative + i]) = (levels[i], -levels[i]);
        i += 1;
    }
    raised(both, zero)
}

const IQ2_CODES: [u8; 16] = mirrored(&IQ2_LEVELS, 4, 43);

/// In eighths: the levels plus one eighth, and from index 4 on less one eighth.
const IQ1_CODES: [u8; 16] = {
    let (mut eighths, mut i) = ([0; 16], 0);
    while i < IQ1_LEVELS.len() {
        (eighths[i], eighths[4 + i]) = (8 * IQ1_LEVELS[i] + 1, 8 * IQ1_LEVELS[i] - 1);
        i += 1;
    }
    raised(eighths, 9)
};

/// Entry `i` in the low nibbles and `256 + i` in the high ones, so that an index's top bit is needed only afterwards.
static IQ3_S_PAIRS: [u32; 256] = {
    let (mut pairs, mut i) = ([0; 256], 0);
    while i < 256 {
        pairs[i] = codebooks::IQ3_S.nibbles[i] | (codebooks::IQ3_S.nibbles[256 + i] << 4);
        i += 1;
    }
    pairs
};

/// `(2 n + 1) * factor`.
#[inline(always)]
fn odd<S: Simd>(n: Words<S>, factor: f32) -> Floats<S> {
    n.to_floats().mul_add(Floats::splat(2.0 * factor), Floats::splat(factor))
}

/// Looks up nibbles that are below 8, and so need no masks.
#[inline(always)]
fn levels<S: Simd>(words: [Words<S>; 4], table: &[u8; 16]) -> [Words<S>; 8] {
    each!(q in [0 1 2 3 4 5 6 7] => (words[q as usize / 2] >> (4 * (q % 2))).look_up(table))
}

/// An entry, with the bit `negative` as bit 2 of every nibble.
#[inline(always)]
fn iq1_word<S: Simd>(index: &Indices<S, 2048>, negative: Words<S>) -> Words<S> {
    let top_bits = Words(S::mul_halves(negative.repeat_byte(0).0, S::splat(0x0044_0044)));
    index.gather(&codebooks::IQ1.nibbles) | top_bits
}

/// Gives each of four 7-bit fields a byte.
#[inline(always)]
fn spread_sevens<S: Simd>(word: Words<S>) -> Words<S> {
    let pairs = Words::<S>(S::join_halves(word.0, (word << 2).0));
    (pairs & 0x007f_007f) | ((pairs << 1) & 0x7f00_7f00)
}

/// Sets the top bit of every byte that has an odd number of bits.
#[inline(always)]
fn even_signs<S: Simd>(sevens: Words<S>) -> Words<S> {
    const PARITY: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    sevens | ((sevens ^ (sevens >> 4)) & 0x0f0f_0f0f).look_up(&PARITY)
}

/// One byte of `signs` as bit `place`, 2 or 3, of each nibble of the nibbles coding. Other bits mean nothing.
#[inline(always)]
fn spread_signs<S: Simd>(signs: Words<S>, byte: u32, place: u32) -> Words<S> {
    // Even signs belong in the low half and odd ones in the high. Each product is two shifted copies, which meet
    // in one unused bit only.
    Words(S::mul_halves((signs.repeat_byte(byte) & 0x00aa_0055).0, S::splat(0x0041_0082 << (place - 1))))
}

/// Gives an entry of eight level indices below 4 one byte of `signs`.
#[inline(always)]
fn with_signs<S: Simd>(entry: Words<S>, signs: Words<S>, byte: u32) -> Words<S> {
    entry | (spread_signs(signs, byte, 2) & 0x4444_4444)
}

/// Looks up an entry of four level indices below 8, with its half of a byte of `signs`.
#[inline(always)]
fn signed_quad<S: Simd>(entry: Words<S>, signs: Words<S>, quad: u32, table: &[u8; 16]) -> Words<S> {
    let codes = (entry | ((spread_signs(signs, quad / 2, 3) >> (4 * (quad % 2))) & 0x0808_0808)).look_up(table);
    S::finish_before_next_entries(codes.0);
    codes
}
