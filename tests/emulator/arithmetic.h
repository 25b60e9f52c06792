// Arithmetic on f16 and bytes, rounded as the GPU rounds it.
#pragma once
#include "machine.h"

#include <math.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

namespace emulator {

using Floats8 = float __attribute__((vector_size(32)));

#ifdef __F16C__
float widen(u32 half) { return _cvtsh_ss(half); }
u32 make_pair(float low, float high) { return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ps(0, 0, high, low), 0)); }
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
u32 make_pair(float low, float high) { return narrow(low) | narrow(high) << 16; }
static void widen_eight(const u16* halves, Floats8& floats) {
    for (int i = 0; i < 8; ++i) floats[i] = widen(halves[i]);
}
#endif

static float low(u32 pair) { return widen(pair & 0xffff); }
static float high(u32 pair) { return widen(pair >> 16); }

// An f32 has over twice the digits of an f16, so rounding these twice is the same as rounding them once.
u32 pair_add(u32 a, u32 b) { return make_pair(low(a) + low(b), high(a) + high(b)); }
u32 pair_multiply(u32 a, u32 b) { return make_pair(low(a) * low(b), high(a) * high(b)); }

// An inexact sum gets an odd last bit, so that it cannot pass for a tie when it is rounded again.
static float add_to_odd(float a, float b) {
    const float sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
    const u32 bits = __builtin_bit_cast(u32, sum);
    if (!(fabsf(error) > 0) || bits & 1) return sum;
    return __builtin_bit_cast(float, (error > 0) == (sum > 0) ? bits + 1 : bits - 1);
}
u32 pair_multiply_add(u32 a, u32 b, u32 c) {
    return make_pair(add_to_odd(low(a) * low(b), low(c)), add_to_odd(high(a) * high(b), high(c)));
}

u32 permute_bytes(u32 low, u32 high, u32 selector) {
    const u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
        const u32 nibble = selector >> 4 * i;
        const signed char byte = bytes >> 8 * (nibble & 7);
        result |= (u32)(u8)(nibble & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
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
