// The recurrence over a chunk, with the state in registers throughout. A block takes 32 value components of one head.
#include "delta_state.cuh"

constexpr u32 CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_WIDTH;
// A token's query, key, values and gates in shared memory.
constexpr u32 VALUES_AT = 2 * HEAD_WIDTH, GATES_OF_TOKEN = VALUES_AT + 32, RECORD = GATES_OF_TOKEN + 4;
static_assert(THREADS == 128);

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_y(), own = thread_index() / 8 * 2, column = 32 * block_x() + own, tokens = memory.control.tokens;
    float* records = shared_at<float>(RECORDS_AT);
    const auto stage = [&](u32 first) {
        float* batch = records + first / BATCH % 2 * BATCH * RECORD;
        for (u32 at = 4 * thread_index(); at < RECORD; at += 4 * THREADS) {
            const bool gates = at == GATES_OF_TOKEN;
            const u32 start = gates ? 4 * head
                              : at < VALUES_AT ? (at / HEAD_WIDTH * KEY_HEADS + head % KEY_HEADS) * HEAD_WIDTH + at % HEAD_WIDTH
                                               : (2 * KEY_HEADS + head) * HEAD_WIDTH + 32 * block_x() + at - VALUES_AT;
            for (u32 token = first; token < smaller(first + BATCH, tokens); ++token) {
                float* destination = batch + (token - first) * RECORD + at;
                if (gates) memory.copy_to_shared(destination, GATES, 4 * (token * 4 * VALUE_HEADS + start));
                else memory.copy_to_shared(destination, PREPARED, 4 * (token * CHANNELS + start));
            }
        }
        close_copy_batch();
    };
    stage_journal(memory, head, shared_at<float>(JOURNAL_AT));
    stage(0);
    DeltaState state(memory, head, column);
    for (u32 first = 0; first < tokens; first += BATCH) {
        wait_for_copies<0>();
        sync_block();
        stage(first + BATCH);
        if (first == 0) state.settle(shared_at<float>(JOURNAL_AT), column);
        const auto step = [&](u32 i) {
            const float* record = records + (first / BATCH % 2 * BATCH + i) * RECORD;
            const Two gates = *(const Two*)(record + GATES_OF_TOKEN);
            const KeyShare key = KeyShare::of(record + HEAD_WIDTH);
            const Two value = *(const Two*)(record + VALUES_AT + own), known = state.read(key);
            state.apply(key, {gates[1] * (value[0] - gates[0] * known[0]), gates[1] * (value[1] - gates[0] * known[1])}, gates[0]);
            const Two result = state.read(KeyShare::of(record));
            if (lane() % 8 == 0) memory.store<float>(RESULTS, ((first + i) * VALUE_HEADS + head) * HEAD_WIDTH + column, result);
        };
        const u32 count = smaller(BATCH, tokens - first);
        u32 i = 0;
        NO_UNROLL for (; i + 4 <= count; i += 4) UNROLL for (u32 j = 0; j < 4; ++j) step(i + j);
        NO_UNROLL for (; i < count; ++i) step(i);
    }
    state.store();
}
