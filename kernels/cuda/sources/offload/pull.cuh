// Waits for the host's order for each assignment, and copies the experts that are to be pulled from host memory into
// their slots of the expert cache. Every block reads all the orders, and takes a share of each expert.
//
// Arguments  MAILBOX     pinned memory, with u32 [T][USED] orders at byte ORDERS_AT
//            CHOSEN      u32 [T][USED]: experts
//            HOST_BLOBS  u8 [expert][EXPERT_BYTES], pinned
//            BLOBS       u8 [slot][EXPERT_BYTES], updated
//            SLOTS       u32 [T][USED], written: the slot, or ~0 if this GPU does not compute the assignment
// Constants  USED, EXPERT_BYTES, ORDERS_AT, and an order's bits: ORDER_USE if the expert is in its slot, ORDER_PULL if
//            it is to be copied there, and the mask ORDER_SLOT
// Grid       x: a grid-stride loop over an expert's bytes. The block has at least a thread for each assignment.
// Shared     COUNT       u32: how many pulls there are
//            PULLS       u32 [THREADS][expert, slot]
#include "math.cuh"

// The link is slow to answer, so each thread keeps this many loads under way.
constexpr u32 AHEAD = 4, PIECES = EXPERT_BYTES / 16;

static_assert(COUNT_BYTES >= sizeof(u32));
static_assert(PULLS_BYTES >= THREADS * sizeof(Vector<u32, 2>));

ENTRY {
    Memory memory(parameters);
    u32* count = shared_at<u32>(COUNT_AT);
    auto* pulls = shared_at<Vector<u32, 2>>(PULLS_AT);
    if (thread_index() == 0) *count = 0;
    sync_block();
    memory.wait();
    const u32 assignment = thread_index();
    if (assignment < memory.control.tokens * USED) {
        const u32 expert = memory.load<u32>(CHOSEN, assignment);
        const u32 order = memory.await_host(MAILBOX, ORDERS_AT + 4 * assignment), slot = order & ORDER_SLOT;
        const bool here =
            (order & (ORDER_USE | ORDER_PULL)) && memory.guard(BLOBS, slot, memory.fixed_bytes(BLOBS) / EXPERT_BYTES);
        if (block_x() == 0) memory.store<u32>(SLOTS, assignment, here ? slot : ~0u);
        if (here && (order & ORDER_PULL) &&
            memory.guard(HOST_BLOBS, expert, memory.fixed_bytes(HOST_BLOBS) / EXPERT_BYTES)) {
            pulls[shared_atomic_add(count, 1)] = {expert, slot};
        }
    }
    sync_block();
    // Blocks may list the pulls in different orders, so each takes the same pieces of every expert.
    const u32 stride = blocks_x() * THREADS;
    for (u32 pull = 0; pull < *count; ++pull) {
        const u64 from = (u64)pulls[pull][0] * PIECES, to = (u64)pulls[pull][1] * PIECES;
        for (u32 first = block_x() * THREADS + thread_index(); first < PIECES; first += AHEAD * stride) {
            Pairs pieces[AHEAD];
            UNROLL for (u32 i = 0; i < AHEAD; ++i) {
                if (first + i * stride < PIECES) {
                    pieces[i] = memory.load_as<Pairs>(HOST_BLOBS, 16 * (from + first + i * stride));
                }
            }
            UNROLL for (u32 i = 0; i < AHEAD; ++i) {
                if (first + i * stride < PIECES) memory.store<Pairs>(BLOBS, to + first + i * stride, pieces[i]);
            }
        }
    }
}
