// Routes a decode step's tokens, and asks the host where each assignment is to be computed. pull.cuh gets the answer.
//
// Arguments  INPUT    f16 [T][WIDTH]
//            MAILBOX  pinned memory, updated. At these byte offsets it has
//                       DOORBELL_AT  u32, set last
//                       DONE_AT      u32, cleared
//                       ORDERS_AT    u32 [T][USED], cleared
//                       EXPERTS_AT   u32 [T][USED], a copy of CHOSEN
//                       WEIGHTS_AT   f32 [T][USED], a copy of EXPERT_WEIGHTS
//                       INPUTS_AT    f16 [T][WIDTH], a copy of INPUT
//            ROUTER_LOGITS, CHOSEN, EXPERT_WEIGHTS: see routing.cuh
// Constants  WIDTH, the offsets, and those of routing.cuh
// Grid       One block, with at least a warp for each token and a thread for each assignment.
// Shared     ROUTING  see routing.cuh
#include "routing.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 tokens = memory.control.tokens, assignment = thread_index();
    for (u32 at = 8 * thread_index(); at < tokens * WIDTH; at += 8 * THREADS) {
        memory.store<u16>(MAILBOX, INPUTS_AT / 2 + at, memory.load_halves(INPUT, at));
    }
    if (assignment < tokens * USED) memory.store<u32>(MAILBOX, ORDERS_AT / 4 + assignment, 0u);
    if (assignment == 0) memory.store<u32>(MAILBOX, DONE_AT / 4, 0u);
    if (warp() < tokens) store_choices(memory, warp(), choose_experts(memory, warp()));
    sync_block();
    if (assignment < tokens * USED) {
        memory.store<u32>(MAILBOX, EXPERTS_AT / 4 + assignment, memory.load<u32>(CHOSEN, assignment));
        memory.store<float>(MAILBOX, WEIGHTS_AT / 4 + assignment, memory.load<float>(EXPERT_WEIGHTS, assignment));
    }
    sync_block();
    if (assignment == 0) memory.signal_host(MAILBOX, DOORBELL_AT);
}
