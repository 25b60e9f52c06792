//! Plain arrays, for any CPU.

use super::{Simd, half_to_float};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

/// The array of the expression's values in the four lanes.
macro_rules! lanes {
    ($lane:ident => $value:expr) => {
        lanes!($lane => $value; 0 1 2 3)
    };
    ($lane:ident => $value:expr; $($index:literal)*) => {
        [$({
            let $lane = $index;
            $value
        }),*]
    };
}

impl Simd for Portable {
    const LANES: usize = 4;
    const CENTRES_BYTES: bool = false;
    type W = [u32; 4];
    type F = [f32; 4];

    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> Self::W {
        // SAFETY: the caller vouches for the memory.
        let bytes = unsafe { *from.cast::<[u8; 4]>() };
        lanes!(i => bytes[i].into())
    }

    #[inline(always)]
    unsafe fn load_u16(from: *const u8) -> Self::W {
        // SAFETY: the caller vouches for the memory.
        let bytes = unsafe { *from.cast::<[[u8; 2]; 4]>() };
        lanes!(i => u16::from_le_bytes(bytes[i]).into())
    }

    #[inline(always)]
    unsafe fn load_u32(from: *const u8) -> Self::W {
        // SAFETY: the caller vouches for the memory.
        let bytes = unsafe { *from.cast::<[[u8; 4]; 4]>() };
        lanes!(i => u32::from_le_bytes(bytes[i]))
    }

    #[inline(always)]
    unsafe fn load_u64(from: *const u8) -> [Self::W; 2] {
        // SAFETY: the caller vouches for the memory.
        let bytes = unsafe { *from.cast::<[[[u8; 4]; 2]; 4]>() };
        [lanes!(i => u32::from_le_bytes(bytes[i][0])), lanes!(i => u32::from_le_bytes(bytes[i][1]))]
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self::F {
        // SAFETY: the caller vouches for the memory.
        let halves = unsafe { Self::load_u16(from) };
        lanes!(i => half_to_float(halves[i]))
    }

    #[inline(always)]
    unsafe fn store_f32(to: *mut f32, floats: Self::F) {
        // SAFETY: the caller vouches for the memory.
        unsafe { *to.cast() = floats }
    }

    #[inline(always)]
    unsafe fn store_f16(to: *mut u16, floats: Self::F) {
        // SAFETY: the caller vouches for the memory.
        unsafe { *to.cast() = lanes!(i => half::f16::from_f32_const(floats[i]).to_bits()) }
    }

    #[inline(always)]
    unsafe fn store_low_bytes(to: *mut u8, floats: Self::F) {
        // SAFETY: the caller vouches for the memory.
        unsafe { *to.cast() = lanes!(i => floats[i].to_bits() as u8) }
    }

    #[inline(always)]
    unsafe fn gather(table: *const u32, indices: &Self::W) -> Self::W {
        // SAFETY: the caller vouches for the indices.
        unsafe { lanes!(i => *table.wrapping_add(indices[i] as usize)) }
    }

    #[inline(always)]
    fn splat(word: u32) -> Self::W {
        [word; 4]
    }

    #[inline(always)]
    fn and(a: Self::W, b: Self::W) -> Self::W {
        lanes!(i => a[i] & b[i])
    }

    #[inline(always)]
    fn or(a: Self::W, b: Self::W) -> Self::W {
        lanes!(i => a[i] | b[i])
    }

    #[inline(always)]
    fn xor(a: Self::W, b: Self::W) -> Self::W {
        lanes!(i => a[i] ^ b[i])
    }

    #[inline(always)]
    fn shift_left(a: Self::W, bits: u32) -> Self::W {
        lanes!(i => a[i] << bits)
    }

    #[inline(always)]
    fn shift_right(a: Self::W, bits: Self::W) -> Self::W {
        lanes!(i => a[i].wrapping_shr(bits[i]))
    }

    #[inline(always)]
    fn repeat_byte(a: Self::W, byte: u32) -> Self::W {
        lanes!(i => ((a[i] >> (8 * byte)) & 255) * 0x0101_0101)
    }

    #[inline(always)]
    fn mul_halves(a: Self::W, b: Self::W) -> Self::W {
        lanes!(i => (a[i].wrapping_mul(b[i]) & 0xffff) | (a[i] >> 16).wrapping_mul(b[i] & 0xffff_0000))
    }

    #[inline(never)]
    fn look_up(table: &[u8; 16], bytes: Self::W) -> Self::W {
        bytemuck::cast(bytemuck::cast::<_, [u8; 16]>(bytes).map(|byte| table[usize::from(byte % 16)]))
    }

    #[inline(always)]
    fn dot<const N: usize>(quads: [Self::W; N], factors: &[u32; N], _largest: u8) -> Self::W {
        let mut sums = [0; 4];
        for q in 0..N {
            sums = add_products(sums, quads[q], factors[q]);
        }
        sums
    }

    #[inline(always)]
    fn from_bits(a: Self::W) -> Self::F {
        lanes!(i => f32::from_bits(a[i]))
    }

    #[inline(always)]
    fn from_integers(a: Self::W) -> Self::F {
        lanes!(i => a[i] as i32 as f32)
    }

    #[inline(always)]
    fn from_halves(a: Self::W) -> [Self::F; 2] {
        [lanes!(i => half_to_float(a[i])), lanes!(i => half_to_float(a[i] >> 16))]
    }

    #[inline(always)]
    fn add(a: Self::F, b: Self::F) -> Self::F {
        lanes!(i => a[i] + b[i])
    }

    #[inline(always)]
    fn mul(a: Self::F, b: Self::F) -> Self::F {
        lanes!(i => a[i] * b[i])
    }

    /// Not fused, since that is a library call on a CPU without the instruction.
    #[inline(always)]
    fn mul_add(a: Self::F, b: Self::F, addend: Self::F) -> Self::F {
        lanes!(i => a[i] * b[i] + addend[i])
    }

    #[inline(always)]
    fn max(a: Self::F, b: Self::F) -> Self::F {
        lanes!(i => if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn sum(a: Self::F) -> f32 {
        (a[0] + a[2]) + (a[1] + a[3])
    }

    #[inline(always)]
    fn largest(a: Self::F) -> f32 {
        a[0].max(a[2]).max(a[1].max(a[3]))
    }

    #[inline(always)]
    fn prefetch(_address: *const u8) {}
}

/// Every x86-64 CPU has SSE2, but the compiler does not find these instructions by itself.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn add_products(sums: [u32; 4], codes: [u32; 4], factors: u32) -> [u32; 4] {
    use std::arch::x86_64::*;
    // SAFETY: SSE2 is part of the architecture.
    bytemuck::cast(unsafe {
        let (codes, factors) = (bytemuck::cast(codes), _mm_set1_epi32(factors as i32));
        let even_factors = _mm_srai_epi16::<8>(_mm_slli_epi16::<8>(factors));
        let even = _mm_madd_epi16(_mm_and_si128(codes, _mm_set1_epi16(255)), even_factors);
        let odd = _mm_madd_epi16(_mm_srli_epi16::<8>(codes), _mm_srai_epi16::<8>(factors));
        _mm_add_epi32(bytemuck::cast(sums), _mm_add_epi32(even, odd))
    })
}

#[cfg(not(target_arch = "x86_64"))]
fn add_products(sums: [u32; 4], codes: [u32; 4], factors: u32) -> [u32; 4] {
    let product = |codes: u32, shift: usize| i32::from((codes >> shift) as u8) * i32::from((factors >> shift) as i8);
    lanes!(lane => lanes!(byte => product(codes[lane], 8 * byte)).into_iter().fold(sums[lane], u32::wrapping_add_signed))
}
