// The rows that a block of a GEMM works on: the next TOKENS in order, or with BATCHES some assignments of one expert.
//
// Arguments  BATCHES, FIRST_BATCHES, ORDER: optional; see group.cuh
//            scalars 0 and 1: the first expert that WEIGHTS holds, and how many
//            WEIGHTS and INPUT are named in faults
// Constants  TOKENS, COPIES (rows for each token), and with BATCHES also EXPERTS, USED and EXPERT_BYTES
#pragma once
#include "math.cuh"

struct Batch {
    u32 first, count;
    // Where the expert's blob starts.
    u64 blob;

    static DEVICE Batch of_block(Memory& memory) {
        if constexpr (present(BATCHES)) {
            // The batches of the experts in WEIGHTS come first in the grid.
            const u32 first_expert = memory.scalar(0), experts = memory.scalar(1);
            const u32 batch = block_y() + (present(FIRST_BATCHES) ? memory.load<u32>(FIRST_BATCHES, first_expert) : 0);
            if (present(FIRST_BATCHES) && batch >= divide_up(memory.control.tokens * USED, TOKENS) + EXPERTS) return {};
            // Expert, first and count.
            const auto record = memory.load<u32, 4>(BATCHES, 4 * batch);
            const u32 expert = record[0] - first_expert;
            const bool valid = record[2] > 0 && memory.guard(WEIGHTS, record[0], EXPERTS) && expert < experts &&
                               memory.guard(ORDER, (u64)record[1] + record[2] - 1, memory.control.tokens * USED);
            return {record[1], valid ? min_u32(record[2], TOKENS) : 0, (u64)expert * EXPERT_BYTES};
        } else {
            return {block_y() * TOKENS, min_u32(TOKENS, memory.control.tokens * COPIES - block_y() * TOKENS), 0};
        }
    }

    // For experts: `token * USED + rank` of the batch's i-th member.
    DEVICE u32 assignment(Memory& memory, u32 i) const {
        const u32 assignment = memory.load<u32>(ORDER, first + i);
        return memory.guard(INPUT, assignment, memory.control.tokens * USED) ? assignment : 0;
    }
};
