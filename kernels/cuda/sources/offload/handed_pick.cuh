// The picks of a prefill chunk that the host has kept for the CPU. A block takes one.
//
// Arguments  HANDOVER  pinned memory, with their u32 count at byte COUNT_AT, and their u32 assignments at PICKS_AT
// Constants  USED, COUNT_AT, PICKS_AT
#pragma once
#include "math.cuh"

constexpr u32 NO_PICK = ~0u;

// This block's assignment, or NO_PICK.
DEVICE u32 handed_pick(Memory& memory) {
    const u32 count = memory.load<u32>(HANDOVER, COUNT_AT / 4);
    const u32 assignment = memory.load<u32>(HANDOVER, PICKS_AT / 4 + block_x());
    return block_x() < count && memory.guard(HANDOVER, assignment, memory.control.tokens * USED) ? assignment : NO_PICK;
}
