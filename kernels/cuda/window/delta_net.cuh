// A whole delta net for a window: convolution, recurrence, norm and gate. A block for each value head.
#include "delta_inputs.cuh"
#include "delta_state.cuh"

static_assert(THREADS == 4 * HEAD_WIDTH);

ENTRY {
    Memory memory(parameters);
    const u32 head = block_x(), part = thread_index() / HEAD_WIDTH, component = thread_index() % HEAD_WIDTH;
    const u32 channel = (part * KEY_HEADS + (part < 2 ? head % KEY_HEADS : head)) * HEAD_WIDTH + component;
    const u32 column = thread_index() / 8 * 2;
    float* journal = shared_at<float>(JOURNAL_AT);
    float* heads = shared_at<float>(HEADS_AT);  // [token][query, key, value, output gate][HEAD_WIDTH]
    float* results = shared_at<float>(RESULTS_AT);
    Two* gates = shared_at<Two>(GATES_AT);
    Convolution convolution;
    if (part < 3) convolution.load_taps(memory, channel);
    const float gain = memory.load<float>(GAIN, component);
    memory.wait();

    // The first three quarters of the block convolve, and the last prepares the gates.
    const u32 position = memory.control.position, tokens = TOKENS == 1 ? 1 : memory.control.tokens;
    float inputs[TOKENS];
    UNROLL for (u32 token = 0; token < TOKENS; ++token)
        inputs[token] = part < 3 ? memory.load<float>(MIXED, token * CHANNELS + channel)
                                 : memory.load<float>(GATE, (token * VALUE_HEADS + head) * HEAD_WIDTH + component);
    stage_journal(memory, head, journal);
    DeltaState state(memory, head, column);
    if (part < 3) convolution.load_past(memory, channel, 0);
    else if (component < TOKENS) gates[component] = delta_gates(memory, component, head);
    UNROLL for (u32 token = 0; token < TOKENS; ++token) {
        heads[token * THREADS + thread_index()] = part < 3 ? convolution.next(inputs[token]) : gain * sigmoid(inputs[token]);
        if (token < tokens && (part == 2 || (part < 2 && head < KEY_HEADS)))
            memory.store<float>(RECENT, (position + token) % RECENT_LENGTH * CHANNELS + channel, inputs[token]);
    }
    wait_for_copies<0>();
    sync_block();

    if (state.settle(journal, column)) state.store();
    if (thread_index() == 0) memory.store<u32>(JOURNAL, head * JOURNAL_WORDS, Vector<u32, 2>{position, tokens});
    NO_UNROLL for (u32 token = 0; token < tokens; ++token) {
        const float* own = heads + token * THREADS;
        const u32 entry = head * JOURNAL_WORDS + 4 + token * JOURNAL_ENTRY;
        const KeyShare query = KeyShare::of(own);
        KeyShare key = KeyShare::of(own + HEAD_WIDTH);
        const float key_factor = to_unit_length(key.dot_with(key));
        const float query_factor = to_unit_length(query.dot_with(query)) * inverse_root(HEAD_WIDTH);
        UNROLL for (u32 quad = 0; quad < KeyShare::QUADS; ++quad) {
            key.at[quad] = key.at[quad] * key_factor;
            if (column == 0) memory.store<float>(JOURNAL, entry + KeyShare::component(quad), key.at[quad]);
        }
        const Two error = state.learn(key, *(const Two*)(own + 2 * HEAD_WIDTH + column), gates[token][0], gates[token][1]);
        const Two result = state.read(query);
        if (lane() % 8 == 0) {
            *(Two*)(results + token * HEAD_WIDTH + column) = {result[0] * query_factor, result[1] * query_factor};
            memory.store<float>(JOURNAL, entry + HEAD_WIDTH + column, error);
        }
        if (thread_index() == 0) memory.store<float>(JOURNAL, entry + 2 * HEAD_WIDTH, gates[token][0]);
    }
    sync_block();

    for (u32 token = part; token < tokens; token += 4) {
        const KeyShare result = KeyShare::of(results + token * HEAD_WIDTH);
        const float norm = inverse_root(result.dot_with(result) * (1.0f / HEAD_WIDTH) + EPSILON);
        memory.store_half(OUTPUT, (token * VALUE_HEADS + head) * HEAD_WIDTH + component,
                          results[token * HEAD_WIDTH + component] * norm * heads[token * THREADS + 3 * HEAD_WIDTH + component]);
    }
}
