// A hyper-connection's gates for a chunk. A block has the same SPAN values of every stream, and averages them.
// The matrix has so few columns that a warp keeps its two tiles decoded, while RUN_TOKENS tokens pass, TOKENS at a time.
#include "chunk/staged_rows.cuh"
#include "matrix.cuh"

constexpr u32 PARTS = WARPS / STREAMS, SPAN = 32 * PARTS, GATES_ROW = 32 * WARPS + 8, STEPS = STEPS_OF<Up>;
constexpr u32 BUNDLES_AT_ONCE = MMA_DEPTH ? 2 : 1;

// Up to TOKENS tokens. The next turn's use the other half of the stages and of the gates.
struct Turn {
    u32 first;
    int count;

    DEVICE u32 stage(u32 step) const { return STAGES_AT + (first / TOKENS % 2 * STEPS + step) * 256 * TOKENS; }
    DEVICE u16* gates() const { return shared_at<u16>(GATES_AT) + first / TOKENS % 2 * TOKENS * GATES_ROW; }
};

DEVICE void start_low_rank(Memory& memory, Turn turn) {
    UNROLL for (u32 step = 0; step < STEPS; ++step)
        copy_rows(memory, LOW_RANK, turn.stage(step), 128 * step + copied_column() < Up::COLUMNS ? turn.count : 0, [&](u32 round) {
            return 2 * ((turn.first + copied_token(0)) * Up::COLUMNS + copied_column()) + 2ull * (round * ROUND_TOKENS * Up::COLUMNS + 128 * step);
        });
}

// Calls `action(token, offset, room)` for each eight values that this thread averages. Their streams are THREADS apart in its room.
template <class Action> DEVICE void each_share(Turn turn, Action action) {
    UNROLL for (u32 round = 0; round < divide_up(TOKENS * SPAN / 8, THREADS); ++round) {
        const u32 item = round * THREADS + thread_index(), token = item / (SPAN / 8), offset = item % (SPAN / 8) * 8;
        if (int(token) < turn.count && block_x() * SPAN + offset < WIDTH)
            action(token, offset, shared_at<Pairs>(INPUTS_AT) + round * STREAMS * THREADS + thread_index());
    }
}

DEVICE void start_inputs(Memory& memory, Turn turn) {
    each_share(turn, [&](u32 token, u32 offset, Pairs* room) {
        const u32 start = (turn.first + token) * STREAMS * WIDTH + block_x() * SPAN + offset;
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) memory.copy_to_shared(room + stream * THREADS, NORMALISED, 2 * start + 2ull * stream * WIDTH);
    });
}

DEVICE void average(Memory& memory, Turn turn) {
    each_share(turn, [&](u32 token, u32 offset, const Pairs* room) {
        Floats totals[2] = {};
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
            const Pairs z = room[stream * THREADS], gate = *(const Pairs*)(turn.gates() + token * GATES_ROW + stream * SPAN + offset);
            UNROLL for (u32 i = 0; i < 2; ++i) totals[i] = totals[i] + to_floats(z[2 * i], z[2 * i + 1]) * to_floats(gate[2 * i], gate[2 * i + 1]);
        }
        const FourHalves low = to_halves(totals[0] * (1.0f / STREAMS)), high = to_halves(totals[1] * (1.0f / STREAMS));
        memory.store<u16>(OUTPUT, (turn.first + token) * WIDTH + block_x() * SPAN + offset, Pairs{low[0], low[1], high[0], high[1]});
    });
}

DEVICE void find_gates(const DecodedSlot (&weights)[2][STEPS], float factor, Turn turn) {
    NO_UNROLL for (u32 first = 0; first < TOKENS / 8; first += BUNDLES_AT_ONCE) {
        Accumulator<> products[BUNDLES_AT_ONCE][2];
        UNROLL for (u32 part = 0; part < 4 * STEPS; ++part)
            UNROLL for (u32 bundle = 0; bundle < BUNDLES_AT_ONCE; ++bundle) {
                const Pairs b = staged_fragment(turn.stage(part / 4), first + bundle, part % 4);
                UNROLL for (u32 i = 0; i < 4; ++i) products[bundle][i % 2].add(weights[i % 2][part / 4].pieces[part % 4][i / 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
            }
        u16* own = turn.gates() + (8 * first + lane() % 4 * 2) * GATES_ROW + 32 * warp() + lane() / 4 * 2;
        UNROLL for (u32 i = 0; i < 2 * BUNDLES_AT_ONCE; ++i) {
            const Floats sums = products[i / 2][i % 2].sums() * factor;
            UNROLL for (u32 token = 0; token < 2; ++token)
                *(u32*)(own + (i / 2 * 8 + token) * GATES_ROW + i % 2 * 16) = make_pair(sigmoid(sums[token]), sigmoid(sums[2 + token]));
        }
    }
}

ENTRY {
    Memory memory(parameters);
    stage_codebooks<Up>();
    memory.wait();
    const u32 begin = block_y() * RUN_TOKENS, end = smaller(begin + RUN_TOKENS, memory.control.tokens);
    const auto turn_at = [&](u32 first) { return Turn{first, first < end ? int(smaller(TOKENS, end - first)) : 0}; };
    start_low_rank(memory, turn_at(begin));
    close_copy_batch();
    const u32 tile = (warp() / PARTS * WIDTH + block_x() * SPAN) / 16 + warp() % PARTS * 2;
    const float factor = factor_of<Up>(memory, {UP});
    DecodedSlot weights[2][STEPS];
    UNROLL for (u32 i = 0; i < 2 * STEPS; ++i) {
        const u32 group = smaller(i / 2 * 4 + operand_lane() % 4, GROUPS_OF<Up> - 1);
        Slot<Up> slot;
        slot.load(tile_of<Up>(memory, {UP}, tile + i % 2), group);
        weights[i % 2][i / 2].decode(slot, group);
    }
    NO_UNROLL for (u32 first = begin;; first += TOKENS) {
        wait_for_copies<0>();
        sync_block();
        if (first > begin) average(memory, turn_at(first - TOKENS));
        if (first >= end) return;
        start_low_rank(memory, turn_at(first + TOKENS));
        start_inputs(memory, turn_at(first));
        close_copy_batch();
        find_gates(weights, factor, turn_at(first));
    }
}
