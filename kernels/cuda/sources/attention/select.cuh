// Keeps the KEPT complete blocks with the best scores, for each token of a batch. They count from its sequence's start.
//
// Arguments  SCORES     f32 [token in the batch][SCORE_STRIDE]
//            SELECTED   u32 [T][KEPT], written: ascending, and filled up with ~0
//            scalar 0   the batch's first token
// Constants  KEPT, SCORE_STRIDE, BLOCK (positions in a block)
// Grid       x: token in the batch. 1024 threads in decode, and 512 in prefill.
// Shared     SELECTION  see selection.cuh
#include "selection.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = memory.scalar(0) + block_x(), blocks = (memory.row(token).position + 1) / BLOCK;
    if (token >= memory.control.tokens) return;
    if (blocks <= KEPT) {
        for (u32 i = thread_index(); i < KEPT; i += THREADS) {
            memory.store<u32>(SELECTED, token * KEPT + i, i < blocks ? i : ~0u);
        }
        return;
    }
    select_largest<SCORE_STRIDE>(
        blocks, KEPT,
        [&](u32 first) {
            // Scores are never negative, so their bits order as they do; without the sign there is a finer first digit.
            auto bits = memory.load<u32, 4>(SCORES, block_x() * SCORE_STRIDE + first);
            UNROLL for (u32 i = 0; i < 4; ++i) bits[i] <<= 1;
            return bits;
        },
        [&](u32 rank, u32 block) { memory.store<u32>(SELECTED, token * KEPT + rank, block); });
}
