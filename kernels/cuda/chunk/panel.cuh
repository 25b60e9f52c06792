// The core of every product of a prompt chunk. A block takes TOKENS rows of activations through shared memory, 128
// columns at a time. Each warp takes two tiles of weights straight into registers, and decodes them once for all tokens.
#pragma once
#include "matrix.cuh"

constexpr u32 BUNDLES = TOKENS / 8;
// [tile][bundle of 8 tokens][fragment].
using Sums = Floats[2][BUNDLES];

// Copies the activations. A row's sixteen pieces are reordered so that neither copying nor reading meets a bank twice.
template <u32 COLUMNS> class Activations {
  public:
    // `row_of(token)` is the token's row in the argument, for the first `count` tokens; the rest are zero.
    template <class RowOf> DEVICE Activations(Memory& memory, u32 argument, u32 count, RowOf row_of)
        : count(count), memory(memory), argument(argument) {
        UNROLL for (u32 round = 0; round < ROUNDS; ++round)
            starts[round] = token_of(round) < count ? 2 * (row_of(token_of(round)) * COLUMNS + column()) : 0;
        UNROLL for (u32 step = 0; step + 1 < STAGES; ++step) start(step);
    }

    // Returns once the step's columns are there, for the whole block.
    DEVICE const Pairs* take(u32 step) {
        wait_for_copies<STAGES - 2>();
        sync_block();
        start(step + STAGES - 1);
        return stage(step) + operand_lane() / 4 * 16 + operand_lane() % 4;
    }

    static DEVICE Pairs fragment(const Pairs* taken, u32 bundle, u32 piece) { return taken[128 * bundle + 4 * (piece ^ operand_lane() / 4 % 2)]; }

    const u32 count;

  private:
    static constexpr u32 ROUNDS = divide_up(16 * TOKENS, THREADS);
    Memory& memory;
    const u32 argument;
    u32 starts[ROUNDS];

    static DEVICE u32 token_of(u32 round) { return round * (THREADS / 16) + thread_index() / 16; }
    static DEVICE u32 column() { return lane() % 4 * 32 + (lane() / 4 % 4 ^ lane() / 16) * 8; }
    static DEVICE Pairs* stage(u32 step) { return shared_at<Pairs>(STAGES_AT) + step % STAGES * 16 * TOKENS; }

    DEVICE void start(u32 step) {
        if (128 * step < COLUMNS)
            UNROLL for (u32 round = 0; round < ROUNDS; ++round)
                if (16 * TOKENS % THREADS == 0 || token_of(round) < TOKENS)
                    memory.copy_to_shared(stage(step) + round * THREADS + thread_index(), argument, starts[round] + 256 * step,
                                          token_of(round) < count && (COLUMNS % 128 == 0 || 128 * step + column() < COLUMNS));
        close_copy_batch();
    }
};

// One tile's weights, loaded a step ahead of their use.
template <class M> class TileStream {
  public:
    DEVICE TileStream(Memory& memory, Place matrix, u32 tile) : tile(tile_of<M>(memory, matrix, tile)) {
        next.load(this->tile, group_at(0));
    }

    DEVICE void fragments(u32 (&a)[2][4], u32 step, u32 piece) {
        if constexpr (Slot<M>::IS_FLOAT) {
            // Too large to hold twice, so each piece is replaced as it is used.
            next.fragments(a, 0, piece);
            next.load_lines(tile, group_at(step + 1), piece * M::CODE_LINES / 4, M::CODE_LINES / 4);
        } else {
            if (piece == 0) {
                current = next;
                next.load(tile, group_at(step + 1));
            }
            current.fragments(a, group_at(step), piece);
        }
    }

  private:
    const StoredTile tile;
    Slot<M> current, next;

    static DEVICE u32 group_at(u32 step) { return smaller(4 * step + operand_lane() % 4, GROUPS_OF<M> - 1); }
};

template <u32 USED_BUNDLES, class First, class Second>
DEVICE void multiply_bundles(Sums& sums, Activations<First::COLUMNS>& activations, TileStream<First>& first, TileStream<Second>& second) {
    Accumulator<> products[2][BUNDLES];
    NO_UNROLL for (u32 step = 0; step < STEPS_OF<First>; ++step) {
        const Pairs* taken = activations.take(step);
        UNROLL for (u32 piece = 0; piece < (USED_BUNDLES ? 4 : 0); ++piece) {
            u32 a[2][2][4];
            first.fragments(a[0], step, piece);
            second.fragments(a[1], step, piece);
            UNROLL for (u32 bundle = 0; bundle < USED_BUNDLES; ++bundle) {
                const Pairs b = activations.fragment(taken, bundle, piece);
                UNROLL for (u32 i = 0; i < 4; ++i) products[i % 2][bundle].add(a[i % 2][i / 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
            }
        }
    }
    UNROLL for (u32 i = 0; i < 2 * BUNDLES; ++i) sums[i % 2][i / 2] = i / 2 < USED_BUNDLES ? products[i % 2][i / 2].sums() : Floats{};
}

// The whole block calls this, the warps without tiles (`idle`) too, since they share the copying.
template <class First, class Second>
DEVICE void multiply_panel(Sums& sums, Activations<First::COLUMNS>& activations, TileStream<First> first, TileStream<Second> second, bool idle) {
    if (idle) multiply_bundles<0>(sums, activations, first, second);
    else if (RAGGED && activations.count <= TOKENS / 2) multiply_bundles<BUNDLES / 2>(sums, activations, first, second);
    else multiply_bundles<BUNDLES>(sums, activations, first, second);
}

// Calls `action(token, first, second)` for each token that this lane holds, with its rows 2 g and 2 g + 1 of both tiles.
template <class Action> DEVICE void each_token(const Sums& sums, u32 count, Action action) {
    UNROLL for (u32 i = 0; i < 2 * BUNDLES; ++i) {
        const u32 bundle = i / 2, token = 8 * bundle + 2 * (lane() % 4) + i % 2;
        if (token < count)
            action(token, Vector<float, 2>{sums[0][bundle][i % 2], sums[0][bundle][2 + i % 2]},
                   Vector<float, 2>{sums[1][bundle][i % 2], sums[1][bundle][2 + i % 2]});
    }
}

// This lane's first row in a tile.
DEVICE u32 row_in(u32 tile) { return 16 * tile + lane() / 4 * 2; }
