// On a peer GPU: copies a request from host memory, so that the experts' GEMVs need not cross the link.
//
// Arguments  MAILBOX         pinned memory, with the next three at bytes ORDERS_AT, WEIGHTS_AT and INPUTS_AT
//            SLOTS           u32 [T][USED], written
//            EXPERT_WEIGHTS  f32 [T][USED], written
//            INPUT           f16 [T][WIDTH], written
//            DEVICE_CONTROL  Control, written. Argument 0 is the host's record here.
// Constants  USED, WIDTH, and the offsets
// Grid       One block, with at least a thread for each assignment.
// Shared     None.
#include "memory.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 tokens = memory.control.tokens, assignment = thread_index();
    if (assignment == 0) memory.store<u32>(DEVICE_CONTROL, 0, memory.control);
    if (assignment < tokens * USED) {
        memory.store<u32>(SLOTS, assignment, memory.load<u32>(MAILBOX, ORDERS_AT / 4 + assignment));
        memory.store<float>(EXPERT_WEIGHTS, assignment, memory.load<float>(MAILBOX, WEIGHTS_AT / 4 + assignment));
    }
    for (u32 at = 8 * thread_index(); at < tokens * WIDTH; at += 8 * THREADS) {
        memory.store<u16>(INPUT, at, memory.load_halves(MAILBOX, INPUTS_AT / 2 + at));
    }
}
