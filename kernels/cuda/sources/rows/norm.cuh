// RMSNorm of each stream of the residual.
//
// Arguments  RESIDUAL     f32 [T][STREAMS][WIDTH]
//            NORM_WEIGHT  f32 [STREAMS][WIDTH]
//            OUTPUT       f16 [T][STREAMS][WIDTH], written; f32 if OUTPUT_F32
// Constants  STREAMS, WIDTH, EPSILON, OUTPUT_F32
// Grid       x: token and stream. The block holds one ResidualRow.
// Shared     ROOM         see row.cuh
#include "rows/row.cuh"

ENTRY {
    Memory memory(parameters);
    const ResidualRow norm_weight = ResidualRow::of(memory, NORM_WEIGHT, block_x() % STREAMS);
    memory.wait();
    ResidualRow normalised = ResidualRow::of(memory, RESIDUAL, block_x()).rms_norm(norm_weight, EPSILON);
    if constexpr (OUTPUT_F32) {
        normalised.store(memory, OUTPUT, block_x());
    } else {
        normalised.store_halves(memory, OUTPUT, block_x());
    }
}
