// Sets every stream of the residual to SCALE times the token's embedding.
//
// Arguments  HISTORY, TABLE   see embedding.cuh
//            RESIDUAL         f32 [T][STREAMS][WIDTH], written
// Constants  STREAMS, WIDTH, SCALE
// Grid       x: token. The block holds one ResidualRow.
// Shared     TABLE_ROW, ROOM  see embedding.cuh
#include "rows/embedding.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 cache_index = memory.row(block_x()).cache_index;
    if (block_x() >= memory.control.tokens) return;
    ResidualRow row = embedding_of(memory, block_x(), cache_index, SCALE);
    for (u32 stream = 0; stream < STREAMS; ++stream) row.store(memory, RESIDUAL, block_x() * STREAMS + stream);
}
