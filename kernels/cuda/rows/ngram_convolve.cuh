// Adds the dilated convolution of the gated n-gram values, a thread for each channel of each token (y).
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 channel = block_x() * THREADS + thread_index(), token = block_y();
    if (channel >= CHANNELS) return;
    float sum = 0;
    UNROLL for (u32 tap = 0; tap < TAPS; ++tap) {
        // The ring holds zeros for the positions before the start.
        const u32 back = (TAPS - 1 - tap) * DILATION, row = (memory.control.position + token + RECENT_LENGTH - back) % RECENT_LENGTH;
        const float value = token >= back ? memory.load<float>(NORMALISED, (token - back) * CHANNELS + channel)
                                          : memory.load<float>(RECENT, row * CHANNELS + channel);
        sum += value * memory.load<float>(CONVOLUTION, channel * TAPS + tap);
    }
    const u32 index = token * CHANNELS + channel;
    memory.store<float>(RESIDUAL, index, memory.load<float>(RESIDUAL, index) + silu(sum));
}
