// Causal attention for a prefill chunk. The rows of flash.cuh are each token's query heads that share a KV head, so a
// block reads the cache once for all of them. Sparse attention comes here for the tokens before position MASKED: they
// select so much that reading all and masking the rest is quicker than attend.cuh.
//
// Arguments  READY_QUERIES  f16 [T][HEADS][HEAD_WIDTH]
//            CACHE          see cache.cuh
//            QUERIES        f32 [T][HEADS][query, gate][HEAD_WIDTH], if GATED
//            OUTPUT         f16 [T][HEADS][HEAD_WIDTH], written
//   sparse   SELECTED       u32 [T][KEPT] blocks
//            scalar 0       the launch's first block of rows
// Constants  HEADS, GATED, BLOCK (positions in a block), KEPT, MASKED, and those of cache.cuh and flash.cuh
// Grid       x: KV head, y: BLOCK_ROWS rows, the last first, since those see the most keys.
// Shared     KEY_TILE, VALUE_TILE  see flash.cuh
//            MASKS                 u32 [MASK_TOKENS][MASK_WORDS]: a bit for each position that a token selects
#include "attention/cache.cuh"
#include "attention/flash.cuh"

constexpr u32 SHARING = HEADS / KV_HEADS;
constexpr u32 MASK_TOKENS = divide_up(BLOCK_ROWS, SHARING) + 1, MASK_WORDS = divide_up(MASKED, 32) | 1;
static_assert(!present(SELECTED) || (MASKS_BYTES >= MASK_TOKENS * MASK_WORDS * sizeof(u32) && 32 % BLOCK == 0));

// They are complete after the next barrier.
DEVICE void make_masks(Memory& memory, u32 first_token, u32 tokens, u32 first_position) {
    u32* masks = shared_at<u32>(MASKS_AT);
    for (u32 i = thread_index(); i < tokens * MASK_WORDS; i += THREADS) masks[i] = 0;
    sync_block();
    for (u32 i = thread_index(); i < tokens * (KEPT + 1); i += THREADS) {
        const u32 token = i / (KEPT + 1), rank = i % (KEPT + 1), complete = (first_position + token + 1) / BLOCK;
        // The incomplete block follows the selected ones.
        u32 block = complete;
        if (rank < min_u32(complete, KEPT)) {
            block = memory.load<u32>(SELECTED, (first_token + token) * KEPT + rank);
            if (!memory.guard(CACHE, block, complete)) continue;
        } else if (rank < KEPT || complete * BLOCK == MASKED) {
            continue;
        }
        shared_atomic_add(masks + token * MASK_WORDS + block * BLOCK / 32, (~0u >> (32 - BLOCK))
                                                                               << (block * BLOCK % 32));
    }
}

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const Row start = memory.row(0);
    const u32 kv_head = block_x(), first = (memory.scalar(0) + blocks_y() - 1 - block_y()) * BLOCK_ROWS;
    const u32 tokens = present(SELECTED) ? min_u32(start.count, MASKED - min_u32(MASKED, start.position)) : start.count;
    if (first >= tokens * SHARING) return;
    const u32 rows = min_u32(BLOCK_ROWS, tokens * SHARING - first), base = start.base();
    const auto own_token = [&](u32 row) { return (first + row) / SHARING - first / SHARING; };
    if constexpr (present(SELECTED)) {
        make_masks(memory, first / SHARING, own_token(rows - 1) + 1, start.position + first / SHARING);
    }

    // Over all tokens.
    const auto head_of = [&](u32 row) {
        return (first + row) / SHARING * HEADS + kv_head * SHARING + (first + row) % SHARING;
    };
    const auto visible = [&](u32 row) { return start.position + (first + row) / SHARING + 1; };
    const auto cached = [&](u32 which) {
        return [&, which](u32 position, u32 component) {
            CachePiece piece;
            piece.load(memory, {CACHE, row_offset(base + position, kv_head, which)}, component);
            return piece;
        };
    };
    flash_attention(
        rows, visible(rows - 1),
        [&](u32 row, u32 component) {
            return memory.load_halves(READY_QUERIES, head_of(row) * HEAD_WIDTH + component);
        },
        visible, cached(0), cached(1),
        [&](u32 row, u32 component, float a, float b) {
            if (GATED) {
                const auto gate = memory.load<float, 2>(QUERIES, (2 * head_of(row) + 1) * HEAD_WIDTH + component);
                a *= sigmoid(gate[0]);
                b *= sigmoid(gate[1]);
            }
            memory.store<u16>(OUTPUT, head_of(row) * HEAD_WIDTH + component, pack_half2(a, b));
        },
        [&](u32 row, u32 key) -> u32 {
            return present(SELECTED) ? shared_at<u8>(MASKS_AT)[4 * own_token(row) * MASK_WORDS + key / 8] : 255;
        });
}
