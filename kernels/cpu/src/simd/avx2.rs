//! AVX2 with FMA and F16C, and with AVX-VNNI or without.

use super::Simd;
use super::avx2_gather::{gather_by_bytes, gather_by_halves, gather_by_words};
use super::operators::{each, intrinsics};
use std::arch::asm;
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>;

#[inline]
#[target_feature(enable = "avx2")]
fn require(value: __m256i) {
    // SAFETY: it is only a comment.
    unsafe { asm!("/* {} */", in(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const CENTRES_BYTES: bool = !VNNI;
    type W = __m256i;
    type F = __m256;

    intrinsics! {
        unsafe fn load_u8(from: *const u8) -> __m256i { _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())) }
        unsafe fn load_u16(from: *const u8) -> __m256i { _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())) }
        unsafe fn load_u32(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        unsafe fn load_u64(from: *const u8) -> [__m256i; 2] {
            let first = _mm256_loadu2_m128(from.wrapping_add(32).cast(), from.cast());
            let second = _mm256_loadu2_m128(from.wrapping_add(48).cast(), from.wrapping_add(16).cast());
            let (low, high) = (_mm256_shuffle_ps::<0x88>(first, second), _mm256_shuffle_ps::<0xdd>(first, second));
            [_mm256_castps_si256(low), _mm256_castps_si256(high)]
        }
        unsafe fn load_f16(from: *const u8) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        unsafe fn store_f32(to: *mut f32, floats: __m256) { _mm256_storeu_ps(to, floats) }
        unsafe fn store_f16(to: *mut u16, floats: __m256) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats))
        }
        unsafe fn store_low_bytes(to: *mut u8, floats: __m256) {
            let bytes = _mm256_shuffle_epi8(_mm256_castps_si256(floats), Self::splat(0x0c08_0400));
            let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
            _mm_storel_epi64(to.cast(), joined)
        }
        unsafe fn gather(table: *const u32, indices: &__m256i) -> __m256i { gather_by_words(table, indices) }
        unsafe fn load_entries<const N: usize>(table: &[u32; N], elements: *const u8, byte: u32) -> [__m256i; 4] {
            let first = elements.wrapping_add(byte as usize);
            match N {
                256 => gather_by_bytes(table.as_ptr(), first),
                _ => each!(k in [0 1 2 3] => gather_by_halves(table, first.wrapping_add(2 * k as usize))),
            }
        }
        fn finish_before_next_entries(value: __m256i) { require(value) }

        fn splat(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(a: __m256i, bits: u32) -> __m256i { _mm256_sllv_epi32(a, Self::splat(bits)) }
        fn shift_right(a: __m256i, bits: __m256i) -> __m256i { _mm256_srlv_epi32(a, bits) }
        fn repeat_byte(a: __m256i, byte: u32) -> __m256i {
            let first_bytes = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm256_shuffle_epi8(a, Self::or(first_bytes, _mm256_set1_epi8(byte as i8)))
        }
        fn join_halves(low: __m256i, high: __m256i) -> __m256i { _mm256_blend_epi16::<0xaa>(low, high) }
        fn mul_halves(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi16(a, b) }
        fn look_up(table: &[u8; 16], bytes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        fn dot<const N: usize>(quads: [__m256i; N], factors: &[u32; N], largest: u8) -> __m256i {
            if const { VNNI } {
                let mut chains = [_mm256_setzero_si256(); 2];
                for q in 0..N {
                    chains[q / 4] = _mm256_dpbusd_avx_epi32(chains[q / 4], quads[q], Self::splat(factors[q]));
                }
                return _mm256_add_epi32(chains[0], chains[1]);
            }
            // Pairs of products add up in 16 bits for as many quads as cannot overflow.
            let run = (129 / usize::from(largest)).max(1);
            let (mut sums, mut pairs) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for q in 0..N {
                let (mut codes, mut factors) = (quads[q], Self::splat(factors[q]));
                if largest == u8::MAX {
                    let signed = Self::xor(codes, Self::splat(0x8080_8080));
                    (codes, factors) = (_mm256_abs_epi8(signed), _mm256_sign_epi8(factors, signed));
                }
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, factors));
                if (q + 1) % run == 0 || q + 1 == N {
                    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    pairs = _mm256_setzero_si256();
                }
            }
            sums
        }

        fn from_bits(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn from_integers(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn from_halves(a: __m256i) -> [__m256; 2] {
            let order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let sorted = _mm256_permute4x64_epi64::<0xd8>(_mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(order)));
            [_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted))]
        }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, addend: __m256) -> __m256 { _mm256_fmadd_ps(a, b, addend) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn sum(a: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
