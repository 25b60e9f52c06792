//! AVX-512 with VNNI, and with VBMI or without. A register holds one word of every row of a tile.

use super::Simd;
use super::operators::{each, intrinsics};
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VBMI: bool>;

impl<const VBMI: bool> Simd for Avx512<VBMI> {
    const LANES: usize = 16;
    const CENTRES_BYTES: bool = false;
    const PERMUTES_BYTES: bool = VBMI;
    type W = __m512i;
    type F = __m512;

    intrinsics! {
        unsafe fn load_u8(from: *const u8) -> __m512i { _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())) }
        unsafe fn load_u16(from: *const u8) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) }
        unsafe fn load_u32(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        unsafe fn load_u64(from: *const u8) -> [__m512i; 2] {
            let (first, second) = (Self::load_u32(from), Self::load_u32(from.wrapping_add(64)));
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = Self::or(even, Self::splat(1));
            [_mm512_permutex2var_epi32(first, even, second), _mm512_permutex2var_epi32(first, odd, second)]
        }
        unsafe fn load_f16(from: *const u8) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        unsafe fn store_f32(to: *mut f32, floats: __m512) { _mm512_storeu_ps(to, floats) }
        unsafe fn store_f16(to: *mut u16, floats: __m512) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats))
        }
        unsafe fn store_low_bytes(to: *mut u8, floats: __m512) {
            _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(floats)))
        }
        unsafe fn gather(table: *const u32, indices: &__m512i) -> __m512i {
            _mm512_i32gather_epi32::<4>(*indices, table.cast())
        }

        fn splat(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: u32) -> __m512i { _mm512_sllv_epi32(a, Self::splat(bits)) }
        fn shift_right(a: __m512i, bits: __m512i) -> __m512i { _mm512_srlv_epi32(a, bits) }
        fn repeat_byte(a: __m512i, byte: u32) -> __m512i {
            let first_bytes = _mm512_broadcast_i32x4(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm512_shuffle_epi8(a, Self::or(first_bytes, _mm512_set1_epi8(byte as i8)))
        }
        fn mul_halves(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi16(a, b) }
        fn look_up(table: &[u8; 16], bytes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        fn permute<const N: usize>(table: &[u8; N], low: __m512i, high: __m512i) -> __m512i {
            assert!(VBMI);
            let lines = table.as_chunks::<64>().0;
            if N == 64 {
                return _mm512_permutexvar_epi8(low, Self::load_u32(table.as_ptr()));
            }
            // Each pair of lines answers by seven bits. Every further bit then halves the candidates.
            let mut found = [low; 8];
            for (found, [first, second]) in found.iter_mut().zip(lines.as_chunks::<2>().0) {
                *found = _mm512_permutex2var_epi8(Self::load_u32(first.as_ptr()), low, Self::load_u32(second.as_ptr()));
            }
            for bit in 7..N.ilog2() {
                let odd = _mm512_test_epi8_mask(if bit < 8 { low } else { high }, _mm512_set1_epi8(1 << (bit % 8)));
                for i in 0..N >> (bit + 1) {
                    found[i] = _mm512_mask_blend_epi8(odd, found[2 * i], found[2 * i + 1]);
                }
            }
            found[0]
        }
        fn bytes_at(a: __m512i, starts: [i32; 4]) -> __m512i {
            assert!(VBMI);
            // The instruction counts within pairs of words.
            let starts = each!(byte in [0 1 2 3 4 5 6 7] => (starts[byte as usize % 4] + 32 * (byte as i32 / 4)) as u8);
            _mm512_multishift_epi64_epi8(_mm512_set1_epi64(i64::from_le_bytes(starts)), a)
        }
        fn dot<const N: usize>(quads: [__m512i; N], factors: &[u32; N], _largest: u8) -> __m512i {
            // Chains of four keep the instruction's latency within reach of the scheduler.
            let mut chains = [_mm512_setzero_si512(); 2];
            for q in 0..N {
                chains[q / 4] = _mm512_dpbusd_epi32(chains[q / 4], quads[q], Self::splat(factors[q]));
            }
            _mm512_add_epi32(chains[0], chains[1])
        }

        fn from_bits(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn from_integers(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn from_halves(a: __m512i) -> [__m512; 2] {
            let (low, high) = (_mm512_cvtepi32_epi16(a), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(a)));
            [_mm512_cvtph_ps(low), _mm512_cvtph_ps(high)]
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, addend: __m512) -> __m512 { _mm512_fmadd_ps(a, b, addend) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn largest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
