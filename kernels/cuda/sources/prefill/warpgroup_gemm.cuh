// gemm.cuh with Hopper's wgmma, which runs while the warps dequantise the next weights. Those are still the A operand,
// in registers, and each of a warpgroup's four warps gives its own tiles. B is read straight from shared memory, so the
// input must be as in interleaved_rows.cuh.
//
// Constants  TOKENS (64 or 128), STAGES (at least 3), RAGGED (blocks often have few of their tokens)
// Shared     STAGES  see staged_rows.cuh
#pragma once
#include "prefill/staged_rows.cuh"

#include "prefill/gemm_block.cuh"
#include "prefill/tile_stream.cuh"

static_assert(WARPS % 4 == 0 && STAGES > 2 && STAGES_AT % 1024 == 0);

template <u32 USED_BUNDLES, class Input, class First, class Second>
DEVICE void multiply_bundles(Sums& sums, Input& activations, TileStream<First>& first, TileStream<Second>& second) {
    float products[2][4 * USED_BUNDLES] = {};
    activations.template take<0, true>();
    NO_UNROLL for (u32 step = 0; step < STEPS_OF<First>; ++step) {
        first.begin(step);
        second.begin(step);
        const u64 b = describe_swizzled(shared_at<u8>(activations.stage()), 8 * STEP_BYTES);
        UNROLL for (u32 piece = 0; piece < 4; ++piece) {
            u32 a[2][2][4];
            first.fragments(a[0], step, piece);
            second.fragments(a[1], step, piece);
            UNROLL for (u32 i = 0; i < 16; ++i) compute_by_now(a[i / 8][i / 4 % 2][i % 4]);
            begin_wgmma_batch();
            UNROLL for (u32 i = 0; i < 4; ++i) {
                start_wgmma(products[i % 2], a[i % 2][i / 2], b + swizzled_offset(0, piece, i / 2 * 2) / 16);
            }
            close_wgmma_batch();
            wait_for_wgmma<1>();
            if (piece == 0) {
                // Past this barrier, no warp reads the stage of the step before.
                activations.template take<1, true>();
                activations.start(step + STAGES - 1);
                activations.advance();
            }
        }
    }
    wait_for_wgmma<0>();
    UNROLL for (u32 i = 0; i < 8 * USED_BUNDLES; ++i) compute_by_now(products[i % 2][i / 2]);
    UNROLL for (u32 i = 0; i < 8 * BUNDLES; ++i) {
        sums[i % 2][i / 8][i / 2 % 4] = i < 8 * USED_BUNDLES ? products[i % 2][i / 2] : 0;
    }
}

// The whole block calls this. A warp without tiles multiplies all the same, since its warpgroup needs it.
template <class First, class Second, class Input>
DEVICE void gemm(Sums& sums, Input& activations, TileStream<First> first, TileStream<Second> second, bool) {
    if constexpr (RAGGED) {
        if (activations.count <= 32) return multiply_bundles<4>(sums, activations, first, second);
        if (TOKENS > 64 && activations.count <= 64) return multiply_bundles<8>(sums, activations, first, second);
        if (TOKENS > 96 && activations.count <= 96) return multiply_bundles<12>(sums, activations, first, second);
    }
    multiply_bundles<BUNDLES>(sums, activations, first, second);
}
