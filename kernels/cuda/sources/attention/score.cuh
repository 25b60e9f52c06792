// The indexer's score of every complete block, for a batch of tokens: the sum over heads of max(0, <query, block key>).
// A warp holds the queries of 8 tokens and walks over tiles of 16 block keys. TOKEN_WARPS warps with different tokens
// walk together, and share the keys in the L1 cache.
//
// Arguments  READY_INDEX_QUERIES  f16 [T][INDEX_HEADS][INDEX_WIDTH]
//            BLOCK_KEYS           f16 [block][INDEX_WIDTH]
//            SCORES               f32 [token in the batch][SCORE_STRIDE], written
//            scalar 0             the batch's first token
// Constants  The sizes above, TOKEN_WARPS, BLOCK (positions in a block), KEPT (up to so many blocks need no scores)
// Grid       x: a share of the tiles, y: 8 TOKEN_WARPS tokens, z: row. 256 threads. The blocks at a sequence's first
//            row score its tokens, and the others end at once.
// Shared     None.
#include "tensor_cores.cuh"

constexpr u32 PIECES = INDEX_WIDTH / 32, KEY_WARPS = WARPS / TOKEN_WARPS;

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 g = MMA_GROUP, t = MMA_THREAD;
    const Row own = memory.row(block_z());
    if (block_z() >= memory.control.tokens || own.first != block_z()) return;
    // The sequence's rows end here.
    const u32 tokens = own.first + own.count, first_block = own.base() / BLOCK;
    const u32 first_row = own.first + 8 * (block_y() * TOKEN_WARPS + warp() % TOKEN_WARPS);
    const u32 first_token = memory.scalar(0) + first_row;
    const u32 blocks = (own.position + min_u32(first_token + 8, tokens) - own.first) / BLOCK;
    const u32 start = 16 * (block_x() * KEY_WARPS + warp() / TOKEN_WARPS), stride = 16 * blocks_x() * KEY_WARPS;
    if (first_token >= tokens || blocks <= KEPT || start >= blocks) return;
    Pairs queries[INDEX_HEADS][PIECES], next[2][PIECES];
    const auto load_keys = [&](u32 first) {
        UNROLL for (u32 i = 0; i < 2 * PIECES; ++i) {
            const u32 block = first_block + min_u32(first + 2 * g + i / PIECES, blocks - 1);
            next[i / PIECES][i % PIECES] =
                memory.load_halves(BLOCK_KEYS, (u64)block * INDEX_WIDTH + 32 * (i % PIECES) + 8 * t);
        }
    };
    load_keys(start);
    UNROLL for (u32 i = 0; i < INDEX_HEADS * PIECES; ++i) {
        queries[i / PIECES][i % PIECES] = memory.load_halves(
            READY_INDEX_QUERIES, min_u32(first_token + g, tokens - 1) * INDEX_HEADS * INDEX_WIDTH + 32 * i + 8 * t);
    }
    for (u32 first = start; first < blocks; first += stride) {
        // Fragment rows g and g + 8 are blocks 2 g and 2 g + 1 of the tile, and columns are tokens.
        u32 a[2 * PIECES][4];
        UNROLL for (u32 i = 0; i < 8 * PIECES; ++i) a[i / 4][i % 4] = next[i % 2][i / 8][i / 2 % 4];
        if (first + stride < blocks) load_keys(first + stride);
        float scores[4] = {};
        UNROLL for (u32 head = 0; head < INDEX_HEADS; ++head) {
            float c[4] = {};
            UNROLL for (u32 i = 0; i < 2 * PIECES; ++i) {
                multiply_accumulate(c, a[i], queries[head][i / 2][i % 2 * 2], queries[head][i / 2][i % 2 * 2 + 1]);
            }
            UNROLL for (u32 i = 0; i < 4; ++i) scores[i] += max_f32(c[i], 0);
        }
        UNROLL for (u32 i = 0; i < 2; ++i) {
            if (first_token + 2 * t + i < tokens) {
                memory.store<float>(SCORES, (first_row + 2 * t + i) * SCORE_STRIDE + first + 2 * g,
                                    Vector<float, 2>{scores[i], scores[2 + i]});
            }
        }
    }
}
