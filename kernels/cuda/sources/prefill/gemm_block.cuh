// What the f16 and the int8 GEMM share: a block's activations on their way through shared memory, and a warp's sums.
// It follows staged_rows.cuh or staged_int8_rows.cuh, which say how rows are laid out and copied.
//
// Constants  TOKENS, STAGES
// Shared     STAGES  u8 [STAGES][STAGE_BYTES]
#pragma once
#include "matrix.cuh"

static_assert(STAGES_BYTES >= STAGES * STAGE_BYTES);

constexpr u32 BUNDLES = TOKENS / 8;
// [tile][bundle of 8 tokens][fragment].
using Sums = Floats[2][BUNDLES];

// Rows that follow one another from `first`.
struct InOrder {
    u32 first;

    DEVICE u32 operator()(u32 token) const { return first + token; }
};

template <u32 COLUMNS, class RowOf> class Activations {
  public:
    // `row_of(token)` is the token's row in the argument, for the first `count` tokens; the rest are zero.
    DEVICE Activations(Memory& memory, u32 argument, u32 count, RowOf row_of)
        : count(count), memory(memory), argument(argument) {
        UNROLL for (u32 round = 0; round < STARTS; ++round) {
            starts[round] = (copied_token(round) < count ? row_of(copied_token(round)) : 0) * ROW_BYTES + copied_byte();
        }
        UNROLL for (u32 step = 0; step + 1 < STAGES; ++step) {
            start(step);
            advance();
        }
    }

    // Returns once the columns of this step and of LATER more are there, for the whole block.
    template <u32 LATER = 0, bool FOR_WGMMA = false> DEVICE void take() {
        wait_for_copies<int(STAGES) - 2 - int(LATER)>();
        if constexpr (FOR_WGMMA) publish_to_wgmma();
        sync_block();
    }

    // Between take() and advance(): copies the columns of a later step to the stage that is free.
    DEVICE void start(u32 step) {
        copy_rows(memory, argument, STAGES_AT + free, STEP_BYTES * step + copied_byte() < ROW_BYTES ? count : 0,
                  [&](u32 round) {
                      return (IN_ORDER ? starts[0] + (u64)round * ROUND_TOKENS * ROW_BYTES : starts[round % STARTS]) +
                             (u64)STEP_BYTES * step;
                  });
        close_copy_batch();
    }

    // Where this step's columns are.
    DEVICE u32 stage() const { return STAGES_AT + after(free); }

    DEVICE void advance() { free = after(free); }

    const u32 count;

  private:
    static constexpr bool IN_ORDER = SAME<RowOf, InOrder>;
    static constexpr u32 STARTS = IN_ORDER ? 1 : COPY_ROUNDS, ROW_BYTES = row_bytes(COLUMNS);
    Memory& memory;
    const u32 argument;
    u32 starts[STARTS], free = 0;

    static DEVICE u32 after(u32 stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }
};

template <u32 COLUMNS, class RowOf>
DEVICE auto start_activations(Memory& memory, u32 argument, u32 count, RowOf row_of) {
    return Activations<COLUMNS, RowOf>(memory, argument, count, row_of);
}

// The group of 32 columns that this lane loads in a step. Past the end any will do, since the activations are zero.
template <class M> DEVICE u32 group_at(u32 step) {
    const u32 t = OPERAND_THREAD;
    return GROUPS_OF<M> % 4 ? min_u32(4 * step + t, GROUPS_OF<M> - 1) : 4 * min_u32(step, STEPS_OF<M> - 1) + t;
}

// One of the two tokens of a bundle that this lane has sums for.
DEVICE u32 token_in(u32 bundle, u32 which) { return 8 * bundle + 2 * MMA_THREAD + which; }

// Calls `action(token, first, second)` for each token that this lane holds, with its rows 2 g and 2 g + 1 of both
// tiles.
template <class Action> DEVICE void each_token(const Sums& sums, u32 count, Action action) {
    UNROLL for (u32 i = 0; i < 2 * BUNDLES; ++i) {
        const u32 bundle = i / 2, token = token_in(bundle, i % 2);
        if (token < count) {
            action(token, Vector<float, 2>{sums[0][bundle][i % 2], sums[0][bundle][2 + i % 2]},
                   Vector<float, 2>{sums[1][bundle][i % 2], sums[1][bundle][2 + i % 2]});
        }
    }
}

// This lane's first row in a tile.
DEVICE u32 row_in(u32 tile) { return 16 * tile + MMA_GROUP * 2; }
