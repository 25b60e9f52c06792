// Arithmetic on f16 and bytes, rounded as the GPU rounds it.
#pragma once
#include "machine.h"

#include <math.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

namespace emulator {

using Floats4 = float __attribute__((vector_size(16)));
using Floats8 = float __attribute__((vector_size(32)));

#ifdef __F16C__
float widen(u32 half) { return _cvtsh_ss(half); }
static Floats4 widen_pair(u32 pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }
static u32 narrow_pair(Floats4 pair) { return _mm_cvtsi128_si32(_mm_cvtps_ph(pair, 0)); }
static void widen_eight(const u16* halves, Floats8& floats) {
    floats = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)halves));
}
#else
float widen(u32 half) {
    const u32 sign = (half & 0x8000) << 16, rest = (half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00) return __builtin_bit_cast(float, sign | 0x7f800000 | rest);
    return __builtin_bit_cast(float, sign | rest) * 0x1p112f;
}
static u32 narrow(float value) {
    const u32 bits = __builtin_bit_cast(u32, value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return sign | 0x7fff;
    if (fabsf(value) >= 65520.0f) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | (u32)rintf(fabsf(value) * 0x1p24f);
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}
static Floats4 widen_pair(u32 pair) { return Floats4{widen(pair & 0xffff), widen(pair >> 16)}; }
static u32 narrow_pair(Floats4 pair) { return narrow(pair[0]) | narrow(pair[1]) << 16; }
static void widen_eight(const u16* halves, Floats8& floats) {
    for (int i = 0; i < 8; ++i) floats[i] = widen(halves[i]);
}
#endif

u32 make_pair(float low, float high) { return narrow_pair(Floats4{low, high}); }

// An f32 has over twice the digits of an f16, so rounding these twice is the same as rounding them once.
u32 pair_add(u32 a, u32 b) { return narrow_pair(widen_pair(a) + widen_pair(b)); }
u32 pair_multiply(u32 a, u32 b) { return narrow_pair(widen_pair(a) * widen_pair(b)); }

// An inexact sum gets an odd last bit, so that it cannot pass for a tie when it is rounded again.
static Floats4 add_to_odd(Floats4 a, Floats4 b) {
    const Floats4 sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
    // A comparison gives -1 where it holds.
    const auto inexact = (error > 0) | (error < 0), overshot = (error > 0) ^ (sum > 0);
    return (Floats4)(((decltype(inexact))sum + (inexact & overshot)) | (inexact & 1));
}
u32 pair_multiply_add(u32 a, u32 b, u32 c) {
    return narrow_pair(add_to_odd(widen_pair(a) * widen_pair(b), widen_pair(c)));
}

u32 permute_bytes(u32 low, u32 high, u32 selector) {
    const u64 bytes = (u64)high << 32 | low;
    const u32 halves = (selector & 0xff) | (selector & 0xff00) << 8, nibbles = (halves | halves << 4) & 0x0f0f0f0f;
#ifdef __SSSE3__
    const u32 picked = _mm_cvtsi128_si32(_mm_shuffle_epi8(_mm_set1_epi64x(bytes), _mm_cvtsi32_si128(nibbles)));
#else
    u32 picked = 0;
    for (int bit = 0; bit < 32; bit += 8) picked |= (u32)(u8)(bytes >> 8 * (nibbles >> bit & 7)) << bit;
#endif
    // A nibble's top bit asks for the byte's sign.
    const u32 wants_sign = (nibbles >> 3 & 0x01010101) * 255, signs = (picked >> 7 & 0x01010101) * 255;
    return (picked & ~wants_sign) | (signs & wants_sign);
}

int round_to_int(float value) {
    if (value != value) return 0;
    return value >= 0x1p31f ? 0x7fffffff : value <= -0x1p31f ? -0x7fffffff - 1 : (int)rintf(value);
}

void sine_cosine(float half_turns, float& sine, float& cosine) {
    const double angle = M_PI * remainder(half_turns, 2.0);
    sine = sin(angle), cosine = cos(angle);
}

}  // namespace emulator
