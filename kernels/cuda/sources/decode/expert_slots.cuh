// A slot is the index of an expert's blob, which is its gate, up and down matrices, in the argument EXPERT_BLOBS.
// Needs SLOT_COUNT, the limit for that index.
#pragma once
#include "math.cuh"

// For an assignment that the CPU or another GPU computes.
constexpr u32 ELSEWHERE = ~0u;

DEVICE bool is_here(Memory& memory, u32 slot) {
    return slot != ELSEWHERE && memory.guard(EXPERT_BLOBS, slot, SLOT_COUNT);
}
