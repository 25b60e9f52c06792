// The first half of a hyper-connection for a prefill chunk, in one pass over z, the RMSNorm of the residual.
//
// Arguments  NORMALISED      f16 [T][STREAMS * width]: z
//            DOWN            a matrix of type Down
//            LOW_RANK        f16 [T][its rows], written: silu(Down z / STREAMS)
//   optional INJECT          a matrix of type Inject, with a row for each stream
//            STREAM_WEIGHTS  f32 [T][STREAMS], written: 2 sigmoid(Inject z / STREAMS)
// Constants  STREAMS, and those of gemm.cuh
// Grid       x: 2 WARPS tiles of 16 rows, y: TOKENS tokens. 4 to 12 warps; the one after Down's last takes Inject.
// Shared     STAGES          see gemm.cuh
#include "prefill/gemm.cuh"

ENTRY {
    Memory memory(parameters);
    start_codebooks<Down, Inject>();
    memory.wait();
    const u32 first = block_y() * TOKENS;
    const u32 count = min_u32(TOKENS, memory.control.tokens - first);
    const u32 tile = 2 * (block_x() * WARPS + warp());
    auto activations = start_activations<Down::COLUMNS>(memory, NORMALISED, count, InOrder{first});
    Sums sums;
    if (present(INJECT) && tile == TILES_OF<Down>) {
        const float factor = factor_of<Inject>(memory, {INJECT}) / STREAMS;
        gemm<Inject, Inject>(sums, activations, {memory, {INJECT}, 0}, {memory, {INJECT}, 0}, false);
        each_token(sums, count, [&](u32 token, auto values, auto) {
            UNROLL for (u32 i = 0; i < 2; ++i) {
                if (row_in(0) + i < STREAMS) {
                    memory.store<float>(STREAM_WEIGHTS, (first + token) * STREAMS + row_in(0) + i,
                                        2 * sigmoid(values[i] * factor));
                }
            }
        });
        return;
    }
    const float factor = factor_of<Down>(memory, {DOWN}) / STREAMS;
    gemm<Down, Down>(sums, activations, {memory, {DOWN}, tile}, {memory, {DOWN}, tile + 1}, tile >= TILES_OF<Down>);
    if (tile >= TILES_OF<Down>) return;
    each_token(sums, count, [&](u32 token, auto lower, auto upper) {
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const auto values = i ? upper : lower;
            memory.store<u16>(LOW_RANK, (first + token) * Down::ROWS + row_in(tile + i),
                              pack_half2(silu(values[0] * factor), silu(values[1] * factor)));
        }
    });
}
