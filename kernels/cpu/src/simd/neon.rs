//! NEON with the dot product extension.

use super::Simd;
use super::operators::intrinsics;
use std::arch::aarch64::*;
use std::arch::asm;

#[derive(Clone, Copy)]
pub(crate) struct Neon;

/// Stable Rust has no intrinsic for this instruction.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only its three registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Neon {
    const LANES: usize = 4;
    const CENTRES_BYTES: bool = true;
    type W = uint32x4_t;
    type F = float32x4_t;

    intrinsics! {
        unsafe fn load_u8(from: *const u8) -> uint32x4_t {
            vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(from.cast::<u32>().read_unaligned().into()))))
        }
        unsafe fn load_u16(from: *const u8) -> uint32x4_t { vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))) }
        unsafe fn load_u32(from: *const u8) -> uint32x4_t { vreinterpretq_u32_u8(vld1q_u8(from)) }
        unsafe fn load_u64(from: *const u8) -> [uint32x4_t; 2] {
            let (first, second) = (Self::load_u32(from), Self::load_u32(from.wrapping_add(16)));
            [vuzp1q_u32(first, second), vuzp2q_u32(first, second)]
        }
        unsafe fn load_f16(from: *const u8) -> float32x4_t { vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))) }
        unsafe fn store_f32(to: *mut f32, floats: float32x4_t) { vst1q_f32(to, floats) }
        unsafe fn store_f16(to: *mut u16, floats: float32x4_t) {
            vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(floats)))
        }
        unsafe fn store_low_bytes(to: *mut u8, floats: float32x4_t) {
            let bytes = vqtbl1_u8(vreinterpretq_u8_f32(floats), vcreate_u8(0x0c08_0400));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)))
        }
        unsafe fn gather(table: *const u32, indices: &uint32x4_t) -> uint32x4_t {
            let indices = *indices;
            let words = vld1q_dup_u32(table.add(vgetq_lane_u32::<0>(indices) as usize));
            let words = vld1q_lane_u32::<1>(table.add(vgetq_lane_u32::<1>(indices) as usize), words);
            let words = vld1q_lane_u32::<2>(table.add(vgetq_lane_u32::<2>(indices) as usize), words);
            vld1q_lane_u32::<3>(table.add(vgetq_lane_u32::<3>(indices) as usize), words)
        }

        fn splat(word: u32) -> uint32x4_t { vdupq_n_u32(word) }
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vandq_u32(a, b) }
        fn or(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vorrq_u32(a, b) }
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { veorq_u32(a, b) }
        fn shift_left(a: uint32x4_t, bits: u32) -> uint32x4_t { vshlq_u32(a, vdupq_n_s32(bits as i32)) }
        fn shift_right(a: uint32x4_t, bits: uint32x4_t) -> uint32x4_t {
            vshlq_u32(a, vnegq_s32(vreinterpretq_s32_u32(bits)))
        }
        fn repeat_byte(a: uint32x4_t, byte: u32) -> uint32x4_t {
            let first_bytes = vld1q_u8([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12].as_ptr());
            vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(a), vorrq_u8(first_bytes, vdupq_n_u8(byte as u8))))
        }
        fn mul_halves(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
            vreinterpretq_u32_u16(vmulq_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b)))
        }
        fn look_up(table: &[u8; 16], bytes: uint32x4_t) -> uint32x4_t {
            let indices = vandq_u8(vreinterpretq_u8_u32(bytes), vdupq_n_u8(15));
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), indices))
        }
        fn dot<const N: usize>(quads: [uint32x4_t; N], factors: &[u32; N], largest: u8) -> uint32x4_t {
            let centre = vdupq_n_u32(if largest == u8::MAX { 0x8080_8080 } else { 0 });
            let mut chains = [vdupq_n_u32(0); 2];
            for q in 0..N {
                chains[q / 4] = signed_dot(chains[q / 4], veorq_u32(quads[q], centre), vdupq_n_u32(factors[q]));
            }
            vaddq_u32(chains[0], chains[1])
        }

        fn from_bits(a: uint32x4_t) -> float32x4_t { vreinterpretq_f32_u32(a) }
        fn from_integers(a: uint32x4_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_u32(a)) }
        fn from_halves(a: uint32x4_t) -> [float32x4_t; 2] {
            [vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(a))), vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32::<16>(a)))]
        }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, addend: float32x4_t) -> float32x4_t { vfmaq_f32(addend, a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn sum(a: float32x4_t) -> f32 { vaddvq_f32(a) }
        fn largest(a: float32x4_t) -> f32 { vmaxvq_f32(a) }

        fn prefetch(address: *const u8) {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}
