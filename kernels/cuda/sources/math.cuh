// Small arithmetic, and reductions and scans over a warp or a block. Needs THREADS.
#pragma once
#include "memory.cuh"

constexpr u32 WARPS = THREADS / 32;
constexpr float LOWEST = -3.0e38f;

constexpr u32 min_u32(u32 a, u32 b) { return a < b ? a : b; }
constexpr u32 max_u32(u32 a, u32 b) { return a < b ? b : a; }
constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

template <bool FIRST, class A, class B> struct Choose {
    using Type = A;
};
template <class A, class B> struct Choose<false, A, B> {
    using Type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choose<FIRST, A, B>::Type;
template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

DEVICE u32 lane() { return thread_index() % 32; }
DEVICE u32 warp() { return thread_index() / 32; }

template <class Element> DEVICE Element* shared_at(u32 offset) { return (Element*)(shared_memory() + offset); }

DEVICE float sigmoid(float x) { return divide_roughly(1, 1 + exponential(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float softplus(float x) { return x > 20 ? x : log_one_plus(exponential(x)); }

DEVICE float shuffle_xor(float value, u32 mask) { return as_float(shuffle_xor(as_bits(value), mask)); }

// Over each run of LANES neighbouring lanes.
template <u32 LANES = 32> DEVICE float sum_lanes(float value) {
    UNROLL for (u32 mask = LANES / 2; mask; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}
template <u32 LANES = 32> DEVICE float max_lanes(float value) {
    UNROLL for (u32 mask = LANES / 2; mask; mask /= 2) value = max_f32(value, shuffle_xor(value, mask));
    return value;
}

template <u32 COUNT> DEVICE float sum_strided(const float* values, u32 stride) {
    float sums[4] = {};
    UNROLL for (u32 i = 0; i < COUNT; ++i) sums[i % 4] = i < 4 ? values[i * stride] : sums[i % 4] + values[i * stride];
    return sums[0] + sums[1] + (sums[2] + sums[3]);
}

// `room` holds WARPS floats, and may be used again at once.
DEVICE float sum_block(float value, float* room) {
    value = sum_lanes(value);
    if (lane() == 0) room[warp()] = value;
    sync_block();
    value = 0;
    UNROLL for (u32 other = 0; other < WARPS; ++other) value += room[other];
    sync_block();
    return value;
}

// The sum of `value` over the threads before this one. `room` holds WARPS words, free again after the next barrier.
DEVICE u32 exclusive_scan(u32 value, u32* room) {
    u32 through = value;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 other = shuffle(through, (lane() - distance) % 32);
        if (lane() >= distance) through += other;
    }
    if (lane() == 31) room[warp()] = through;
    sync_block();
    return through - value + warp_sum_unsigned(lane() < warp() ? room[lane()] : 0);
}

DEVICE float dot(Floats a, Floats b) { return a[0] * b[0] + a[1] * b[1] + (a[2] * b[2] + a[3] * b[3]); }
DEVICE Floats operator*(Floats a, Floats b) { return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]}; }
DEVICE Floats operator*(Floats a, float b) { return a * Floats{b, b, b, b}; }
DEVICE Floats operator+(Floats a, Floats b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]}; }

using FourHalves = Vector<u32, 2>;
DEVICE FourHalves to_halves(Floats values) {
    return {pack_half2(values[0], values[1]), pack_half2(values[2], values[3])};
}
DEVICE Floats to_floats(u32 first, u32 second) {
    return {low_of(first), high_of(first), low_of(second), high_of(second)};
}

constexpr u32 SIGN_BIT = 0x80000000;

// Orders as the floats do, with both zeros equal, and is never 0.
DEVICE u32 sort_key(float value) {
    const u32 bits = as_bits(value + 0.0f);
    return max_u32((bits >> 31) ? ~bits : (bits | SIGN_BIT), 1);
}
DEVICE float from_sort_key(u32 key) { return as_float((key >> 31) ? (key & ~SIGN_BIT) : ~key); }
