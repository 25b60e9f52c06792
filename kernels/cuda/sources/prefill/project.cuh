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
// Grid       x: 2 WARPS tiles of 16 rows, y: batch. 4 to 8 warps, each with two tiles.
// Shared     STAGES          see gemm.cuh
//            ASSIGNMENTS     for experts: the batch's u32 [TOKENS] assignments, then their f32 [TOKENS] factors
#include "prefill/batch.cuh"
#if INT8
#include "prefill/int8_gemm.cuh"
#else
#include "prefill/gemm.cuh"
#endif

static_assert(!present(BATCHES) || ASSIGNMENTS_BYTES >= TOKENS * (sizeof(u32) + sizeof(float)));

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
    each_token(sums, batch.count, [&](u32 token, auto first, auto second) {
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const auto values = i ? second : first;
            const u32 row = row_in(tile + i), index = (batch.first + token) * Weights::ROWS + row;
            if (row >= Weights::ROWS) continue;
            if constexpr (present(BATCHES)) {
                memory.store<u16>(OUTPUT, assignments[token] * Weights::ROWS + row,
                                  pack_half2(values[0] * weights[token], values[1] * weights[token]));
            } else if constexpr (Weights::ROWS % 2 == 0) {
                memory.store<float>(OUTPUT, index, Vector<float, 2>{values[0] * factor, values[1] * factor});
            } else {
                memory.store<float>(OUTPUT, index, values[0] * factor);
                if (row + 1 < Weights::ROWS) memory.store<float>(OUTPUT, index + 1, values[1] * factor);
            }
        }
    });
}
