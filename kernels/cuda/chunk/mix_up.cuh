// A hyper-connection's gates for a chunk. A block has the same SPAN values of every stream, and averages them.
#include "chunk/panel.cuh"

constexpr u32 PARTS = WARPS / STREAMS, SPAN = 32 * PARTS, GATES_ROW = 32 * WARPS + 8;

ENTRY {
    Memory memory(parameters);
    start_codebooks<Up>();
    memory.wait();
    const u32 first = block_y() * TOKENS, count = smaller(TOKENS, memory.control.tokens - first), start = block_x() * SPAN;
    const u32 tile = (warp() / PARTS * WIDTH + start) / 16 + warp() % PARTS * 2;
    const float factor = factor_of<Up>(memory, {UP});
    Activations<Up::COLUMNS> activations(memory, LOW_RANK, count, [&](u32 token) { return first + token; });
    for (u32 i = thread_index(); i < count * STREAMS; i += THREADS)
        memory.prefetch(NORMALISED, 2 * ((first * STREAMS + i) * WIDTH + start), 2 * smaller(SPAN, WIDTH - start));
    Sums sums;
    multiply_panel<Up, Up>(sums, activations, {memory, {UP}, tile}, {memory, {UP}, tile + 1}, false);

    sync_block();
    u16* gates = shared_at<u16>(STAGES_AT);
    each_token(sums, count, [&](u32 token, auto lower, auto upper) {
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const auto values = i ? upper : lower;
            *(u32*)(gates + token * GATES_ROW + row_in(2 * warp() + i)) = make_pair(sigmoid(values[0] * factor), sigmoid(values[1] * factor));
        }
    });
    sync_block();
    UNROLL for (u32 round = 0; round < divide_up(TOKENS * SPAN / 8, THREADS); ++round) {
        const u32 item = round * THREADS + thread_index(), token = item / (SPAN / 8), offset = item % (SPAN / 8) * 8;
        if (token >= count || start + offset >= WIDTH) continue;
        Floats totals[2] = {};
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
            const Pairs z = memory.load_halves(NORMALISED, ((first + token) * STREAMS + stream) * WIDTH + start + offset);
            const Pairs gate = *(const Pairs*)(gates + token * GATES_ROW + stream * SPAN + offset);
            UNROLL for (u32 i = 0; i < 2; ++i) totals[i] = totals[i] + to_floats(z[2 * i], z[2 * i + 1]) * to_floats(gate[2 * i], gate[2 * i + 1]);
        }
        const FourHalves low = to_halves(totals[0] * (1.0f / STREAMS)), high = to_halves(totals[1] * (1.0f / STREAMS));
        memory.store<u16>(OUTPUT, (first + token) * WIDTH + start + offset, Pairs{low[0], low[1], high[0], high[1]});
    }
}
