// The GEMM of prefill. A block takes TOKENS rows of activations through a pipeline in shared memory, 128 columns at a
// time. Each warp takes two tiles of 16 rows of weights straight into registers, and dequantises them once for all
// tokens. The weights are the A operand of the tensor cores, and a bundle of 8 tokens is B.
//
// Constants  TOKENS, STAGES, RAGGED (blocks often have few of their tokens, and some such counts get their own loop)
//            WAITS_MIDWAY  After a barrier between two steps, all warps load and dequantise at once while the tensor
//                          cores idle. With this, the barrier stands among a step's products, which takes a spare
//                          stage.
// Shared     STAGES  see gemm_block.cuh
#pragma once
#include "prefill/staged_rows.cuh"

#include "prefill/gemm_block.cuh"
#include "prefill/tile_stream.cuh"

static_assert(!WAITS_MIDWAY || STAGES > 2);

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
                const Pairs b = staged_fragment(activations.stage(), bundle, piece);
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
