// A stage in shared memory: one step of TOKENS rows of int8 activations, copied as they are by a whole block. At 144
// bytes a row, reading them meets no bank twice. Needs TOKENS.
#pragma once
#include "prefill/int8_rows.cuh"

constexpr u32 STEP_BYTES = INT8_STEP_BYTES, STAGE_BYTES = STEP_BYTES * TOKENS;
// Nine threads copy a row, which leaves a few idle.
constexpr u32 ROW_PIECES = STEP_BYTES / 16;
constexpr u32 ROUND_TOKENS = THREADS / ROW_PIECES, COPY_ROUNDS = divide_up(TOKENS, ROUND_TOKENS);

constexpr u32 row_bytes(u32 columns) { return divide_up(columns, 128) * STEP_BYTES; }
DEVICE u32 copied_token(u32 round) { return round * ROUND_TOKENS + thread_index() / ROW_PIECES; }
DEVICE u32 copied_byte() { return thread_index() % ROW_PIECES * 16; }

// As in staged_rows.cuh.
template <class Source> DEVICE void copy_rows(Memory& memory, u32 argument, u32 stage, int count, Source source) {
    Pairs* own = shared_at<Pairs>(stage) + thread_index();
    const int rows = count - copied_token(0);
    UNROLL for (u32 round = 0; round < COPY_ROUNDS; ++round) {
        if (copied_token(0) < min_u32(ROUND_TOKENS, TOKENS - round * ROUND_TOKENS)) {
            memory.copy_to_shared(own + round * ROUND_TOKENS * ROW_PIECES, argument, source(round),
                                  rows > int(round * ROUND_TOKENS));
        }
    }
}
