// What attend.cuh and merge.cuh share: how many positions a token attends to, and the gate on its output.
//
// Arguments  QUERIES  f32 [T][HEADS][query, gate][HEAD_WIDTH], if GATED
// Constants  HEAD_WIDTH, GATED, BLOCK (positions in a block), KEPT (blocks that a token selects, or 0 if it reads all)
#pragma once
#include "math.cuh"

constexpr u32 TILE_KEYS = 64;

DEVICE u32 attended_count(u32 position) {
    return KEPT == 0 ? position + 1 : min_u32((position + 1) / BLOCK, KEPT) * BLOCK + (position + 1) % BLOCK;
}

// `head` counts over all tokens.
DEVICE Floats output_gate(Memory& memory, u32 head, u32 component) {
    if (!GATED) return {1, 1, 1, 1};
    const Floats gate = memory.load<float, 4>(QUERIES, (2 * head + 1) * HEAD_WIDTH + component);
    return {sigmoid(gate[0]), sigmoid(gate[1]), sigmoid(gate[2]), sigmoid(gate[3])};
}
