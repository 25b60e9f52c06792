// A linear layer whose result is added to the residual, for a decode step.
//
// Arguments  WEIGHTS  a matrix of type Weights, with WIDTH rows
//            INPUT    f16 [TOKENS][columns]
//            RESIDUAL, STREAM_WEIGHTS: see update.cuh
// Constants  TOKENS (the most in a step), STAGED (weights go through shared memory), WEIGHT_REGISTERS, and
//            those of update.cuh
// Grid       x: a tile of 16 rows. Up to 20 warps divide the columns.
// Shared     STAGED   the tile, if STAGED
//            SUMS     f32 [WARPS][TOKENS][16]
#include "decode/split_k.cuh"
#include "decode/update.cuh"

static_assert(!STAGED || STAGED_BYTES >= StagedWeights<Weights, THREADS>::BYTES);
static_assert(SUMS_BYTES >= WARPS * TOKENS * 16 * sizeof(float));

ENTRY {
    Memory memory(parameters);
    SplitKGemv<Weights, TOKENS, 1, STAGED> product(memory, {WEIGHTS}, block_x(), shared_at<float>(SUMS_AT),
                                                   shared_at<u8>(STAGED_AT));
    start_codebooks<Weights>();
    memory.wait();
    TileUpdate<TOKENS> update(memory, 0, block_x());
    update.load();
    multiply_all(rows_of<Weights>(memory, INPUT), product);
    update.add([&](u32 index) { return product.result(index); });
}
