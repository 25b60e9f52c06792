// Convolves a chunk's queries, keys and values, and scales the first two. A warp takes one head of RUN tokens.
#include "delta_inputs.cuh"

constexpr u32 HELD = HEAD_WIDTH / 32, BATCH = 4;

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_x() * WARPS + warp(), first = block_y() * RUN, end = smaller(first + RUN, memory.control.tokens);
    if (head >= CHANNELS / HEAD_WIDTH) return;
    const auto channel = [&](u32 i) { return head * HEAD_WIDTH + 32 * i + lane(); };
    if (head >= 2 * KEY_HEADS && first + lane() < end) {
        const u32 value_head = head - 2 * KEY_HEADS, token = first + lane();
        const auto gates = DecayWeights(memory, value_head).decay_and_beta(load_gates(memory, token, value_head));
        memory.store<float>(GATES, 4 * (token * VALUE_HEADS + value_head), Floats{gates[0], gates[1], 0, 0});
    }
    Convolution convolutions[HELD];
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        convolutions[i].load_taps(memory, channel(i));
        convolutions[i].load_past(memory, channel(i), first);
    }
    for (u32 batch = first; batch < end; batch += BATCH) {
        float values[BATCH][HELD];
        UNROLL for (u32 j = 0; j < BATCH; ++j)
            UNROLL for (u32 i = 0; i < HELD; ++i) values[j][i] = memory.load<float>(MIXED, smaller(batch + j, end - 1) * CHANNELS + channel(i));
        UNROLL for (u32 j = 0; j < BATCH; ++j) {
            float square = 0, factor = 1;
            UNROLL for (u32 i = 0; i < HELD; ++i) {
                values[j][i] = convolutions[i].next(values[j][i]);
                square += values[j][i] * values[j][i];
            }
            if (head < 2 * KEY_HEADS) factor = to_unit_length(sum_lanes(square)) * (head < KEY_HEADS ? inverse_root(HEAD_WIDTH) : 1);
            if (batch + j < end)
                UNROLL for (u32 i = 0; i < HELD; ++i) memory.store<float>(PREPARED, (batch + j) * CHANNELS + channel(i), values[j][i] * factor);
        }
    }
}
