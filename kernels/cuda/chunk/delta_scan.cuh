// Takes a chunk's spans through the state of one head (y). A warp holds 16 value components as the sums of a product,
// in f32 from start to end; lane 4 g + t has components 2 g and 2 g + 1.
#include "chunk/delta_span.cuh"
#include "delta_journal.cuh"
#include "tensor_cores.cuh"

constexpr u32 COLUMNS = 16 * WARPS, VALUE_ROW = COLUMNS + 8, STATE_TILES = HEAD_WIDTH / 8;

struct Stage {
    u16 keys[KEY_SPAN_HALVES];
    Coupling coupling;
    u16 values[SPAN][VALUE_ROW];
};

DEVICE Stage& stage_of(u32 span) { return shared_at<Stage>(STAGES_AT)[span % STAGES]; }

template <u32 BYTES, class Place> DEVICE void copy_pieces(Place place) {
    UNROLL for (u32 first = 0; first < BYTES / 16; first += THREADS)
        if (first + thread_index() < BYTES / 16) place(first + thread_index());
}

DEVICE void start_stage(Memory& memory, u32 span) {
    if (span * SPAN < memory.control.tokens) {
        Stage& stage = stage_of(span);
        const u32 keys = span * KEY_HEADS + block_y() % KEY_HEADS, head = span * VALUE_HEADS + block_y();
        copy_pieces<sizeof stage.keys>([&](u32 i) { memory.copy_to_shared(stage.keys + 8 * i, SPAN_KEYS, 2 * keys * KEY_SPAN_HALVES + 16 * i); });
        copy_pieces<sizeof(Coupling)>([&](u32 i) { memory.copy_to_shared((Pairs*)&stage.coupling + i, COUPLINGS, head * (u32)sizeof(Coupling) + 16 * i); });
        copy_pieces<2 * SPAN * COLUMNS>([&](u32 i) {
            const u32 token = i / (COLUMNS / 8), column = i % (COLUMNS / 8) * 8;
            memory.copy_to_shared(&stage.values[token][column], SPAN_VALUES, 2 * ((head * SPAN + token) * HEAD_WIDTH + block_x() * COLUMNS + column));
        });
    }
    close_copy_batch();
}

// Two tiles of sums as the left side of the next product.
struct Operand {
    u32 a[4];

    DEVICE Operand(const float (&left)[4], const float (&right)[4])
        : a{make_pair(left[0], left[1]), make_pair(left[2], left[3]), make_pair(right[0], right[1]), make_pair(right[2], right[3])} {}

    // Adds its product with the transpose of 8 rows of 16 tokens.
    DEVICE void times_rows(float (&sums)[4], const u16* rows) const {
        const FourHalves b = ((const FourHalves*)rows)[lane()];
        multiply_accumulate(sums, a, b[0], b[1]);
    }
};

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_y(), t = lane() % 4, own = 16 * warp() + lane() / 4 * 2, column = block_x() * COLUMNS + own;
    UNROLL for (u32 span = 0; span + 1 < STAGES; ++span) start_stage(memory, span);
    float state[STATE_TILES][4];
    // Calls `action(value component, key component, first value, second value)` for each pair that this lane holds.
    const auto each_pair = [&](auto action) {
        UNROLL for (u32 i = 0; i < 2 * STATE_TILES; ++i)
            action(column + i % 2, i / 8 * 32 + 8 * t + i / 2 % 4 * 2, state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]);
    };
    each_pair([&](u32 j, u32 i, float& first, float& second) {
        const auto stored = memory.load<float, 2>(STATE, (head * HEAD_WIDTH + j) * HEAD_WIDTH + i);
        first = stored[0], second = stored[1];
    });
    const auto header = memory.load<u32, 2>(JOURNAL, head * JOURNAL_WORDS);
    NO_UNROLL for (u32 index = 0; index < accepted_entries(memory, header[0], header[1]); ++index) {
        const u32 entry = head * JOURNAL_WORDS + 4 + index * JOURNAL_ENTRY;
        const float decay = memory.load<float>(JOURNAL, entry + 2 * HEAD_WIDTH);
        each_pair([&](u32 j, u32 i, float& first, float& second) {
            const auto key = memory.load<float, 2>(JOURNAL, entry + i);
            const float error = memory.load<float>(JOURNAL, entry + HEAD_WIDTH + j);
            first = first * decay + key[0] * error, second = second * decay + key[1] * error;
        });
    }

    for (u32 span = 0; span * SPAN < memory.control.tokens; ++span) {
        wait_for_copies<STAGES - 2>();
        sync_block();
        start_stage(memory, span + STAGES - 1);
        const Stage& stage = stage_of(span);
        const Coupling& coupling = stage.coupling;
        const auto token_of = [&](u32 i) { return i / 4 * 8 + 2 * t + i % 2; };

        float reads[2][2][4] = {};  // [by queries, by keys][the first 8 tokens, the rest]
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            const Operand halves[2] = {{state[4 * piece], state[4 * piece + 1]}, {state[4 * piece + 2], state[4 * piece + 3]}};
            UNROLL for (u32 i = 0; i < 4; ++i) {
                const Pairs b = ((const Pairs*)(stage.keys + i / 2 * KEYS_IN_SPAN + (piece * SPAN + i % 2 * 8) * 32))[lane()];
                UNROLL for (u32 half = 0; half < 2; ++half) multiply_accumulate(reads[i / 2][i % 2], halves[half].a, b[2 * half], b[2 * half + 1]);
            }
        }
        float(&results)[2][4] = reads[0];
        float misses[2][4], errors[2][4] = {};
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 values = *(const u32*)&stage.values[token_of(i)][own];
            misses[i / 4][i % 4] = (i % 4 < 2 ? low_of(values) : high_of(values)) - coupling.since_start[token_of(i)] * reads[1][i / 4][i % 4];
            results[i / 4][i % 4] *= coupling.since_start[token_of(i)];
        }
        UNROLL for (u32 half = 0; half < 2; ++half) Operand(misses[0], misses[1]).times_rows(errors[half], coupling.solve[8 * half]);
        UNROLL for (u32 half = 0; half < 2; ++half) Operand(errors[0], errors[1]).times_rows(results[half], coupling.read[8 * half]);
        UNROLL for (u32 i = 0; i < 8; ++i) errors[i / 4][i % 4] *= coupling.until_end[token_of(i)];
        const Operand lasting(errors[0], errors[1]);
        const float decay = coupling.since_start[SPAN - 1];
        UNROLL for (u32 tile = 0; tile < STATE_TILES; ++tile) {
            UNROLL for (u32 i = 0; i < 4; ++i) state[tile][i] *= decay;
            lasting.times_rows(state[tile], stage.keys + TURNED_KEYS_IN_SPAN + 8 * tile * SPAN);
        }
        UNROLL for (u32 i = 0; i < 4; ++i) {
            const u32 token = span * SPAN + token_of(i / 2 * 4 + i % 2);
            if (token < memory.control.tokens)
                memory.store<float>(RESULTS, (token * VALUE_HEADS + head) * HEAD_WIDTH + column, Vector<float, 2>{results[i / 2][i % 2], results[i / 2][2 + i % 2]});
        }
    }
    each_pair([&](u32 j, u32 i, float& first, float& second) { memory.store<float>(STATE, (head * HEAD_WIDTH + j) * HEAD_WIDTH + i, Vector<float, 2>{first, second}); });
}
