// Stores the run's last rows in a ring; block_y() counts back from the last.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 channel = 4 * (block_x() * THREADS + thread_index());
    if (channel >= CHANNELS || block_y() >= memory.control.tokens) return;
    const u32 token = memory.control.tokens - 1 - block_y(), row = (memory.control.position + token) % RECENT_LENGTH;
    memory.store<float>(RECENT, row * CHANNELS + channel, memory.load<float, 4>(INPUT, token * CHANNELS + channel));
}
