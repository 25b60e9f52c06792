// Keeps the best blocks of the tokens from scalar 0 on, a block of threads each.
#include "selection.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = memory.scalar(0) + block_x(), blocks = (memory.control.position + token + 1) / BLOCK;
    if (token >= memory.control.tokens) return;
    if (blocks <= KEPT) {
        for (u32 i = thread_index(); i < KEPT; i += THREADS) memory.store<u32>(SELECTED, token * KEPT + i, i < blocks ? i : ~0u);
        return;
    }
    select_largest<SCORE_STRIDE>(blocks, KEPT, [&](u32 first) {
        // Scores are never negative, so their bits order as they do; without the sign there is a finer first digit.
        auto bits = memory.load<u32, 4>(SCORES, block_x() * SCORE_STRIDE + first);
        UNROLL for (u32 i = 0; i < 4; ++i) bits[i] <<= 1;
        return bits;
    }, [&](u32 rank, u32 block) { memory.store<u32>(SELECTED, token * KEPT + rank, block); });
}
