// Normalises and gates a chunk's heads, eight lanes each, and empties the journal, which the scan has settled.
#include "delta_journal.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    constexpr u32 QUADS = HEAD_WIDTH / 32;
    const u32 heads = memory.control.tokens * VALUE_HEADS, wanted = (block_x() * THREADS + thread_index()) / 8;
    const u32 head = smaller(wanted, heads - 1), own = 4 * (lane() % 8);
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
        Floats values = results[quad] * memory.load<float, 4>(GAIN, 32 * quad + own) * norm;
        UNROLL for (u32 i = 0; i < 4; ++i) values[i] *= sigmoid(gates[quad][i]);
        memory.store<u16>(OUTPUT, head * HEAD_WIDTH + 32 * quad + own, to_halves(values));
    }
    if (head < VALUE_HEADS && own == 0)
        memory.store<u32>(JOURNAL, head * JOURNAL_WORDS, Vector<u32, 2>{memory.control.position + memory.control.tokens, 0});
}
