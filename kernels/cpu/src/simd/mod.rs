//! Vectors of 32-bit lanes on each instruction set, and the choice among them at run time.
//!
//! Vector code is written once, generic over [`Simd`], and entered through [`vectorised!`]. All that it calls must be
//! `#[inline(always)]`, closures included: a function left out of line is compiled without the instruction set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx2_gather;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod instruction_set;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
mod operators;
pub(crate) mod portable;

pub use instruction_set::InstructionSet;
pub(crate) use instruction_set::{Supported, vectorised};
pub(crate) use operators::{Floats, Indices, Words, each};
pub(crate) use strata_quant::half_to_float;

/// The primitives of one instruction set. Only [`vectorised!`] names an implementation other than the portable one,
/// and only once it holds proof that the CPU has the instructions.
pub(crate) trait Simd: Copy {
    const LANES: usize;
    /// Whether [`Self::dot`] takes 128 off codes that use a byte's whole range.
    const CENTRES_BYTES: bool;
    /// Whether it has [`Self::permute`] and [`Self::bytes_at`].
    const PERMUTES_BYTES: bool = false;
    type W: Copy;
    type F: Copy;

    /// # Safety
    /// This and the other loads read `LANES` elements, which must be readable. They need no alignment.
    unsafe fn load_u8(from: *const u8) -> Self::W;
    unsafe fn load_u16(from: *const u8) -> Self::W;
    unsafe fn load_u32(from: *const u8) -> Self::W;
    /// The low words and the high words.
    unsafe fn load_u64(from: *const u8) -> [Self::W; 2];
    unsafe fn load_f16(from: *const u8) -> Self::F;
    /// # Safety
    /// This and the other stores write `LANES` elements, which must be writable.
    unsafe fn store_f32(to: *mut f32, floats: Self::F);
    unsafe fn store_f16(to: *mut u16, floats: Self::F);
    /// The lowest byte of each float's bits.
    unsafe fn store_low_bytes(to: *mut u8, floats: Self::F);
    /// # Safety
    /// Every index must lie within the table.
    unsafe fn gather(table: *const u32, indices: &Self::W) -> Self::W;
    /// The entries that 8-byte elements pick, by each of four neighbouring indices from byte `byte` on. An index is a
    /// byte for a table of 256, and else the low bits of two.
    ///
    /// # Safety
    /// As for the loads. `N` must be a power of two from 256 to 65,536, and the indices must be whole words.
    #[inline(always)]
    unsafe fn load_entries<const N: usize>(table: &[u32; N], elements: *const u8, byte: u32) -> [Self::W; 4] {
        // SAFETY: the caller vouches for the elements, and the mask keeps every index below N.
        unsafe {
            let words = Self::load_u64(elements);
            each!(k in [0 1 2 3] => {
                let byte = byte + if N == 256 { k } else { 2 * k };
                let bits = Self::shift_right(words[byte as usize / 4], Self::splat(8 * (byte % 4)));
                Self::gather(table.as_ptr(), &Self::and(bits, Self::splat(N as u32 - 1)))
            })
        }
    }
    /// Only orders the code. The compiler would put all of a group's [`Self::load_entries`] before all of its
    /// arithmetic, further apart than an older CPU can overlap them.
    #[inline(always)]
    fn finish_before_next_entries(_value: Self::W) {}

    fn splat(word: u32) -> Self::W;
    fn and(a: Self::W, b: Self::W) -> Self::W;
    fn or(a: Self::W, b: Self::W) -> Self::W;
    fn xor(a: Self::W, b: Self::W) -> Self::W;
    fn shift_left(a: Self::W, bits: u32) -> Self::W;
    /// Each word by a count of its own, below 32.
    fn shift_right(a: Self::W, bits: Self::W) -> Self::W;
    /// Copies one byte of each word to all four.
    fn repeat_byte(a: Self::W, byte: u32) -> Self::W;
    /// The low half of each word of one, and the high half of the other's.
    #[inline(always)]
    fn join_halves(low: Self::W, high: Self::W) -> Self::W {
        Self::or(Self::and(low, Self::splat(0xffff)), Self::and(high, Self::splat(0xffff_0000)))
    }
    /// The low 16 bits of the product of each 16-bit half.
    fn mul_halves(a: Self::W, b: Self::W) -> Self::W;
    /// Replaces every byte, which must be below 128, by the entry of its low four bits.
    fn look_up(table: &[u8; 16], bytes: Self::W) -> Self::W;
    /// Replaces every byte of `low` by an entry of a table of 64, or of a power of two from 256 on. The same byte of
    /// `high` continues the index, which wraps around the table.
    fn permute<const N: usize>(_table: &[u8; N], _low: Self::W, _high: Self::W) -> Self::W {
        unreachable!("this set has no byte permutes")
    }
    /// Fills each byte of a word with the eight bits of that word from a start on. Bits beyond its ends mean nothing.
    fn bytes_at(_a: Self::W, _starts: [i32; 4]) -> Self::W {
        unreachable!("this set has no byte permutes")
    }
    /// In each lane, the sum over `q` of the products of the bytes of `quads[q]` with the four of `factors[q]`.
    /// Those are unsigned and at most `largest`, which is 255 or below 128; these are signed and not -128.
    fn dot<const N: usize>(quads: [Self::W; N], factors: &[u32; N], largest: u8) -> Self::W;

    fn from_bits(a: Self::W) -> Self::F;
    fn from_integers(a: Self::W) -> Self::F;
    /// The low and the high f16 of each word.
    fn from_halves(a: Self::W) -> [Self::F; 2];
    fn add(a: Self::F, b: Self::F) -> Self::F;
    fn mul(a: Self::F, b: Self::F) -> Self::F;
    fn mul_add(a: Self::F, b: Self::F, addend: Self::F) -> Self::F;
    /// Either operand, or NaN, if one is NaN.
    fn max(a: Self::F, b: Self::F) -> Self::F;
    /// These two go across the lanes.
    fn sum(a: Self::F) -> f32;
    fn largest(a: Self::F) -> f32;

    /// Starts to fetch a cache line, if the address is a valid one.
    fn prefetch(address: *const u8);
}
