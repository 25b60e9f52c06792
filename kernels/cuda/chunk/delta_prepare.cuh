// Convolves a chunk's queries, keys and values, and scales the first two. A warp takes one span of one head.
#include "chunk/delta_span.cuh"
#include "delta_inputs.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_x() * WARPS + warp(), first = block_y() * SPAN, count = smaller(SPAN, memory.control.tokens - first);
    if (head >= CHANNELS / HEAD_WIDTH) return;
    float values[PIECES][SPAN];
    UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
        const u32 channel = head * HEAD_WIDTH + 32 * piece + lane();
        Convolution convolution;
        convolution.load_taps(memory, channel);
        convolution.load_past(memory, channel, first);
        UNROLL for (u32 i = 0; i < SPAN; ++i) values[piece][i] = memory.load<float>(MIXED, (first + smaller(i, count - 1)) * CHANNELS + channel);
        UNROLL for (u32 i = 0; i < SPAN; ++i) {
            const float value = convolution.next(values[piece][i]);
            values[piece][i] = i < count ? value : 0;
        }
    }
    if (head >= 2 * KEY_HEADS) {
        const u32 start = (block_y() * VALUE_HEADS + head - 2 * KEY_HEADS) * SPAN * HEAD_WIDTH + lane();
        UNROLL for (u32 i = 0; i < SPAN * PIECES; ++i) memory.store_half(SPAN_VALUES, start + 32 * i, values[i % PIECES][i / PIECES]);
        return;
    }

    const bool is_query = head < KEY_HEADS;
    const u32 start = (block_y() * KEY_HEADS + head % KEY_HEADS) * KEY_SPAN_HALVES;
    UNROLL for (u32 i = 0; i < SPAN; ++i) {
        float square = 0;
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) square += values[piece][i] * values[piece][i];
        const float factor = to_unit_length(sum_lanes(square)) * (is_query ? inverse_root(HEAD_WIDTH) : 1);
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece)
            memory.store_half(SPAN_KEYS, start + (is_query ? QUERIES_IN_SPAN : KEYS_IN_SPAN) + (piece * SPAN + i) * 32 + lane(), values[piece][i] *= factor);
    }
    if (is_query) return;
    UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
        Pairs row[2];
        UNROLL for (u32 i = 0; i < SPAN; i += 2) row[place_in_row(i) / 8][place_in_row(i) / 2 % 4] = make_pair(values[piece][i], values[piece][i + 1]);
        UNROLL for (u32 half = 0; half < 2; ++half)
            memory.store<u16>(SPAN_KEYS, start + TURNED_KEYS_IN_SPAN + column_of_component(32 * piece + lane()) * SPAN + 8 * half, row[half]);
    }
}
