// Readies a patch for attention: rotates its queries and keys, and fills each head up with zeros.
//
// Arguments  QKV    f32 [patch][query, key, value][HEADS][TRUE_WIDTH]
//            READY  f16 [patch][query, key, value][HEADS][HEAD_WIDTH], written
// Constants  HEADS, TRUE_WIDTH, HEAD_WIDTH, PAIRS, the tables TURNS_PER_POSITION and ROPE_AXES, and those of patch.cuh
// Grid       x: patch
// Shared     ANGLES  f32 [PAIRS][sine, cosine]
#include "encoder/patch.cuh"

static_assert(ANGLES_BYTES >= 2 * PAIRS * sizeof(float));

ENTRY {
    Memory memory(parameters);
    memory.wait();
    float* angles = shared_at<float>(ANGLES_AT);
    const auto place = place_of(memory, block_x());
    for (u32 pair = thread_index(); pair + 1 <= PAIRS; pair += THREADS) {
        const double turns = (ROPE_AXES[pair] == 1 ? place[0] : place[1]) * TURNS_PER_POSITION[pair];
        sine_cosine(2 * float(turns - round_to_whole(turns)), angles[2 * pair], angles[2 * pair + 1]);
    }
    sync_block();
    for (u32 index = 2 * thread_index(); index < 3 * HEADS * HEAD_WIDTH; index += 2 * THREADS) {
        const u32 head = index / HEAD_WIDTH, start = (block_x() * 3 * HEADS + head) * TRUE_WIDTH;
        float values[2] = {};
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const u32 own = index % HEAD_WIDTH + i;
            if (own >= TRUE_WIDTH) continue;
            values[i] = memory.load<float>(QKV, start + own);
            if (head >= 2 * HEADS || own + 1 > 2 * PAIRS) continue;
            const bool second = own + 1 > PAIRS;
            const u32 pair = second ? own - PAIRS : own;
            const float partner = memory.load<float>(QKV, start + (second ? pair : pair + PAIRS));
            values[i] = values[i] * angles[2 * pair + 1] + (second ? partner : -partner) * angles[2 * pair];
        }
        memory.store<u16>(READY, block_x() * 3 * HEADS * HEAD_WIDTH + index, pack_half2(values[0], values[1]));
    }
}
