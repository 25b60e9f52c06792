// Activations in int8, as the int8 GEMM reads them. A row is a run of steps of 128 columns, the last filled with zeros.
// A step has one scale, and takes 144 bytes:
//   0    i8 [t][group][half][4]: column 32 group + 16 half + 4 t + i. So lane t's operands of all groups lie together.
//   128  f16 [group]: the sum of the group's codes, for weights that have an offset
//   136  f32: the scale, which is not finite if any of the values is not
#pragma once
#include "math.cuh"

constexpr u32 INT8_STEP_BYTES = 144, INT8_SUMS_AT = 128, INT8_SCALE_AT = 136;

// The whole warp calls this. Each half of it quantises one step, of which lane i has columns 8 i to 8 i + 7, and stores
// it at byte `offset` if it is `wanted`.
DEVICE void store_int8_step(Memory& memory, u32 argument, u64 offset, Pairs halves, bool wanted) {
    // Adding this rounds a float to a whole number, which is then its last byte.
    constexpr float ROUNDER = 0x1.8p23f;
    // As integers, magnitudes order as floats do, with NaN above all.
    u32 bits = 0;
    UNROLL for (u32 i = 0; i < 4; ++i) bits = max_u32(bits, max_u32(halves[i] & 0x7fff, (halves[i] >> 16) & 0x7fff));
    UNROLL for (u32 mask = 8; mask; mask /= 2) bits = max_u32(bits, shuffle_xor(bits, mask));
    const float largest = low_of(bits), inverse = bits ? divide_roughly(127, largest) : 0;
    u32 quads[2];
    float sum = 0;
    UNROLL for (u32 quad = 0; quad < 2; ++quad) {
        const Floats values = to_floats(halves[2 * quad], halves[2 * quad + 1]);
        u32 codes[4];
        UNROLL for (u32 i = 0; i < 4; ++i) {
            const float rounded = values[i] * inverse + ROUNDER;
            codes[i] = as_bits(rounded);
            sum += rounded - ROUNDER;
        }
        quads[quad] =
            permute_bytes(permute_bytes(codes[0], codes[1], 0x40), permute_bytes(codes[2], codes[3], 0x40), 0x5410);
    }
    sum = sum_lanes<4>(sum);
    if (!wanted) return;
    const u32 group = lane() % 16 / 4, piece = lane() % 4;
    UNROLL for (u32 quad = 0; quad < 2; ++quad) {
        memory.store<u8>(argument, offset + 32 * (piece % 2 * 2 + quad) + 8 * group + piece / 2 * 4, quads[quad]);
    }
    if (piece == 0) memory.store_half(argument, (offset + INT8_SUMS_AT) / 2 + group, sum);
    if (piece == 1 && group < 2) memory.store<u8>(argument, offset + INT8_SCALE_AT + 4 * group, largest * (1.0f / 127));
}
