// The tokens that a block of a chunk's product works on: the next TOKENS in order, or some that chose one expert.
#pragma once
#include "math.cuh"

struct Batch {
    u32 first, count;
    // Where the expert's blob starts.
    u64 blob;

    static DEVICE Batch of_block(Memory& memory) {
        if constexpr (present(BATCHES)) {
            const auto record = memory.load<u32, 4>(BATCHES, 4 * block_y());
            const bool valid = record[2] > 0 && memory.guard(WEIGHTS, record[0], EXPERTS) &&
                               memory.guard(ORDER, (u64)record[1] + record[2] - 1, memory.control.tokens * USED);
            return {record[1], valid ? smaller(record[2], TOKENS) : 0, (u64)record[0] * EXPERT_BYTES};
        } else {
            return {block_y() * TOKENS, smaller(TOKENS, memory.control.tokens * COPIES - block_y() * TOKENS), 0};
        }
    }

    // For experts: `token * USED + rank` of the batch's i-th member.
    DEVICE u32 pick(Memory& memory, u32 i) const {
        const u32 pick = memory.load<u32>(ORDER, first + i);
        return memory.guard(INPUT, pick, memory.control.tokens * USED) ? pick : 0;
    }
};
