// Commits a head's pending updates, then takes a prefill chunk's subchunks through its state. See delta_subchunk.cuh.
// A warp holds 16 value components of the state as the sums of a matmul, in f32 from start to end; lane 4 g + t has
// components 2 g and 2 g + 1.
//
// Arguments  SUBCHUNK_KEYS, SUBCHUNK_VALUES, TRANSFORMS: see delta_subchunk.cuh
//            PENDING  see delta_pending.cuh
//            STATE    f32 [sequence][VALUE_HEADS][value component][key component], updated
//            RESULTS  f32 [T][VALUE_HEADS][HEAD_WIDTH], written
// Constants  KEY_HEADS, VALUE_HEADS, HEAD_WIDTH, STAGES
// Grid       x: COLUMNS value components, y: value head. 128 threads, or 64 if HEAD_WIDTH is no multiple of 64.
// Shared     STAGES   Stage [STAGES]: a pipeline of subchunks
#include "delta_pending.cuh"
#include "prefill/delta_subchunk.cuh"
#include "tensor_cores.cuh"

constexpr u32 COLUMNS = 16 * WARPS, VALUE_ROW = COLUMNS + 8, STATE_TILES = HEAD_WIDTH / 8;

struct Stage {
    u16 keys[SUBCHUNK_HALVES];
    UtTransform transform;
    u16 values[SUBCHUNK][VALUE_ROW];
};

// The first of the two key components that lane t holds in a tile of the state. It undoes column_of_component.
constexpr u32 key_component(u32 t, u32 tile) { return tile / 4 * 32 + 8 * t + tile % 4 * 2; }

DEVICE Stage& stage_of(u32 subchunk) { return shared_at<Stage>(STAGES_AT)[subchunk % STAGES]; }

template <u32 BYTES, class Place> DEVICE void copy_pieces(Place place) {
    UNROLL for (u32 first = 0; first < BYTES / 16; first += THREADS) {
        if (first + thread_index() < BYTES / 16) place(first + thread_index());
    }
}

DEVICE void start_stage(Memory& memory, u32 subchunk) {
    if (subchunk * SUBCHUNK < memory.control.tokens) {
        Stage& stage = stage_of(subchunk);
        const u32 keys = subchunk * KEY_HEADS + block_y() % KEY_HEADS, head = subchunk * VALUE_HEADS + block_y();
        copy_pieces<sizeof stage.keys>([&](u32 i) {
            memory.copy_to_shared(stage.keys + 8 * i, SUBCHUNK_KEYS, 2 * keys * SUBCHUNK_HALVES + 16 * i);
        });
        copy_pieces<sizeof(UtTransform)>([&](u32 i) {
            memory.copy_to_shared((Pairs*)&stage.transform + i, TRANSFORMS, head * (u32)sizeof(UtTransform) + 16 * i);
        });
        copy_pieces<2 * SUBCHUNK * COLUMNS>([&](u32 i) {
            const u32 token = i / (COLUMNS / 8), column = i % (COLUMNS / 8) * 8;
            memory.copy_to_shared(&stage.values[token][column], SUBCHUNK_VALUES,
                                  2 * ((head * SUBCHUNK + token) * HEAD_WIDTH + block_x() * COLUMNS + column));
        });
    }
    close_copy_batch();
}

// Two tiles of sums as the left side of the next matmul.
struct Operand {
    u32 a[4];

    DEVICE Operand(const float (&left)[4], const float (&right)[4])
        : a{pack_half2(left[0], left[1]), pack_half2(left[2], left[3]), pack_half2(right[0], right[1]),
            pack_half2(right[2], right[3])} {}

    // Adds its product with the transpose of 8 rows of 16 tokens.
    DEVICE void times_rows(float (&sums)[4], const u16* rows) const {
        const FourHalves b = ((const FourHalves*)rows)[lane()];
        multiply_accumulate(sums, a, b[0], b[1]);
    }
};

static_assert(STAGES_BYTES >= STAGES * sizeof(Stage));

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_y(), t = MMA_THREAD, own = 16 * warp() + MMA_GROUP * 2, column = block_x() * COLUMNS + own;
    UNROLL for (u32 subchunk = 0; subchunk + 1 < STAGES; ++subchunk) start_stage(memory, subchunk);
    const Row first_row = memory.row(0);
    const u32 kept_head = state_head(first_row, head);
    float state[STATE_TILES][4];
    // Calls `action(value component, key component, first value, second value)` for each pair that this lane holds.
    const auto each_pair = [&](auto action) {
        UNROLL for (u32 i = 0; i < 2 * STATE_TILES; ++i) {
            action(column + i % 2, key_component(t, i / 2), state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]);
        }
    };
    each_pair([&](u32 j, u32 i, float& first, float& second) {
        const auto stored = memory.load<float, 2>(STATE, (kept_head * HEAD_WIDTH + j) * HEAD_WIDTH + i);
        first = stored[0];
        second = stored[1];
    });
    const auto header = memory.load<u32, 2>(PENDING, kept_head * PENDING_WORDS);
    NO_UNROLL for (u32 index = 0; index < accepted_entries(first_row.position, header[0], header[1]); ++index) {
        const u32 entry = kept_head * PENDING_WORDS + PENDING_HEADER + index * PENDING_ENTRY;
        const float decay = memory.load<float>(PENDING, entry + 2 * HEAD_WIDTH);
        each_pair([&](u32 j, u32 i, float& first, float& second) {
            const auto key = memory.load<float, 2>(PENDING, entry + i);
            const float error = memory.load<float>(PENDING, entry + HEAD_WIDTH + j);
            first = first * decay + key[0] * error;
            second = second * decay + key[1] * error;
        });
    }

    for (u32 subchunk = 0; subchunk * SUBCHUNK < memory.control.tokens; ++subchunk) {
        wait_for_copies<STAGES - 2>();
        sync_block();
        start_stage(memory, subchunk + STAGES - 1);
        const Stage& stage = stage_of(subchunk);
        const UtTransform& transform = stage.transform;
        const auto token_of = [&](u32 i) { return sum_column(t, i); };

        // q S and k S.
        float reads[2][2][4] = {};  // [by queries, by keys][the first 8 tokens, the rest]
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            const Operand halves[2] = {{state[4 * piece], state[4 * piece + 1]},
                                       {state[4 * piece + 2], state[4 * piece + 3]}};
            UNROLL for (u32 i = 0; i < 4; ++i) {
                const Pairs b =
                    ((const Pairs*)(stage.keys + i / 2 * KEYS_START + (piece * SUBCHUNK + i % 2 * 8) * 32))[lane()];
                UNROLL for (u32 half = 0; half < 2; ++half) {
                    multiply_accumulate(reads[i / 2][i % 2], halves[half].a, b[2 * half], b[2 * half + 1]);
                }
            }
        }
        // misses = v - exp(G) k S, errors = SOLVE misses, and results = exp(G) q S + READ errors.
        float (&results)[2][4] = reads[0];
        float misses[2][4], errors[2][4] = {};
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 values = *(const u32*)&stage.values[token_of(i)][own];
            misses[i / 4][i % 4] = (i % 4 < 2 ? low_of(values) : high_of(values)) -
                                   transform.since_start[token_of(i)] * reads[1][i / 4][i % 4];
            results[i / 4][i % 4] *= transform.since_start[token_of(i)];
        }
        UNROLL for (u32 half = 0; half < 2; ++half) {
            Operand(misses[0], misses[1]).times_rows(errors[half], transform.solve[8 * half]);
        }
        UNROLL for (u32 half = 0; half < 2; ++half) {
            Operand(errors[0], errors[1]).times_rows(results[half], transform.read[8 * half]);
        }
        // The next state.
        UNROLL for (u32 i = 0; i < 8; ++i) errors[i / 4][i % 4] *= transform.until_end[token_of(i)];
        const Operand lasting(errors[0], errors[1]);
        const float decay = transform.since_start[SUBCHUNK - 1];
        UNROLL for (u32 tile = 0; tile < STATE_TILES; ++tile) {
            UNROLL for (u32 i = 0; i < 4; ++i) state[tile][i] *= decay;
            lasting.times_rows(state[tile], stage.keys + TRANSPOSED_KEYS_START + 8 * tile * SUBCHUNK);
        }
        UNROLL for (u32 i = 0; i < 4; ++i) {
            const u32 token = subchunk * SUBCHUNK + token_of(i / 2 * 4 + i % 2);
            if (token < memory.control.tokens) {
                memory.store<float>(RESULTS, (token * VALUE_HEADS + head) * HEAD_WIDTH + column,
                                    Vector<float, 2>{results[i / 2][i % 2], results[i / 2][2 + i % 2]});
            }
        }
    }
    each_pair([&](u32 j, u32 i, float& first, float& second) {
        memory.store<float>(STATE, (kept_head * HEAD_WIDTH + j) * HEAD_WIDTH + i, Vector<float, 2>{first, second});
    });
}
