// Gathers rows of the last prefill chunk: row `first_row + i * row_stride` of the control record becomes row i.
//
// Arguments  INPUT   f32 [ROWS][CHANNELS]
//            OUTPUT  f32 [T][CHANNELS], written
// Constants  ROWS, CHANNELS
// Grid       x: 1024 channels, y: row of the output. 256 threads, with four channels each.
// Shared     None.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 channel = 4 * (block_x() * THREADS + thread_index()), token = block_y();
    const u64 row = memory.control.first_row + (u64)token * memory.control.row_stride;
    if (channel < CHANNELS && token < memory.control.tokens && memory.guard(INPUT, row, ROWS)) {
        memory.store<float>(OUTPUT, token * CHANNELS + channel, memory.load<float, 4>(INPUT, row * CHANNELS + channel));
    }
}
