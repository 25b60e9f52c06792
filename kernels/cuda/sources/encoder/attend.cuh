// Every patch attends to every patch.
//
// Arguments  READY     f16 [patch][query, key, value][HEADS][HEAD_WIDTH]
//            OUTPUT    f16 [patch][STRIDE], written: [HEADS][TRUE_WIDTH], and then zeros
//            scalar 0  the launch's first block of patches
// Constants  HEADS, TRUE_WIDTH, STRIDE, and those of patch.cuh and flash.cuh
// Grid       x: head, y: BLOCK_ROWS patches
// Shared     KEY_TILE, VALUE_TILE  see flash.cuh
#include "attention/flash.cuh"
#include "encoder/patch.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_x(), first = (memory.scalar(0) + block_y()) * BLOCK_ROWS;
    const u32 count = memory.control.tokens * PATCHES;
    if (first >= count) return;
    const u32 rows = min_u32(BLOCK_ROWS, count - first);
    const auto load = [&](u32 part, u32 patch, u32 component) {
        return memory.load_halves(READY, ((3 * patch + part) * HEADS + head) * HEAD_WIDTH + component);
    };
    flash_attention(
        rows, count, [&](u32 row, u32 component) { return load(0, first + row, component); },
        [&](u32) { return count; }, [&](u32 patch, u32 component) { return HalfChunk{load(1, patch, component)}; },
        [&](u32 patch, u32 component) { return HalfChunk{load(2, patch, component)}; },
        [&](u32 row, u32 component, float a, float b) {
            if (component >= TRUE_WIDTH) return;
            memory.store<u16>(OUTPUT, (first + row) * STRIDE + head * TRUE_WIDTH + component, pack_half2(a, b));
        });
    for (u32 row = warp(); STRIDE > HEADS * TRUE_WIDTH && head == 0 && row < rows; row += WARPS) {
        const u32 column = HEADS * TRUE_WIDTH + lane();
        if (column < STRIDE) memory.store_half(OUTPUT, (first + row) * STRIDE + column, 0);
    }
}
