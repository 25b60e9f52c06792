// RMSNorm and output gate for a prefill chunk's heads. It also clears the pending updates, which the scan has
// committed.
//
// Arguments  RESULTS      f32 [T][VALUE_HEADS][HEAD_WIDTH], from delta_scan.cuh
//            GATE         f32 of that shape, before its sigmoid, or its SiLU if SILU_GATE
//            NORM_WEIGHT  f32 [HEAD_WIDTH]
//            OUTPUT       f16 [T][VALUE_HEADS][HEAD_WIDTH], written
//            PENDING      updated; see delta_pending.cuh
// Constants  VALUE_HEADS, HEAD_WIDTH, EPSILON, SILU_GATE
// Grid       x: 32 heads, counted over all tokens. 256 threads, eight for each head.
// Shared     None.
#include "delta_pending.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    constexpr u32 QUADS = HEAD_WIDTH / 32;
    const u32 heads = memory.control.tokens * VALUE_HEADS, wanted = (block_x() * THREADS + thread_index()) / 8;
    const u32 head = min_u32(wanted, heads - 1), own = 4 * (lane() % 8);
    Floats results[QUADS], gates[QUADS];
    float square = 0;
    UNROLL for (u32 quad = 0; quad < QUADS; ++quad) {
        results[quad] = memory.load<float, 4>(RESULTS, head * HEAD_WIDTH + 32 * quad + own);
        gates[quad] = memory.load<float, 4>(GATE, head * HEAD_WIDTH + 32 * quad + own);
        square += dot(results[quad], results[quad]);
    }
    const float norm = inverse_root(sum_lanes<8>(square) * (1.0f / HEAD_WIDTH) + EPSILON);
    if (wanted >= heads) return;
    UNROLL for (u32 quad = 0; quad < QUADS; ++quad) {
        Floats values = results[quad] * memory.load<float, 4>(NORM_WEIGHT, 32 * quad + own) * norm;
        UNROLL for (u32 i = 0; i < 4; ++i) values[i] *= SILU_GATE ? silu(gates[quad][i]) : sigmoid(gates[quad][i]);
        memory.store<u16>(OUTPUT, head * HEAD_WIDTH + 32 * quad + own, to_halves(values));
    }
    if (head < VALUE_HEADS && own == 0) {
        const Row row = memory.row(0);
        memory.store<u32>(PENDING, state_head(row, head) * PENDING_WORDS, Vector<u32, 2>{row.position + row.count, 0});
    }
}
