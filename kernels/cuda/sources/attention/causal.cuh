// Dense causal attention for a prefill chunk. The rows of flash.cuh are each token's query heads that share a KV head,
// so a block reads the cache once for all of them.
//
// Arguments  READY_QUERIES  f16 [T][HEADS][HEAD_WIDTH]
//            CACHE          see cache.cuh
//            QUERIES        f32 [T][HEADS][query, gate][HEAD_WIDTH], if GATED
//            OUTPUT         f16 [T][HEADS][HEAD_WIDTH], written
//            scalar 0       the launch's first block of rows
// Constants  HEADS, GATED, and those of cache.cuh and flash.cuh
// Grid       x: KV head, y: BLOCK_ROWS rows, the last first, since those see the most keys.
// Shared     KEY_TILE, VALUE_TILE  see flash.cuh
#include "attention/cache.cuh"
#include "attention/flash.cuh"

constexpr u32 SHARING = HEADS / KV_HEADS;

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const Row start = memory.row(0);
    const u32 kv_head = block_x(), first = (memory.scalar(0) + blocks_y() - 1 - block_y()) * BLOCK_ROWS;
    if (first >= start.count * SHARING) return;
    const u32 rows = min_u32(BLOCK_ROWS, start.count * SHARING - first), base = start.base();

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
        });
}
