// A linear layer whose result is added to the residual, for a decode step.
//
// Arguments  WEIGHTS  a matrix of type Weights, with WIDTH rows
//            INPUT    f16 [TOKENS][columns]
//            RESIDUAL, STREAM_WEIGHTS: see update.cuh
// Constants  TOKENS (the most in a step), STAGED (weights go through shared memory), TILES, WEIGHT_REGISTERS,
//            and those of update.cuh
// Grid       x: TILES tiles of 16 rows. Its warps divide the columns.
// Shared     STAGED   the tiles, if STAGED
//            SUMS     f32 [TILES][WARPS][TOKENS][16]
#include "decode/split_k.cuh"
#include "decode/update.cuh"

static_assert(!STAGED || STAGED_BYTES >= TILES * StagedWeights<Weights, THREADS>::BYTES);
static_assert(SUMS_BYTES >= TILES * WARPS * TOKENS * 16 * sizeof(float));

ENTRY {
    Memory memory(parameters);
    SplitKGemv<Weights, TOKENS, TILES, STAGED> product(memory, {WEIGHTS}, block_x(), shared_at<float>(SUMS_AT),
                                                       shared_at<u8>(STAGED_AT));
    start_codebooks<Weights>();
    memory.wait();
    TileUpdate<TOKENS, TILES> update(memory, 0, product.first_tile);
    update.load();
    multiply_all(rows_of<Weights>(memory, INPUT), product);
    update.add([&](u32 index) { return product.result(index); });
}
