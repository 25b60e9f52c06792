// Convolves a prefill chunk's queries, keys and values, and L2-normalises the first two. See delta_subchunk.cuh.
//
// Arguments  QKV, CONV_STATE, CONVOLUTION: see delta_inputs.cuh
//            SUBCHUNK_KEYS, SUBCHUNK_VALUES: written; see delta_subchunk.cuh
// Constants  KEY_HEADS, VALUE_HEADS, HEAD_WIDTH, TAPS
// Grid       x: four query, key or value heads, y: subchunk. 128 threads, a warp for each head.
// Shared     None.
#include "delta_inputs.cuh"
#include "prefill/delta_subchunk.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_x() * WARPS + warp();
    const u32 first = block_y() * SUBCHUNK;
    const u32 count = min_u32(SUBCHUNK, memory.control.tokens - first);
    const Row row = memory.row(first);
    if (head >= CHANNELS / HEAD_WIDTH) return;
    float values[PIECES][SUBCHUNK];
    UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
        const u32 channel = head * HEAD_WIDTH + 32 * piece + lane();
        Convolution convolution;
        convolution.load_taps(memory, channel);
        convolution.load_past(memory, channel, first, row);
        UNROLL for (u32 i = 0; i < SUBCHUNK; ++i) {
            values[piece][i] = memory.load<float>(QKV, (first + min_u32(i, count - 1)) * CHANNELS + channel);
        }
        UNROLL for (u32 i = 0; i < SUBCHUNK; ++i) {
            const float value = convolution.next(values[piece][i]);
            values[piece][i] = i < count ? value : 0;
        }
    }
    if (head >= 2 * KEY_HEADS) {
        const u32 start = (block_y() * VALUE_HEADS + head - 2 * KEY_HEADS) * SUBCHUNK * HEAD_WIDTH + lane();
        UNROLL for (u32 i = 0; i < SUBCHUNK * PIECES; ++i) {
            memory.store_half(SUBCHUNK_VALUES, start + 32 * i, values[i % PIECES][i / PIECES]);
        }
        return;
    }

    const bool is_query = head < KEY_HEADS;
    const u32 start = (block_y() * KEY_HEADS + head % KEY_HEADS) * SUBCHUNK_HALVES;
    UNROLL for (u32 i = 0; i < SUBCHUNK; ++i) {
        float square = 0;
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) square += values[piece][i] * values[piece][i];
        const float factor = to_unit_length(sum_lanes(square)) * (is_query ? inverse_root(HEAD_WIDTH) : 1);
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            values[piece][i] *= factor;
            memory.store_half(SUBCHUNK_KEYS,
                              start + (is_query ? QUERIES_START : KEYS_START) + (piece * SUBCHUNK + i) * 32 + lane(),
                              values[piece][i]);
        }
    }
    if (is_query) return;
    UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
        Pairs transposed[2];
        UNROLL for (u32 i = 0; i < SUBCHUNK; i += 2) {
            transposed[place_in_row(i) / 8][place_in_row(i) / 2 % 4] =
                pack_half2(values[piece][i], values[piece][i + 1]);
        }
        UNROLL for (u32 half = 0; half < 2; ++half) {
            memory.store<u16>(
                SUBCHUNK_KEYS,
                start + TRANSPOSED_KEYS_START + column_of_component(32 * piece + lane()) * SUBCHUNK + 8 * half,
                transposed[half]);
        }
    }
}
