// Adds the SiLU of a dilated causal convolution of the gated n-gram values to the residual.
//
// Arguments  NORMALISED   f32 [T][CHANNELS], from ngram_gate.cuh
//            CONV_STATE   f32 [sequence][RING_LENGTH][CHANNELS]: a ring of its earlier rows
//            CONVOLUTION  f32 [CHANNELS][TAPS]; the last tap meets the present token
//            RESIDUAL     f32 [T][CHANNELS], updated
// Constants  CHANNELS, TAPS, DILATION, RING_LENGTH
// Grid       x: 256 channels, y: token. 256 threads.
// Shared     None.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 channel = block_x() * THREADS + thread_index(), token = block_y();
    const Row row = memory.row(token);
    if (channel >= CHANNELS || token >= memory.control.tokens) return;
    float sum = 0;
    UNROLL for (u32 tap = 0; tap < TAPS; ++tap) {
        // The ring holds zeros for the positions before the start.
        const u32 back = (TAPS - 1 - tap) * DILATION;
        const u32 place = row.sequence * RING_LENGTH + (row.position + RING_LENGTH - back) % RING_LENGTH;
        const float value = token >= row.first + back
                                ? memory.load<float>(NORMALISED, (token - back) * CHANNELS + channel)
                                : memory.load<float>(CONV_STATE, place * CHANNELS + channel);
        sum += value * memory.load<float>(CONVOLUTION, channel * TAPS + tap);
    }
    const u32 index = token * CHANNELS + channel;
    memory.store<float>(RESIDUAL, index, memory.load<float>(RESIDUAL, index) + silu(sum));
}
