// Waits for the host's order for each assignment. Only one block does: reads of one line of host memory hold each other
// up, and everything else on the link with them.
//
// Arguments  MAILBOX  pinned memory, with u32 [T][USED] orders at byte ORDERS_AT
//            CHOSEN   u32 [T][USED]: experts
//            BLOBS    u8 [slot][EXPERT_BYTES], of which only the size is used
//            SLOTS    u32 [T][USED], written: the slot, or ~0 if this GPU does not compute the assignment
//            PULLS    u32 [T][USED], written: the expert to copy into that slot, or ~0
// Constants  USED, EXPERT_BYTES, ORDERS_AT, and an order's bits: ORDER_USE if the expert is in its slot, ORDER_PULL if
//            it is to be copied there, and the mask ORDER_SLOT
// Grid       One block, with at least a thread for each assignment.
// Shared     None.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 assignment = thread_index();
    if (assignment >= memory.control.tokens * USED) return;
    const u32 expert = memory.load<u32>(CHOSEN, assignment);
    const u32 order = memory.await_host(MAILBOX, ORDERS_AT + 4 * assignment), slot = order & ORDER_SLOT;
    const bool here =
        (order & (ORDER_USE | ORDER_PULL)) && memory.guard(BLOBS, slot, memory.fixed_bytes(BLOBS) / EXPERT_BYTES);
    memory.store<u32>(SLOTS, assignment, here ? slot : ~0u);
    memory.store<u32>(PULLS, assignment, here && (order & ORDER_PULL) ? expert : ~0u);
}
