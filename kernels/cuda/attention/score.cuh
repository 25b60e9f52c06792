// Scores every complete block for the tokens from scalar 0 on. A warp holds the queries of 8 tokens and walks over
// tiles of 16 block keys; TOKEN_WARPS warps with different tokens walk together, and share the keys in the L1 cache.
#include "tensor_cores.cuh"

constexpr u32 PIECES = INDEX_WIDTH / 32, KEY_WARPS = WARPS / TOKEN_WARPS;

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 g = lane() / 4, t = lane() % 4, tokens = memory.control.tokens;
    const u32 first_row = 8 * (block_y() * TOKEN_WARPS + warp() % TOKEN_WARPS), first_token = memory.scalar(0) + first_row;
    const u32 blocks = (memory.control.position + smaller(first_token + 8, tokens)) / BLOCK;
    const u32 start = 16 * (block_x() * KEY_WARPS + warp() / TOKEN_WARPS), stride = 16 * blocks_x() * KEY_WARPS;
    if (first_token >= tokens || blocks <= KEPT || start >= blocks) return;
    Pairs queries[INDEX_HEADS][PIECES], next[2][PIECES];
    const auto load_keys = [&](u32 first) {
        UNROLL for (u32 i = 0; i < 2 * PIECES; ++i)
            next[i / PIECES][i % PIECES] =
                memory.load_halves(BLOCK_KEYS, (u64)smaller(first + 2 * g + i / PIECES, blocks - 1) * INDEX_WIDTH + 32 * (i % PIECES) + 8 * t);
    };
    load_keys(start);
    UNROLL for (u32 i = 0; i < INDEX_HEADS * PIECES; ++i)
        queries[i / PIECES][i % PIECES] =
            memory.load_halves(READY_INDEX_QUERIES, smaller(first_token + g, tokens - 1) * INDEX_HEADS * INDEX_WIDTH + 32 * i + 8 * t);
    for (u32 first = start; first < blocks; first += stride) {
        u32 a[2 * PIECES][4];
        UNROLL for (u32 i = 0; i < 8 * PIECES; ++i) a[i / 4][i % 4] = next[i % 2][i / 8][i / 2 % 4];
        if (first + stride < blocks) load_keys(first + stride);
        float scores[4] = {};
        UNROLL for (u32 head = 0; head < INDEX_HEADS; ++head) {
            float c[4] = {};
            UNROLL for (u32 i = 0; i < 2 * PIECES; ++i) multiply_accumulate(c, a[i], queries[head][i / 2][i % 2 * 2], queries[head][i / 2][i % 2 * 2 + 1]);
            UNROLL for (u32 i = 0; i < 4; ++i) scores[i] += maximum(c[i], 0);
        }
        UNROLL for (u32 i = 0; i < 2; ++i)
            if (first_token + 2 * t + i < tokens)
                memory.store<float>(SCORES, (first_row + 2 * t + i) * SCORE_STRIDE + first + 2 * g, Vector<float, 2>{scores[i], scores[2 + i]});
    }
}
