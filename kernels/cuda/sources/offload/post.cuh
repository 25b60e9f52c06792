// Routes a decode step's tokens, and asks the host where each assignment is to be computed. receive.cuh gets the
// answer.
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
//   optional NEXT_LOGITS  f32 [T][EXPERTS]: the next layer's router on this layer's input
//            PREDICTED    u32 [T][USED] in pinned memory, written: the best of those
// Constants  WIDTH, TOKENS (the most in a step), the offsets, and those of routing.cuh
// Grid       One block, with at least a thread for each assignment. A warp routes each token, and another predicts.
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
    if (const u32 token = warp() - TOKENS; present(PREDICTED) && token < tokens) {
        const u32 expert = choose_experts(memory, token, NEXT_LOGITS).expert;
        if (lane() < USED) memory.store<u32>(PREDICTED, token * USED + lane(), expert);
    }
    sync_block();
    if (assignment < tokens * USED) {
        memory.store<u32>(MAILBOX, EXPERTS_AT / 4 + assignment, memory.load<u32>(CHOSEN, assignment));
        memory.store<float>(MAILBOX, WEIGHTS_AT / 4 + assignment, memory.load<float>(EXPERT_WEIGHTS, assignment));
    }
    sync_block();
    if (assignment == 0) memory.signal_host(MAILBOX, DOORBELL_AT);
}
