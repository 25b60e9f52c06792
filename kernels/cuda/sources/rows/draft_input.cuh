// The input of a draft block: the RMSNorm of a token's embedding, beside that of the residual of the position before.
//
// Arguments  HISTORY, TABLE         see embedding.cuh
//            EMBEDDING_NORM_WEIGHT  f32 [WIDTH]
//            HIDDEN_NORM_WEIGHT     f32 [STREAMS][WIDTH]
//            HIDDEN_RING            f32 [sequence][RING_LENGTH][STREAMS][WIDTH]: earlier residuals, for first tokens
//            HIDDEN                 f32 [T][STREAMS][WIDTH]: this run's, for the other tokens; absent if there are none
//            JOINED                 f16 [T][STREAMS][embedding, residual][WIDTH], written
// Constants  STREAMS, WIDTH, RING_LENGTH, EPSILON, OWN_STREAMS
// Grid       x: token, y: OWN_STREAMS streams, which share a look-up. The block holds one ResidualRow at a time.
// Shared     TABLE_ROW, ROOM        see embedding.cuh
#include "rows/embedding.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_x();
    const Row row = memory.row(token);
    if (token >= memory.control.tokens) return;
    const auto hidden_of = [&](u32 stream) {
        if (present(HIDDEN) && token > row.first)
            return ResidualRow::of(memory, HIDDEN, (token - 1) * STREAMS + stream);
        const u32 before = row.sequence * RING_LENGTH + (row.position - 1) % RING_LENGTH;
        return row.position > 0 ? ResidualRow::of(memory, HIDDEN_RING, before * STREAMS + stream) : ResidualRow{};
    };
    const u32 first = block_y() * OWN_STREAMS;
    ResidualRow hidden = hidden_of(first);
    ResidualRow embedding = embedding_of(memory, token, row.cache_index, 1)
                                .rms_norm(ResidualRow::of(memory, EMBEDDING_NORM_WEIGHT, 0), EPSILON);
    UNROLL for (u32 stream = first; stream < first + OWN_STREAMS; ++stream) {
        if (stream > first) hidden = hidden_of(stream);
        embedding.store_halves(memory, JOINED, 2 * (token * STREAMS + stream));
        hidden.rms_norm(ResidualRow::of(memory, HIDDEN_NORM_WEIGHT, stream), EPSILON)
            .store_halves(memory, JOINED, 2 * (token * STREAMS + stream) + 1);
    }
}
