// Waits for the host's orders, leaves each pick's slot in SLOTS, and copies the experts that are to be pulled from the
// host's memory into their slots. Every block reads the orders, and takes a share of each expert.
#include "math.cuh"

// The link is slow to answer, so each thread keeps this many loads under way.
constexpr u32 AHEAD = 4, PIECES = EXPERT_BYTES / 16;

ENTRY {
    Memory memory(parameters);
    u32* count = shared_at<u32>(COUNT_AT);
    auto* pulls = shared_at<Vector<u32, 2>>(PULLS_AT);
    if (thread_index() == 0) *count = 0;
    sync_block();
    memory.wait();
    const u32 pick = thread_index();
    if (pick < memory.control.tokens * USED) {
        const u32 expert = memory.load<u32>(CHOSEN, pick);
        const u32 order = memory.await_host(MAILBOX, ORDERS_AT + 4 * pick), slot = order & ORDER_SLOT;
        const bool here = (order & (ORDER_USE | ORDER_PULL)) && memory.guard(BLOBS, slot, memory.fixed_bytes(BLOBS) / EXPERT_BYTES);
        if (block_x() == 0) memory.store<u32>(SLOTS, pick, here ? slot : ~0u);
        if (here && (order & ORDER_PULL) && memory.guard(HOST_BLOBS, expert, memory.fixed_bytes(HOST_BLOBS) / EXPERT_BYTES))
            pulls[shared_atomic_add(count, 1)] = {expert, slot};
    }
    sync_block();
    // Blocks may list the pulls in different orders, so each takes the same pieces of every expert.
    const u32 stride = blocks_x() * THREADS;
    for (u32 pull = 0; pull < *count; ++pull) {
        const u64 from = (u64)pulls[pull][0] * PIECES, to = (u64)pulls[pull][1] * PIECES;
        for (u32 first = block_x() * THREADS + thread_index(); first < PIECES; first += AHEAD * stride) {
            Pairs pieces[AHEAD];
            UNROLL for (u32 i = 0; i < AHEAD; ++i)
                if (first + i * stride < PIECES) pieces[i] = memory.load_as<Pairs>(HOST_BLOBS, 16 * (from + first + i * stride));
            UNROLL for (u32 i = 0; i < AHEAD; ++i)
                if (first + i * stride < PIECES) memory.store<Pairs>(BLOBS, to + first + i * stride, pieces[i]);
        }
    }
}
