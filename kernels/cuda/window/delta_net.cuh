// A whole delta net for a window: convolution, recurrence, norm and gate. A block for each value head.
//
// The window's own tokens never enter the state, so they need not follow one another through it. Every query and key
// is multiplied with the settled state and with the window's keys at once, and what is left is a small triangular
// system for each value component.
#include "delta_gates.cuh"
#include "delta_inputs.cuh"
#include "window/delta_state.cuh"

static_assert(THREADS == 4 * HEAD_WIDTH);

// Rows of `heads`, for each token.
constexpr u32 QUERY = 0, KEY = 1, VALUE = 2, OUTPUT_GATE = 3;
// For each token: its query's and its key's product with every key, then its query's square.
constexpr u32 OVERLAPS = 2 * TOKENS + 1;

DEVICE const float* row_of(u32 token, u32 row) { return shared_at<float>(HEADS_AT) + (4 * token + row) * HEAD_WIDTH; }

// Eight lanes for each.
DEVICE void find_overlaps(float* overlaps) {
    NO_UNROLL for (u32 first = 4 * warp(); first < TOKENS * OVERLAPS; first += 4 * WARPS) {
        const u32 index = smaller(first + lane() / 8, TOKENS * OVERLAPS - 1), token = index / OVERLAPS, other = index % OVERLAPS;
        const bool square = other == 2 * TOKENS;
        const float overlap = KeyShare::of(row_of(token, other / TOKENS % 2)).dot_with(KeyShare::of(square ? row_of(token, QUERY) : row_of(other % TOKENS, KEY)));
        if (lane() % 8 == 0 && index == first + lane() / 8) overlaps[index] = overlap;
    }
}

// One value component of every token, by one thread. Journals the tokens, and leaves their results in `reads`.
DEVICE void solve(Memory& memory, u32 component, u32 tokens, const Two* gates, const float* overlaps, float* reads) {
    // Each earlier token's e, as it has decayed since and with its key's factor; and the decay of the settled state.
    float errors[TOKENS], faded = 1;
    UNROLL for (u32 token = 0; token < TOKENS; ++token) {
        if (token >= tokens) break;
        const float* own = overlaps + token * OVERLAPS;
        const float decay = gates[token][0], key_factor = to_unit_length(own[TOKENS + token]);
        float* read = reads + 2 * token * HEAD_WIDTH + component;
        faded *= decay;
        float known = faded * read[KEY * HEAD_WIDTH], result = faded * read[QUERY * HEAD_WIDTH];
        UNROLL for (u32 earlier = 0; earlier < token; ++earlier) {
            errors[earlier] *= decay;
            known += errors[earlier] * own[TOKENS + earlier];
            result += errors[earlier] * own[earlier];
        }
        const float error = gates[token][1] * (row_of(token, VALUE)[component] - known * key_factor);
        errors[token] = error * key_factor;
        read[0] = (result + errors[token] * own[token]) * to_unit_length(own[2 * TOKENS]) * inverse_root(HEAD_WIDTH);
        const u32 entry = block_x() * JOURNAL_WORDS + 4 + token * JOURNAL_ENTRY;
        memory.store<float>(JOURNAL, entry + component, row_of(token, KEY)[component] * key_factor);
        memory.store<float>(JOURNAL, entry + HEAD_WIDTH + component, error);
        if (component == 0) memory.store<float>(JOURNAL, entry + 2 * HEAD_WIDTH, decay);
    }
}

ENTRY {
    Memory memory(parameters);
    const u32 head = block_x(), row = thread_index() / HEAD_WIDTH, component = thread_index() % HEAD_WIDTH;
    const u32 channel = (row * KEY_HEADS + (row < VALUE ? head % KEY_HEADS : head)) * HEAD_WIDTH + component;
    const u32 column = thread_index() / 8 * 2;
    float* journal = shared_at<float>(JOURNAL_AT);
    float* reads = shared_at<float>(READS_AT);  // [token][query, key][HEAD_WIDTH]: their products with the state
    float* overlaps = shared_at<float>(OVERLAPS_AT);
    Two* gates = shared_at<Two>(GATES_AT);
    Convolution convolution;
    if (row < OUTPUT_GATE) convolution.load_taps(memory, channel);
    const float gain = memory.load<float>(GAIN, component);
    const DecayWeights decay_weights(memory, head);
    // Hints read nothing, so they may come before the wait.
    memory.prefetch_together(STATE, 4 * head * HEAD_WIDTH * HEAD_WIDTH, 4 * HEAD_WIDTH * HEAD_WIDTH);
    memory.prefetch_together(JOURNAL, 4 * head * JOURNAL_WORDS, 4 * JOURNAL_WORDS);
    memory.prefetch_share(RECENT, 0, 4 * RECENT_LENGTH * CHANNELS, head, VALUE_HEADS);
    memory.wait();

    // The first three quarters of the block convolve, and the last prepares the gates.
    const u32 position = memory.control.position, tokens = TOKENS == 1 ? 1 : memory.control.tokens;
    float inputs[TOKENS];
    UNROLL for (u32 token = 0; token < TOKENS; ++token)
        inputs[token] = row < OUTPUT_GATE ? memory.load<float>(MIXED, token * CHANNELS + channel)
                                          : memory.load<float>(GATE, (token * VALUE_HEADS + head) * HEAD_WIDTH + component);
    Two raw_gates{};
    if (row < OUTPUT_GATE) convolution.load_past(memory, channel, 0);
    else if (component < TOKENS) raw_gates = load_gates(memory, component, head);
    stage_journal(memory, head, journal);
    DeltaState state(memory, head, column);
    if (row == OUTPUT_GATE && component < TOKENS) gates[component] = {exponential(decay_weights.log_decay(raw_gates[0])), sigmoid(raw_gates[1])};
    UNROLL for (u32 token = 0; token < TOKENS; ++token) {
        shared_at<float>(HEADS_AT)[token * THREADS + thread_index()] = row < OUTPUT_GATE ? convolution.next(inputs[token]) : gain * sigmoid(inputs[token]);
        if (token < tokens && (row == VALUE || (row < VALUE && head < KEY_HEADS)))
            memory.store<float>(RECENT, (position + token) % RECENT_LENGTH * CHANNELS + channel, inputs[token]);
    }
    wait_for_copies<0>();
    sync_block();

    find_overlaps(overlaps);
    if (state.settle(journal, column)) state.store();
    if (thread_index() == 0) memory.store<u32>(JOURNAL, head * JOURNAL_WORDS, Vector<u32, 2>{position, tokens});
    NO_UNROLL for (u32 token = 0; token < tokens; ++token) {
        const float read = state.read_both(KeyShare::of(row_of(token, QUERY)), KeyShare::of(row_of(token, KEY)));
        if (lane() % 2 == 0) reads[(2 * token + lane() / 4 % 2) * HEAD_WIDTH + column + lane() / 2 % 2] = read;
    }
    sync_block();
    if (row == 0) solve(memory, component, tokens, gates, overlaps, reads);
    sync_block();

    for (u32 token = row; token < tokens; token += 4) {
        const float* results = reads + 2 * token * HEAD_WIDTH;
        const float norm = inverse_root(KeyShare::of(results).dot_with(KeyShare::of(results)) * (1.0f / HEAD_WIDTH) + EPSILON);
        memory.store_half(OUTPUT, (token * VALUE_HEADS + head) * HEAD_WIDTH + component, results[component] * norm * row_of(token, OUTPUT_GATE)[component]);
    }
}
