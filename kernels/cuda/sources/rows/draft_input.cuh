// The input of a draft block: the RMSNorm of a token's embedding, beside that of the residual of the position before.
//
// Arguments  HISTORY, TABLE         see embedding.cuh
//            EMBEDDING_NORM_WEIGHT  f32 [WIDTH]
//            HIDDEN_NORM_WEIGHT     f32 [STREAMS][WIDTH]
//            HIDDEN_RING            f32 [sequence][RING_LENGTH][STREAMS][WIDTH]: earlier residuals, for first tokens
//            HIDDEN                 f32 [T][STREAMS][WIDTH]: this run's, for the other tokens; absent if there are none
//            JOINED                 f16 [T][STREAMS][embedding, residual][WIDTH], written
// Constants  STREAMS, WIDTH, RING_LENGTH, EPSILON
// Grid       x: token and stream. The block holds one ResidualRow.
// Shared     TABLE_ROW, ROOM        see embedding.cuh
#include "rows/embedding.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_x() / STREAMS, stream = block_x() % STREAMS;
    const Row row = memory.row(token);
    if (token >= memory.control.tokens) return;
    ResidualRow hidden;
    if (present(HIDDEN) && token > row.first) {
        hidden = ResidualRow::of(memory, HIDDEN, block_x() - STREAMS);
    } else if (row.position > 0) {
        const u32 before = row.sequence * RING_LENGTH + (row.position - 1) % RING_LENGTH;
        hidden = ResidualRow::of(memory, HIDDEN_RING, before * STREAMS + stream);
    }
    embedding_of(memory, token, row.cache_index, 1)
        .rms_norm(ResidualRow::of(memory, EMBEDDING_NORM_WEIGHT, 0), EPSILON)
        .store_halves(memory, JOINED, 2 * block_x());
    hidden.rms_norm(ResidualRow::of(memory, HIDDEN_NORM_WEIGHT, stream), EPSILON)
        .store_halves(memory, JOINED, 2 * block_x() + 1);
}
