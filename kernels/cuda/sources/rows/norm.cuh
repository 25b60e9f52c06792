// RMSNorm of each stream of the residual.
//
// Arguments  RESIDUAL     f32 [T][STREAMS][WIDTH]
//            NORM_WEIGHT  f32 [STREAMS][WIDTH]
//            OUTPUT       f16 [T][STREAMS][WIDTH], written; f32 if OUTPUT_F32
// Constants  STREAMS, WIDTH, EPSILON, OUTPUT_F32
// Grid       x: token and stream, the last first. The block holds one ResidualRow.
// Shared     ROOM         see row.cuh
#include "rows/row.cuh"

ENTRY {
    Memory memory(parameters);
    // The rows that were written last are still in L2.
    const u32 row = blocks_x() - 1 - block_x();
    const ResidualRow norm_weight = ResidualRow::of(memory, NORM_WEIGHT, row % STREAMS);
    memory.wait();
    ResidualRow normalised = ResidualRow::of(memory, RESIDUAL, row).rms_norm(norm_weight, EPSILON);
    if constexpr (OUTPUT_F32) {
        normalised.store(memory, OUTPUT, row);
    } else {
        normalised.store_halves(memory, OUTPUT, row);
    }
}
