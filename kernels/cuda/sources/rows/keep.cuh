// Stores each sequence's last rows in its ring.
//
// Arguments  INPUT  f32 [T][CHANNELS]
//            RING   f32 [sequence][RING_LENGTH][CHANNELS], updated
// Constants  CHANNELS, RING_LENGTH
// Grid       x: 1024 channels, y: token, counted back from the last. 256 threads, with four channels each.
// Shared     None.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 channel = 4 * (block_x() * THREADS + thread_index());
    if (channel >= CHANNELS || block_y() >= memory.control.tokens) return;
    const u32 token = memory.control.tokens - 1 - block_y();
    const Row row = memory.row(token);
    const u32 place = row.sequence * RING_LENGTH + row.position % RING_LENGTH;
    memory.store<float>(RING, place * CHANNELS + channel, memory.load<float, 4>(INPUT, token * CHANNELS + channel));
}
