// Copies the rows of the last chunk that the control record names.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 channel = 4 * (block_x() * THREADS + thread_index()), token = block_y();
    const u64 row = memory.control.first_row + (u64)token * memory.control.row_stride;
    if (channel < CHANNELS && token < memory.control.tokens && memory.guard(INPUT, row, ROWS))
        memory.store<float>(OUTPUT, token * CHANNELS + channel, memory.load<float, 4>(INPUT, row * CHANNELS + channel));
}
