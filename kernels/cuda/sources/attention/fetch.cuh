// Copies the blocks that page.cuh has listed from the KV cache, across the bus, into their pages.
//
// Arguments  FETCHES  u32: a count of up to MOST_FETCHES, an unused word, then pairs of a block and its page
//            CACHE    u8 [block][PAGE_BYTES], in host memory
//            POOL     u8 [PAGES][PAGE_BYTES], updated
// Constants  MOST_FETCHES, PAGES, PAGE_BYTES, BLOCK (positions in a block)
// Grid       x: a grid-stride loop over the pieces of all listed pages. 256 threads.
// Shared     None.
#include "math.cuh"

using Piece = Vector<u32, PAGE_BYTES % 16 ? 1 : 4>;
constexpr u32 PIECES = PAGE_BYTES / sizeof(Piece);

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 count = memory.load<u32>(FETCHES, 0);
    const u32 blocks = divide_up(memory.control.start + memory.control.tokens, BLOCK);
    if (!memory.guard(FETCHES, count, MOST_FETCHES + 1)) return;
    for (u32 item = block_x() * THREADS + thread_index(); item < count * PIECES; item += blocks_x() * THREADS) {
        const Vector<u32, 2> fetch = memory.load<u32, 2>(FETCHES, 2 + item / PIECES * 2);
        const u32 at = item % PIECES * sizeof(Piece);
        if (memory.guard(CACHE, fetch[0], blocks) && memory.guard(POOL, fetch[1], PAGES)) {
            memory.store<u8>(POOL, (u64)fetch[1] * PAGE_BYTES + at,
                             memory.load_as<Piece>(CACHE, (u64)fetch[0] * PAGE_BYTES + at));
        }
    }
}
