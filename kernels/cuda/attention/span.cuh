// How many positions a token attends to, and how its heads leave.
#pragma once
#include "math.cuh"

constexpr u32 TILE_KEYS = 64;

DEVICE u32 attended_count(u32 position) {
    return KEPT == 0 ? position + 1 : smaller((position + 1) / BLOCK, KEPT) * BLOCK + (position + 1) % BLOCK;
}

// `head` counts over all tokens.
DEVICE Floats output_gate(Memory& memory, u32 head, u32 component) {
    if (!GATED) return {1, 1, 1, 1};
    const Floats gate = memory.load<float, 4>(QUERIES, (2 * head + 1) * HEAD_WIDTH + component);
    return {sigmoid(gate[0]), sigmoid(gate[1]), sigmoid(gate[2]), sigmoid(gate[3])};
}
