// A whole gated delta net for a decode step: convolution, recurrence, RMSNorm and output gate.
//
// The step's own tokens never enter the state, so they need not follow one another through it. Every query and key is
// multiplied with the committed state and with the step's keys at once, and what is left is a small triangular system
// for each value component.
//
// Arguments  QKV, CONV_STATE (updated), CONVOLUTION: see delta_inputs.cuh
//            ALPHA, BETA, DECAY_RATE, DECAY_BIAS: see delta_gates.cuh
//            STATE        f32 [sequence][VALUE_HEADS][value component][key component], updated
//            PENDING      updated; see delta_pending.cuh
//            GATE         f32 [T][VALUE_HEADS][HEAD_WIDTH], before its sigmoid, or its SiLU if SILU_GATE
//            NORM_WEIGHT  f32 [HEAD_WIDTH]
//            OUTPUT       f16 [T][VALUE_HEADS][HEAD_WIDTH], written
// Constants  KEY_HEADS, VALUE_HEADS, HEAD_WIDTH, TAPS, EPSILON, SILU_GATE, ROWS (the most in a step),
//            TOKENS (the most of one sequence)
// Grid       x: value head, y: row. 4 HEAD_WIDTH threads. The block at a sequence's first row does all of its rows,
//            and the others end at once.
// Shared     PENDING      f32 [PENDING_WORDS]: this head's
//            HEADS        f32 [TOKENS][query, key, value, output gate][HEAD_WIDTH]
//            READS        f32 [TOKENS][query, key][HEAD_WIDTH]: their products with the state
//            OVERLAPS     f32 [TOKENS][OVERLAPS]
//            GATES        f32 [TOKENS][decay, beta]
#include "decode/delta_state.cuh"
#include "delta_gates.cuh"
#include "delta_inputs.cuh"

static_assert(THREADS == 4 * HEAD_WIDTH);

// Rows of HEADS, for each token.
constexpr u32 QUERY = 0, KEY = 1, VALUE = 2, OUTPUT_GATE = 3;
// For each token: its query's and its key's product with every key, then its query's square.
constexpr u32 OVERLAPS = 2 * TOKENS + 1;

DEVICE const float* row_of(u32 token, u32 row) { return shared_at<float>(HEADS_AT) + (4 * token + row) * HEAD_WIDTH; }

// Eight lanes for each.
DEVICE void find_overlaps(float* overlaps) {
    NO_UNROLL for (u32 first = 4 * warp(); first < TOKENS * OVERLAPS; first += 4 * WARPS) {
        const u32 index = min_u32(first + lane() / 8, TOKENS * OVERLAPS - 1);
        const u32 token = index / OVERLAPS;
        const u32 other = index % OVERLAPS;
        const bool square = other == 2 * TOKENS;
        const float overlap = KeyShare::of(row_of(token, other / TOKENS % 2))
                                  .dot_with(KeyShare::of(square ? row_of(token, QUERY) : row_of(other % TOKENS, KEY)));
        if (lane() % 8 == 0 && index == first + lane() / 8) overlaps[index] = overlap;
    }
}

// One value component of every token, by one thread. Leaves their pending updates, and their results in `reads`.
// `head` is a state_head().
DEVICE void solve(Memory& memory, u32 head, u32 component, u32 tokens, const Two* gates, const float* overlaps,
                  float* reads) {
    // Each earlier token's e, as it has decayed since and with its key's factor; and the decay of the committed state.
    float errors[TOKENS], state_decay = 1;
    UNROLL for (u32 token = 0; token < TOKENS; ++token) {
        if (token >= tokens) break;
        const float* own = overlaps + token * OVERLAPS;
        const float decay = gates[token][0], key_factor = to_unit_length(own[TOKENS + token]);
        float* read = reads + 2 * token * HEAD_WIDTH + component;
        state_decay *= decay;
        float known = state_decay * read[KEY * HEAD_WIDTH], result = state_decay * read[QUERY * HEAD_WIDTH];
        UNROLL for (u32 earlier = 0; earlier < token; ++earlier) {
            errors[earlier] *= decay;
            known += errors[earlier] * own[TOKENS + earlier];
            result += errors[earlier] * own[earlier];
        }
        const float error = gates[token][1] * (row_of(token, VALUE)[component] - known * key_factor);
        errors[token] = error * key_factor;
        read[0] = (result + errors[token] * own[token]) * to_unit_length(own[2 * TOKENS]) * inverse_root(HEAD_WIDTH);
        const u32 entry = head * PENDING_WORDS + PENDING_HEADER + token * PENDING_ENTRY;
        memory.store<float>(PENDING, entry + component, row_of(token, KEY)[component] * key_factor);
        memory.store<float>(PENDING, entry + HEAD_WIDTH + component, error);
        if (component == 0) memory.store<float>(PENDING, entry + 2 * HEAD_WIDTH, decay);
    }
}

static_assert(PENDING_BYTES >= PENDING_WORDS * sizeof(float));
static_assert(HEADS_BYTES >= TOKENS * 4 * HEAD_WIDTH * sizeof(float));
static_assert(READS_BYTES >= TOKENS * 2 * HEAD_WIDTH * sizeof(float));
static_assert(OVERLAPS_BYTES >= TOKENS * OVERLAPS * sizeof(float));
static_assert(GATES_BYTES >= TOKENS * sizeof(Two));

ENTRY {
    Memory memory(parameters);
    const u32 head = block_x(), row = thread_index() / HEAD_WIDTH, component = thread_index() % HEAD_WIDTH;
    const u32 channel = (row * KEY_HEADS + (row < VALUE ? head % KEY_HEADS : head)) * HEAD_WIDTH + component;
    const u32 column = thread_index() / 8 * 2;
    float* pending = shared_at<float>(PENDING_AT);
    float* reads = shared_at<float>(READS_AT);
    float* overlaps = shared_at<float>(OVERLAPS_AT);
    Two* gates = shared_at<Two>(GATES_AT);
    Convolution convolution;
    if (row < OUTPUT_GATE) convolution.load_taps(memory, channel);
    const float norm_weight = memory.load<float>(NORM_WEIGHT, component);
    const DecayWeights decay_weights(memory, head);
    // Hints read nothing, so they may come before the wait. The sequence is not known yet, and a lone one is the first.
    if (block_y() == 0) {
        memory.prefetch_together(STATE, 4 * head * HEAD_WIDTH * HEAD_WIDTH, 4 * HEAD_WIDTH * HEAD_WIDTH);
        memory.prefetch_together(PENDING, 4 * head * PENDING_WORDS, 4 * PENDING_WORDS);
        memory.prefetch_share(CONV_STATE, 0, 4 * RING_LENGTH * CHANNELS, head, VALUE_HEADS);
    }
    memory.wait();
    const u32 first = block_y();
    const Row own = memory.row(first);
    if (first > 0 && (first >= memory.control.tokens || own.first != first)) return;

    // The first three quarters of the block convolve, and the last prepares the gates.
    const u32 position = own.position, tokens = TOKENS == 1 ? 1 : own.count, kept_head = state_head(own, head);
    float inputs[TOKENS];
    UNROLL for (u32 token = 0; token < TOKENS; ++token) {
        const u32 at = min_u32(first + token, ROWS - 1);
        inputs[token] = row < OUTPUT_GATE
                            ? memory.load<float>(QKV, at * CHANNELS + channel)
                            : memory.load<float>(GATE, (at * VALUE_HEADS + head) * HEAD_WIDTH + component);
    }
    Two raw_gates{};
    if (row < OUTPUT_GATE) {
        convolution.load_past(memory, channel, first, own);
    } else if (component < TOKENS) {
        raw_gates = load_gates(memory, min_u32(first + component, ROWS - 1), head);
    }
    stage_pending(memory, kept_head, pending);
    DeltaState state(memory, kept_head, column);
    if (row == OUTPUT_GATE && component < TOKENS) {
        gates[component] = {exponential(decay_weights.log_decay(raw_gates[0])), sigmoid(raw_gates[1])};
    }
    UNROLL for (u32 token = 0; token < TOKENS; ++token) {
        shared_at<float>(HEADS_AT)[token * THREADS + thread_index()] =
            row < OUTPUT_GATE ? convolution.next(inputs[token])
                              : norm_weight * (SILU_GATE ? silu(inputs[token]) : sigmoid(inputs[token]));
        if (token < tokens && (row == VALUE || (row < VALUE && head < KEY_HEADS))) {
            memory.store<float>(CONV_STATE, in_conv_state(own, position + token) + channel, inputs[token]);
        }
    }
    wait_for_copies<0>();
    sync_block();

    find_overlaps(overlaps);
    const bool is_changed = state.commit(pending, column, position);
    if (thread_index() == 0) memory.store<u32>(PENDING, kept_head * PENDING_WORDS, Vector<u32, 2>{position, tokens});
    NO_UNROLL for (u32 token = 0; token < tokens; ++token) {
        const float read = state.read_both(KeyShare::of(row_of(token, QUERY)), KeyShare::of(row_of(token, KEY)));
        if (lane() % 2 == 0) reads[(2 * token + lane() / 4 % 2) * HEAD_WIDTH + column + lane() / 2 % 2] = read;
    }
    sync_block();
    // Loads would queue behind these stores, so each warp leaves them until it has nothing more urgent.
    if (is_changed && row > 0) state.store();
    if (row == 0) solve(memory, kept_head, component, tokens, gates, overlaps, reads);
    sync_block();

    for (u32 token = row; token < tokens; token += 4) {
        const float* results = reads + 2 * token * HEAD_WIDTH;
        const float norm =
            inverse_root(KeyShare::of(results).dot_with(KeyShare::of(results)) * (1.0f / HEAD_WIDTH) + EPSILON);
        memory.store_half(OUTPUT, ((first + token) * VALUE_HEADS + head) * HEAD_WIDTH + component,
                          results[component] * norm * row_of(token, OUTPUT_GATE)[component]);
    }
    if (is_changed && row == 0) state.store();
}
