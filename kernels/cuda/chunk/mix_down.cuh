// A hyper-connection's low-rank values and stream weights, from one pass over a chunk's normalised residual.
#include "chunk/panel.cuh"

ENTRY {
    Memory memory(parameters);
    start_codebooks<Down, Inject>();
    memory.wait();
    const u32 first = block_y() * TOKENS, count = smaller(TOKENS, memory.control.tokens - first), tile = 2 * (block_x() * WARPS + warp());
    auto activations = start_activations<Down::COLUMNS>(memory, NORMALISED, count, InOrder{first});
    Sums sums;
    if (present(INJECT) && tile == TILES_OF<Down>) {
        const float factor = factor_of<Inject>(memory, {INJECT}) / STREAMS;
        multiply_panel<Inject, Inject>(sums, activations, {memory, {INJECT}, 0}, {memory, {INJECT}, 0}, false);
        each_token(sums, count, [&](u32 token, auto values, auto) {
            UNROLL for (u32 i = 0; i < 2; ++i)
                if (row_in(0) + i < STREAMS) memory.store<float>(STREAM_WEIGHTS, (first + token) * STREAMS + row_in(0) + i, 2 * sigmoid(values[i] * factor));
        });
        return;
    }
    const float factor = factor_of<Down>(memory, {DOWN}) / STREAMS;
    multiply_panel<Down, Down>(sums, activations, {memory, {DOWN}, tile}, {memory, {DOWN}, tile + 1}, tile >= TILES_OF<Down>);
    if (tile >= TILES_OF<Down>) return;
    each_token(sums, count, [&](u32 token, auto lower, auto upper) {
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const auto values = i ? upper : lower;
            memory.store<u16>(LOW_RANK, (first + token) * Down::ROWS + row_in(tile + i), make_pair(silu(values[0] * factor), silu(values[1] * factor)));
        }
    });
}
