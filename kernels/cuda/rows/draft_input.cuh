// The normalised embedding beside the normalised residual of the position before. A block for each token and stream.
#include "rows/embedding.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_x() / STREAMS, stream = block_x() % STREAMS, position = memory.control.position;
    if (token >= memory.control.tokens) return;
    Row hidden;
    if (present(HIDDEN) && token > 0) hidden = Row::of(memory, HIDDEN, block_x() - STREAMS);
    else if (position > 0) hidden = Row::of(memory, RECENT, (position - 1) % RECENT_LENGTH * STREAMS + stream);
    embedding_of(memory, token, 1).normalised(Row::of(memory, EMBEDDING_GAIN, 0), EPSILON).store_halves(memory, JOINED, 2 * block_x());
    hidden.normalised(Row::of(memory, HIDDEN_GAIN, stream), EPSILON).store_halves(memory, JOINED, 2 * block_x() + 1);
}
