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
    unsafe fn gather(table: *const u32, indices: Self::W) -> Self::W {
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
    fn shift_right(a: Self::W, bits: u32) -> Self::W {
        lanes!(i => a[i] >> bits)
    }

    #[inline(never)]
    fn look_up(table: &[u8; 16], bytes: Self::W) -> Self::W {
        bytemuck::cast(bytemuck::cast::<_, [u8; 16]>(bytes).map(|byte| table[usize::from(byte % 16)]))
    }

    #[inline(always)]
    fn dot<const N: usize>(quads: [Self::W; N], factors: &[u32; N], _largest: u8) -> Self::W {
        dot(&quads, factors)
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
    fn sum(a: Self::F) -> f32 {
        (a[0] + a[2]) + (a[1] + a[3])
    }

    #[inline(always)]
    fn prefetch(_address: *const u8) {}
}

#[inline(never)]
fn dot<const N: usize>(quads: &[[u32; 4]; N], factors: &[u32; N]) -> [u32; 4] {
    let mut sums = [0i32; 4];
    for (quad, factors) in quads.iter().zip(factors) {
        let (codes, factors) = (bytemuck::cast::<_, [[u8; 4]; 4]>(*quad), factors.to_le_bytes());
        for (sum, codes) in sums.iter_mut().zip(codes) {
            let products = lanes!(i => i32::from(codes[i]) * i32::from(factors[i] as i8));
            *sum = products.into_iter().fold(*sum, i32::wrapping_add);
        }
    }
    bytemuck::cast(sums)
}
