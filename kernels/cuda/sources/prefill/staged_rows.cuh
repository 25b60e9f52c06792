// A stage in shared memory: 128 columns of TOKENS rows of f16 activations, copied by a whole block.
// Neighbouring lanes copy neighbouring pieces of 8 columns, since L2 would otherwise send each sector twice. A group's
// four pieces are then swizzled, so that reading meets no bank twice. Needs TOKENS. With the macro WARPGROUPS,
// the swizzle is wgmma's.
#pragma once
#include "tensor_cores.cuh"

constexpr u32 STEP_BYTES = 256, STAGE_BYTES = STEP_BYTES * TOKENS;
// Sixteen threads copy a row.
constexpr u32 ROUND_TOKENS = THREADS / 16, COPY_ROUNDS = divide_up(TOKENS, ROUND_TOKENS);

constexpr u32 row_bytes(u32 columns) { return 2 * columns; }
DEVICE u32 copied_token(u32 round) { return round * ROUND_TOKENS + thread_index() / 16; }
DEVICE u32 copied_column() { return lane() % 16 * 8; }
DEVICE u32 copied_byte() { return 2 * copied_column(); }
DEVICE u32 swizzled_offset(u32 token, u32 group, u32 piece) {
#if WARPGROUPS
    // As describe_swizzled() has it, for each 8 tokens and each 64 columns.
    return token / 8 * 2048 + group / 2 * 1024 + token % 8 * 128 + 16 * ((group % 2 * 4 + piece) ^ (token % 8));
#else
    return 256 * token + 64 * group + 16 * (piece ^ (group / 2 * 2) ^ (token % 2));
#endif
}

// `source(round)` is the offset of this thread's piece. Rows from `count` on become zeros, which takes no branch, so
// these instructions can mingle with the matmuls.
template <class Source> DEVICE void copy_rows(Memory& memory, u32 argument, u32 stage, int count, Source source) {
    Pairs* own = shared_at<Pairs>(stage + swizzled_offset(copied_token(0), lane() / 4 % 4, lane() % 4));
    const int rows = count - copied_token(0);
    UNROLL for (u32 round = 0; round < COPY_ROUNDS; ++round) {
        if (TOKENS % ROUND_TOKENS == 0 || copied_token(round) < TOKENS) {
            memory.copy_to_shared(own + round * THREADS, argument, source(round), rows > int(round * ROUND_TOKENS));
        }
    }
}

// This lane's operands from a bundle of 8 tokens.
DEVICE Pairs staged_fragment(u32 stage, u32 bundle, u32 piece, u32 group = OPERAND_THREAD) {
    return shared_at<Pairs>(stage + swizzled_offset(OPERAND_GROUP, group, piece))[128 * bundle];
}
