// Joins the partial results of split attention, and gates them.
//
// Arguments  PARTIAL       f32 [T][HEADS][SPLITS][HEAD_WIDTH]: the weighted sum of values
//            PARTIAL_SUMS  f32 [T][HEADS][SPLITS][2]: the largest score, and the sum of weights
//            QUERIES       for the gates; see attended.cuh
//            OUTPUT        f16 [T][HEADS][HEAD_WIDTH], written
// Constants  HEADS, SPLITS, and those of attended.cuh
// Grid       x: 32 components of one head, y: token. A warp for every 16 splits: eight lanes take the components of
// one. Shared     SHARES        Share [WARPS][8]: what each warp has joined
#include "attention/attended.cuh"

constexpr u32 AT_ONCE = THREADS / 8, HELD = divide_up(SPLITS, AT_ONCE);

// Four components, over some of the splits. `best` is their largest score, to which the weights are relative.
struct Share {
    Floats sum;
    float best, total;

    DEVICE void add(const Share& other) {
        const float rescale = exponential(other.best - best);
        sum = sum + other.sum * rescale;
        total += other.total * rescale;
    }
};

static_assert(SHARES_BYTES >= WARPS * 8 * sizeof(Share));

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_y(), head = token * HEADS + block_x() / (HEAD_WIDTH / 32);
    const u32 component = block_x() % (HEAD_WIDTH / 32) * 32 + lane() % 8 * 4;
    const auto split_of = [](u32 i) { return i * AT_ONCE + thread_index() / 8; };
    Share held[HELD];
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        const u32 part = head * SPLITS + min_u32(split_of(i), SPLITS - 1);
        const auto sums = memory.load<float, 2>(PARTIAL_SUMS, 2 * part);
        held[i] = {memory.load<float, 4>(PARTIAL, part * HEAD_WIDTH + component), sums[0], sums[1]};
    }
    const Floats gate = output_gate(memory, head, component);
    const u32 position = memory.row(token).position;
    if (token >= memory.control.tokens) return;
    const u32 used = min_u32(SPLITS, divide_up(attended_count(position), TILE_KEYS));

    Share own{{}, LOWEST, 0};
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        if (split_of(i) < used) own.best = max_f32(own.best, held[i].best);
    }
    UNROLL for (u32 mask = 8; mask < 32; mask *= 2) own.best = max_f32(own.best, shuffle_xor(own.best, mask));
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        if (split_of(i) < used) own.add(held[i]);
    }
    UNROLL for (u32 mask = 8; mask < 32; mask *= 2) {
        own.total += shuffle_xor(own.total, mask);
        UNROLL for (u32 i = 0; i < 4; ++i) own.sum[i] += shuffle_xor(own.sum[i], mask);
    }
    Share* shares = shared_at<Share>(SHARES_AT) + lane() % 8;
    if (lane() < 8) shares[8 * warp()] = own;
    sync_block();

    if (thread_index() >= 8) return;
    Share all{{}, LOWEST, 0};
    UNROLL for (u32 other = 0; other < WARPS; ++other) all.best = max_f32(all.best, shares[8 * other].best);
    UNROLL for (u32 other = 0; other < WARPS; ++other) all.add(shares[8 * other]);
    memory.store<u16>(OUTPUT, head * HEAD_WIDTH + component, to_halves(all.sum * (1 / all.total) * gate));
}
