// A slot is the index of an expert's blob in EXPERT_BLOBS.
#pragma once
#include "math.cuh"

// For a pick that the CPU or another GPU computes.
constexpr u32 ELSEWHERE = ~0u;

DEVICE bool is_here(Memory& memory, u32 slot) { return slot != ELSEWHERE && memory.guard(EXPERT_BLOBS, slot, SLOT_COUNT); }
