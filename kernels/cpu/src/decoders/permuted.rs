//! The IQ2 and IQ3 codebooks, looked up by byte permutes.
//!
//! One permute serves 64 indices, so going through a whole table costs less than gathering from it, most of all on AMD's
//! cores. An index comes in two planes: its low byte, and a byte whose lowest bits are the rest.

use crate::simd::{Simd, Words, each};
use strata_quant::codebooks::Codebook;
use strata_quant::layout::lane;

#[repr(C, align(64))]
pub(super) struct ByteTables<const N: usize> {
    /// Each entry's level indices in 16 bits, as the low bytes and the high ones.
    planes: [[u8; N]; 2],
    /// The codes of even quads and of odd ones. A level index starts at bit 1, and its sign is bit 0 or bit 4, so that
    /// two quads share their byte of signs.
    codes: [[u8; 64]; 2],
}

impl<const N: usize> ByteTables<N> {
    pub const fn new<const WIDTH: usize>(book: &Codebook<N, WIDTH>, levels: &[i8], zero: u8) -> Self {
        let (mut tables, mut i) = (Self { planes: [[0; N]; 2], codes: [[0; 64]; 2] }, 0);
        while i < N {
            [tables.planes[0][i], tables.planes[1][i]] = book.fields[i].to_le_bytes();
            i += 1;
        }
        i = 0;
        while i < 64 {
            // The bit above a two-bit index belongs to the next value.
            let level = levels[(i >> 1) % (1 << (16 / WIDTH)) % levels.len()];
            tables.codes[0][i] = zero.wrapping_add_signed(if i & 1 == 0 { level } else { -level });
            tables.codes[1][i] = zero.wrapping_add_signed(if i & 16 == 0 { level } else { -level });
            i += 1;
        }
        tables
    }

    /// A group's codes, from four entries of eight values.
    #[inline(always)]
    pub fn iq2<S: Simd>(&self, [low, high]: [Words<S>; 2], signs: Words<S>) -> [Words<S>; 8] {
        let planes = each!(plane in [0 1] => Words::<S>(S::permute(&self.planes[plane as usize], low.0, high.0)));
        each!(q in [0 1 2 3 4 5 6 7] => {
            self.signed(fields(planes[q as usize % 2], 8 * (q as i32 / 2) - 1, 2), signs, q)
        })
    }

    /// A group's codes, from twice four entries of four values.
    #[inline(always)]
    pub fn iq3<S: Simd>(&self, low: [Words<S>; 2], high: [Words<S>; 2], signs: Words<S>) -> [Words<S>; 8] {
        let entries = each!(half in [0 1] => {
            let (low, high) = (low[half as usize].0, high[half as usize].0);
            let [first, second] = each!(plane in [0 1] => Words::<S>(S::permute(&self.planes[plane as usize], low, high)));
            interleave(first, second)
        });
        each!(q in [0 1 2 3 4 5 6 7] => {
            self.signed(fields(entries[q as usize / 4][q as usize % 2], 16 * (q as i32 / 2 % 2) - 1, 4), signs, q)
        })
    }

    #[inline(always)]
    fn signed<S: Simd>(&self, levels: Words<S>, signs: Words<S>, quad: u32) -> Words<S> {
        let index = (levels & 0x0e0e_0e0e) | (fields(signs, 8 * (quad as i32 / 2), 1) & !0x0e0e_0e0e);
        Words(S::permute(&self.codes[quad as usize % 2], index.0, index.0))
    }
}

/// Gives each value of a quad a byte that starts at its field.
#[inline(always)]
fn fields<S: Simd>(word: Words<S>, first: i32, bits: i32) -> Words<S> {
    Words(S::bytes_at(word.0, each!(byte in [0 1 2 3] => first + bits * lane(byte as usize) as i32)))
}

/// Pairs the even bytes of two words, and the odd ones.
#[inline(always)]
pub(super) fn interleave<S: Simd>(first: Words<S>, second: Words<S>) -> [Words<S>; 2] {
    [(first & 0x00ff_00ff) | ((second << 8) & 0xff00_ff00), ((first >> 8) & 0x00ff_00ff) | (second & 0xff00_ff00)]
}
