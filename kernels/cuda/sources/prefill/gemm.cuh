// The GEMM of prefill. A block takes TOKENS rows of activations through a pipeline in shared memory, 128 columns at a
// time. Each warp takes two tiles of 16 rows of weights straight into registers, and dequantises them once for all
// tokens. The weights are the A operand of the tensor cores, and a bundle of 8 tokens is B.
//
// Constants  TOKENS, STAGES, RAGGED (blocks often have few of their tokens, and some such counts get their own loop)
//            WAITS_MIDWAY  After a barrier between two steps, all warps load and dequantise at once while the tensor
//                          cores idle. With this, the barrier stands among a step's products, which takes a spare
//                          stage.
// Shared     STAGES  u8 [STAGES][STAGE_BYTES]; see staged_rows.cuh
#pragma once
#include "matrix.cuh"
#include "prefill/staged_rows.cuh"

static_assert(STAGES_BYTES >= STAGES * STAGE_BYTES);
static_assert(!WAITS_MIDWAY || STAGES > 2);

constexpr u32 BUNDLES = TOKENS / 8;
// [tile][bundle of 8 tokens][fragment].
using Sums = Floats[2][BUNDLES];

// Rows that follow one another from `first`.
struct InOrder {
    u32 first;

    DEVICE u32 operator()(u32 token) const { return first + token; }
};

// The activations, on their way through STAGES stages.
template <u32 COLUMNS, class RowOf> class Activations {
  public:
    // `row_of(token)` is the token's row in the argument, for the first `count` tokens; the rest are zero.
    DEVICE Activations(Memory& memory, u32 argument, u32 count, RowOf row_of)
        : count(count), memory(memory), argument(argument) {
        UNROLL for (u32 round = 0; round < STARTS; ++round) {
            starts[round] =
                2 * ((copied_token(round) < count ? row_of(copied_token(round)) : 0) * COLUMNS + copied_column());
        }
        UNROLL for (u32 step = 0; step + 1 < STAGES; ++step) {
            start(step);
            advance();
        }
    }

    // Returns once the columns of this step and of AHEAD more are there, for the whole block.
    template <u32 AHEAD = 0> DEVICE void take() {
        wait_for_copies<int(STAGES) - 2 - int(AHEAD)>();
        sync_block();
    }

    // Between take() and advance(): copies the columns of a later step to the stage that is free.
    DEVICE void start(u32 step) {
        copy_rows(memory, argument, STAGES_AT + free, 128 * step + copied_column() < COLUMNS ? count : 0,
                  [&](u32 round) {
                      return (IN_ORDER ? starts[0] + 2ull * round * ROUND_TOKENS * COLUMNS : starts[round % STARTS]) +
                             256ull * step;
                  });
        close_copy_batch();
    }

    DEVICE Pairs fragment(u32 bundle, u32 piece) const {
        return staged_fragment(STAGES_AT + after(free), bundle, piece);
    }

    DEVICE void advance() { free = after(free); }

    const u32 count;

  private:
    static constexpr bool IN_ORDER = SAME<RowOf, InOrder>;
    static constexpr u32 STARTS = IN_ORDER ? 1 : COPY_ROUNDS;
    Memory& memory;
    const u32 argument;
    u32 starts[STARTS], free = 0;

    static DEVICE u32 after(u32 stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }
};

template <u32 COLUMNS, class RowOf>
DEVICE auto start_activations(Memory& memory, u32 argument, u32 count, RowOf row_of) {
    return Activations<COLUMNS, RowOf>(memory, argument, count, row_of);
}

// One tile's weights, loaded a step ahead of their use.
template <class M> class TileStream {
  public:
    DEVICE TileStream(Memory& memory, Place matrix, u32 tile) : tile(tile_of<M>(memory, matrix, tile)) {
        next.load(this->tile, group_at(0));
    }

    // Comes before a step's barrier, which keeps the assembler from putting the loads off until the step's end.
    DEVICE void begin(u32 step) {
        if constexpr (!PackedFragment<M>::IS_FLOAT) {
            current = next;
            next.load(tile, group_at(step + 1));
        }
    }

    DEVICE void fragments(u32 (&a)[2][4], u32 step, u32 piece) {
        if constexpr (PackedFragment<M>::IS_FLOAT) {
            // Too large to hold twice, so each piece is replaced as it is used.
            next.fragments(a, 0, piece);
            next.load_lines(tile, group_at(step + 1), piece * M::CODE_LINES / 4, M::CODE_LINES / 4);
        } else {
            current.fragments(a, group_at(step), piece);
        }
    }

  private:
    const StoredTile tile;
    PackedFragment<M> current, next;

    static DEVICE u32 group_at(u32 step) {
        const u32 t = OPERAND_THREAD;
        return GROUPS_OF<M> % 4 ? min_u32(4 * step + t, GROUPS_OF<M> - 1) : 4 * min_u32(step, STEPS_OF<M> - 1) + t;
    }
};

template <u32 USED_BUNDLES, class Input, class First, class Second>
DEVICE void multiply_bundles(Sums& sums, Input& activations, TileStream<First>& first, TileStream<Second>& second) {
    // As measured, for two blocks on a multiprocessor and for one.
    constexpr u32 WAITING_PIECE = WARPS <= 4 ? 1 : 3;
    const auto refill = [&](u32 step) {
        activations.template take<WAITS_MIDWAY>();
        activations.start(step + STAGES - 1);
    };
    Accumulator<> products[2][BUNDLES];
    if (WAITS_MIDWAY) activations.take();
    NO_UNROLL for (u32 step = 0; step < STEPS_OF<First>; ++step) {
        if (USED_BUNDLES) {
            first.begin(step);
            second.begin(step);
        }
        if (!WAITS_MIDWAY || !USED_BUNDLES) refill(step);
        UNROLL for (u32 piece = 0; piece < (USED_BUNDLES ? 4 : 0); ++piece) {
            u32 a[2][2][4];
            first.fragments(a[0], step, piece);
            second.fragments(a[1], step, piece);
            UNROLL for (u32 bundle = 0; bundle < USED_BUNDLES; ++bundle) {
                const Pairs b = activations.fragment(bundle, piece);
                if (WAITS_MIDWAY && piece == WAITING_PIECE && bundle == USED_BUNDLES / 2) refill(step);
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    products[i % 2][bundle].add(a[i % 2][i / 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
                }
            }
        }
        activations.advance();
    }
    UNROLL for (u32 i = 0; i < 2 * BUNDLES; ++i) {
        sums[i % 2][i / 2] = i / 2 < USED_BUNDLES ? products[i % 2][i / 2].sums() : Floats{};
    }
}

// The whole block calls this, the warps without tiles (`idle`) too, since they share the copying.
template <class First, class Second, class Input>
DEVICE void gemm(Sums& sums, Input& activations, TileStream<First> first, TileStream<Second> second, bool idle) {
    if (idle) return multiply_bundles<0>(sums, activations, first, second);
    if constexpr (RAGGED) {
        constexpr u32 FEWEST = 2, QUARTER = max_u32(BUNDLES / 4, FEWEST), HALF = max_u32(BUNDLES / 2, FEWEST);
        const u32 bundles = divide_up(activations.count, 8);
        if (bundles <= FEWEST) return multiply_bundles<FEWEST>(sums, activations, first, second);
        if (QUARTER > FEWEST && bundles <= QUARTER) return multiply_bundles<QUARTER>(sums, activations, first, second);
        if (HALF > QUARTER && bundles <= HALF) return multiply_bundles<HALF>(sums, activations, first, second);
        if constexpr (HALF + QUARTER < BUNDLES) {
            if (bundles <= HALF + QUARTER) return multiply_bundles<HALF + QUARTER>(sums, activations, first, second);
        }
    }
    multiply_bundles<BUNDLES>(sums, activations, first, second);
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
