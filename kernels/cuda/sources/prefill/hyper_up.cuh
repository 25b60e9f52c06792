// The second half of a hyper-connection for a prefill chunk: the mean over the streams of z * sigmoid(Up low_rank). The
// matrix has so few columns that a warp keeps its two tiles dequantised while RUN_TOKENS tokens pass, TOKENS at a time.
//
// Arguments  NORMALISED  f16 [T][STREAMS][WIDTH]: z, the RMSNorm of the residual
//            LOW_RANK    f16 [T][columns], from hyper_down.cuh
//            UP          a matrix of type Up, with STREAMS * WIDTH rows
//            OUTPUT      f16 [T][WIDTH], written
// Constants  STREAMS, WIDTH, TOKENS, RUN_TOKENS
// Grid       x: BLOCK_COLUMNS values of the output, y: RUN_TOKENS tokens. Up to 8 warps, PARTS for each stream.
// Shared     STAGES      u8 [2][STEPS][STAGE_BYTES]: LOW_RANK; see staged_rows.cuh
//            GATES       f16 [2][TOKENS][GATES_ROW]: the sigmoids, padded against bank conflicts
//            INPUTS      Pairs [SHARE_ROUNDS][STREAMS][THREADS]: z
#include "matrix.cuh"
#include "prefill/staged_rows.cuh"

constexpr u32 PARTS = WARPS / STREAMS, BLOCK_COLUMNS = 32 * PARTS, GATES_ROW = 32 * WARPS + 8, STEPS = STEPS_OF<Up>;
constexpr u32 BUNDLES_AT_ONCE = MMA_DEPTH ? 2 : 1;
// A last step with at most two groups takes half the products: two lanes share each group, with two pieces each.
constexpr bool FOLDS = (GROUPS_OF<Up> - 1) % 4 < 2;
constexpr u32 PIECES = 4 * STEPS - (FOLDS ? 2 : 0);
constexpr u32 SHARE_ROUNDS = divide_up(TOKENS * BLOCK_COLUMNS / 8, THREADS);

// Up to TOKENS tokens. The next tile uses the other half of the stages and of the gates.
struct TokenTile {
    u32 first;
    int count;

    DEVICE u32 stage(u32 step) const { return STAGES_AT + (first / TOKENS % 2 * STEPS + step) * 256 * TOKENS; }
    DEVICE u16* gates() const { return shared_at<u16>(GATES_AT) + first / TOKENS % 2 * TOKENS * GATES_ROW; }
};

DEVICE void start_low_rank(Memory& memory, TokenTile tokens) {
    UNROLL for (u32 step = 0; step < STEPS; ++step) {
        copy_rows(memory, LOW_RANK, tokens.stage(step), 128 * step + copied_column() < Up::COLUMNS ? tokens.count : 0,
                  [&](u32 round) {
                      return 2 * ((tokens.first + copied_token(0)) * Up::COLUMNS + copied_column()) +
                             2ull * (round * ROUND_TOKENS * Up::COLUMNS + 128 * step);
                  });
    }
}

// Calls `action(token, offset, room)` for each eight values that this thread averages. Their streams are THREADS apart
// in its room.
template <class Action> DEVICE void each_share(TokenTile tokens, Action action) {
    UNROLL for (u32 round = 0; round < SHARE_ROUNDS; ++round) {
        const u32 item = round * THREADS + thread_index();
        const u32 token = item / (BLOCK_COLUMNS / 8);
        const u32 offset = item % (BLOCK_COLUMNS / 8) * 8;
        if (int(token) < tokens.count && block_x() * BLOCK_COLUMNS + offset < WIDTH) {
            action(token, offset, shared_at<Pairs>(INPUTS_AT) + round * STREAMS * THREADS + thread_index());
        }
    }
}

DEVICE void start_inputs(Memory& memory, TokenTile tokens) {
    each_share(tokens, [&](u32 token, u32 offset, Pairs* room) {
        const u32 start = (tokens.first + token) * STREAMS * WIDTH + block_x() * BLOCK_COLUMNS + offset;
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
            memory.copy_to_shared(room + stream * THREADS, NORMALISED, 2 * start + 2ull * stream * WIDTH);
        }
    });
}

DEVICE void average(Memory& memory, TokenTile tokens) {
    each_share(tokens, [&](u32 token, u32 offset, const Pairs* room) {
        Floats totals[2] = {};
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
            const Pairs z = room[stream * THREADS];
            const Pairs gate = *(const Pairs*)(tokens.gates() + token * GATES_ROW + stream * BLOCK_COLUMNS + offset);
            UNROLL for (u32 i = 0; i < 2; ++i) {
                totals[i] = totals[i] + to_floats(z[2 * i], z[2 * i + 1]) * to_floats(gate[2 * i], gate[2 * i + 1]);
            }
        }
        const FourHalves low = to_halves(totals[0] * (1.0f / STREAMS)), high = to_halves(totals[1] * (1.0f / STREAMS));
        memory.store<u16>(OUTPUT, (tokens.first + token) * WIDTH + block_x() * BLOCK_COLUMNS + offset,
                          Pairs{low[0], low[1], high[0], high[1]});
    });
}

DEVICE bool is_folded(u32 step) { return FOLDS && step == STEPS - 1; }
// This lane's group in a step, and its first piece of that.
DEVICE u32 own_group(u32 step) { return is_folded(step) ? OPERAND_THREAD % 2 : OPERAND_THREAD; }
DEVICE u32 first_piece(u32 step) { return is_folded(step) ? OPERAND_THREAD / 2 * 2 : 0; }

DEVICE void find_gates(const DequantisedFragment (&weights)[2][STEPS], float factor, TokenTile tokens) {
    NO_UNROLL for (u32 first = 0; first < TOKENS / 8; first += BUNDLES_AT_ONCE) {
        Accumulator<> products[BUNDLES_AT_ONCE][2];
        UNROLL for (u32 part = 0; part < PIECES; ++part) {
            const u32 step = part / 4, piece = first_piece(step) + part % 4;
            UNROLL for (u32 bundle = 0; bundle < BUNDLES_AT_ONCE; ++bundle) {
                const Pairs b = staged_fragment(tokens.stage(step), first + bundle, piece, own_group(step));
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    products[bundle][i % 2].add(weights[i % 2][step].pieces[part % 4][i / 2], b[i / 2 * 2],
                                                b[i / 2 * 2 + 1]);
                }
            }
        }
        u16* own = tokens.gates() + (8 * first + MMA_THREAD * 2) * GATES_ROW + 32 * warp() + MMA_GROUP * 2;
        UNROLL for (u32 i = 0; i < 2 * BUNDLES_AT_ONCE; ++i) {
            const Floats sums = products[i / 2][i % 2].sums() * factor;
            UNROLL for (u32 token = 0; token < 2; ++token) {
                *(u32*)(own + (i / 2 * 8 + token) * GATES_ROW + i % 2 * 16) =
                    pack_half2(sigmoid(sums[token]), sigmoid(sums[2 + token]));
            }
        }
    }
}

static_assert(STAGES_BYTES >= 2 * STEPS * STAGE_BYTES);
static_assert(GATES_BYTES >= 2 * TOKENS * GATES_ROW * sizeof(u16));
static_assert(INPUTS_BYTES >= SHARE_ROUNDS * STREAMS * THREADS * sizeof(Pairs));

ENTRY {
    Memory memory(parameters);
    stage_codebooks<Up>();
    memory.wait();
    const u32 begin = block_y() * RUN_TOKENS, end = min_u32(begin + RUN_TOKENS, memory.control.tokens);
    const auto tokens_from = [&](u32 first) {
        return TokenTile{first, first < end ? int(min_u32(TOKENS, end - first)) : 0};
    };
    start_low_rank(memory, tokens_from(begin));
    close_copy_batch();
    const u32 tile = (warp() / PARTS * WIDTH + block_x() * BLOCK_COLUMNS) / 16 + warp() % PARTS * 2;
    const float factor = factor_of<Up>(memory, {UP});
    DequantisedFragment weights[2][STEPS];
    UNROLL for (u32 i = 0; i < 2 * STEPS; ++i) {
        const u32 group = min_u32(i / 2 * 4 + own_group(i / 2), GROUPS_OF<Up> - 1);
        PackedFragment<Up> fragment;
        fragment.load(tile_of<Up>(memory, {UP}, tile + i % 2), group);
        weights[i % 2][i / 2].dequantise(fragment, group);
        auto& pieces = weights[i % 2][i / 2].pieces;
        if (first_piece(i / 2) > 0) {
            UNROLL for (u32 j = 0; j < 16; ++j) pieces[j / 8][j / 4 % 2][j % 4] = pieces[2 + j / 8][j / 4 % 2][j % 4];
        }
    }
    NO_UNROLL for (u32 first = begin;; first += TOKENS) {
        wait_for_copies<0>();
        sync_block();
        if (first > begin) average(memory, tokens_from(first - TOKENS));
        if (first >= end) return;
        start_low_rank(memory, tokens_from(first + TOKENS));
        start_inputs(memory, tokens_from(first));
        close_copy_batch();
        find_gates(weights, factor, tokens_from(first));
    }
}
