// A linear layer for a prefill chunk, times SCALE: of one dense matrix, or with BATCHES the experts' down projections.
//
// Arguments
//   dense    INPUT           f16 [T][COPIES][columns]
//            WEIGHTS         a matrix of type Weights
//            OUTPUT          f32 [T][COPIES][rows], written
//   experts  INPUT           f16 [place in ORDER][columns]
//            WEIGHTS         u8 [expert][EXPERT_BYTES], with a matrix of type Weights at byte MATRIX_AT
//            EXPERT_WEIGHTS  f32 [T][USED], which multiply the results
//            OUTPUT          f16 [T][USED][rows], written
//            BATCHES, FIRST_BATCHES, ORDER, scalars 0 and 1: see batch.cuh
// Constants  SCALE, MATRIX_AT, and those of batch.cuh and gemm.cuh
//            INT8            a macro: the GEMM is int8_gemm.cuh, and INPUT is as in int8_rows.cuh
//            WARPGROUPS      a macro: it is warpgroup_gemm.cuh, and INPUT is as in interleaved_rows.cuh
// Grid       x: 2 WARPS tiles of 16 rows, y: batch. 4 to 8 warps, each with two tiles.
// Shared     STAGES          see gemm.cuh
//            ASSIGNMENTS     for experts: the batch's u32 [TOKENS] assignments, then their f32 [TOKENS] factors
#include "prefill/batch.cuh"
#if INT8
#include "prefill/int8_gemm.cuh"
#elif WARPGROUPS
#include "prefill/warpgroup_gemm.cuh"
#else
#include "prefill/gemm.cuh"
#endif

static_assert(!present(BATCHES) || ASSIGNMENTS_BYTES >= TOKENS * (sizeof(u32) + sizeof(float)));

// A warp has only 64 bytes of each token's results. They meet in shared memory, and leave in whole cache lines.
DEVICE void scatter(Memory& memory, const Sums& sums, u32 count, const u32* assignments, const float* weights) {
    // Padded against bank conflicts.
    constexpr u32 PIECES = 4 * WARPS, ROW_PAIRS = 4 * PIECES + 4;
    static_assert(!present(BATCHES) || STAGES_BYTES >= TOKENS * ROW_PAIRS * sizeof(u32));
    u32* rows = shared_at<u32>(STAGES_AT);
    wait_for_copies<0>();
    sync_block();
    each_token(sums, count, [&](u32 token, auto first, auto second) {
        u32* own = rows + token * ROW_PAIRS + row_in(2 * warp()) / 2;
        const float weight = weights[token];
        own[0] = pack_half2(first[0] * weight, first[1] * weight);
        own[8] = pack_half2(second[0] * weight, second[1] * weight);
    });
    sync_block();
    const u32 piece = thread_index() % PIECES, row = 8 * (block_x() * PIECES + piece);
    for (u32 token = thread_index() / PIECES; token < count && row < Weights::ROWS; token += THREADS / PIECES) {
        memory.store<u16>(OUTPUT, assignments[token] * Weights::ROWS + row,
                          ((const Pairs*)(rows + token * ROW_PAIRS))[piece]);
    }
}

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const Batch batch = Batch::of_block(memory);
    if (batch.count == 0) return;
    start_codebooks<Weights>();
    const u32 tile = 2 * (block_x() * WARPS + warp());
    const Place matrix{WEIGHTS, batch.blob + MATRIX_AT};
    const float factor = SCALE * factor_of<Weights>(memory, matrix);
    auto activations = start_activations<Weights::COLUMNS>(memory, INPUT, batch.count, InOrder{batch.first});
    u32* assignments = shared_at<u32>(ASSIGNMENTS_AT);
    float* weights = shared_at<float>(ASSIGNMENTS_AT) + TOKENS;
    if constexpr (present(BATCHES)) {
        for (u32 token = thread_index(); token < batch.count; token += THREADS) {
            assignments[token] = batch.assignment(memory, token);
            weights[token] = factor * memory.load<float>(EXPERT_WEIGHTS, assignments[token]);
        }
    }
    Sums sums;
    gemm<Weights, Weights>(sums, activations, {memory, matrix, tile}, {memory, matrix, tile + 1},
                           tile >= TILES_OF<Weights>);
    if constexpr (present(BATCHES)) return scatter(memory, sums, batch.count, assignments, weights);
    each_token(sums, batch.count, [&](u32 token, auto first, auto second) {
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const auto values = i ? second : first;
            const u32 row = row_in(tile + i), index = (batch.first + token) * Weights::ROWS + row;
            if (row >= Weights::ROWS) continue;
            if constexpr (Weights::ROWS % 2 == 0) {
                memory.store<float>(OUTPUT, index, Vector<float, 2>{values[0] * factor, values[1] * factor});
            } else {
                memory.store<float>(OUTPUT, index, values[0] * factor);
                if (row + 1 < Weights::ROWS) memory.store<float>(OUTPUT, index + 1, values[1] * factor);
            }
        }
    });
}
