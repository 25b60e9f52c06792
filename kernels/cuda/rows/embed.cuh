// A block for each token.
#include "rows/embedding.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    if (block_x() >= memory.control.tokens) return;
    Row row = embedding_of(memory, block_x(), SCALE);
    for (u32 stream = 0; stream < STREAMS; ++stream) row.store(memory, RESIDUAL, block_x() * STREAMS + stream);
}
