// A block for each token and stream.
#include "rows/row.cuh"

ENTRY {
    Memory memory(parameters);
    const Row gain = Row::of(memory, GAIN, block_x() % STREAMS);
    memory.wait();
    Row::of(memory, RESIDUAL, block_x()).normalised(gain, EPSILON).store_halves(memory, OUTPUT, block_x());
}
