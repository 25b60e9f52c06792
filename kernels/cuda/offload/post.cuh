// Chooses a window's experts, a warp for each token, and asks the host where each pick is to be computed. One block.
#include "routing.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 tokens = memory.control.tokens, pick = thread_index();
    for (u32 at = 8 * thread_index(); at < tokens * WIDTH; at += 8 * THREADS)
        memory.store<u16>(MAILBOX, INPUTS_AT / 2 + at, memory.load_halves(INPUT, at));
    if (pick < tokens * USED) memory.store<u32>(MAILBOX, ORDERS_AT / 4 + pick, 0u);
    if (pick == 0) memory.store<u32>(MAILBOX, DONE_AT / 4, 0u);
    if (warp() < tokens) store_choices(memory, warp(), choose_experts(memory, warp()));
    sync_block();
    if (pick < tokens * USED) {
        memory.store<u32>(MAILBOX, EXPERTS_AT / 4 + pick, memory.load<u32>(CHOSEN, pick));
        memory.store<float>(MAILBOX, WEIGHTS_AT / 4 + pick, memory.load<float>(EXPERT_WEIGHTS, pick));
    }
    sync_block();
    if (pick == 0) memory.signal_host(MAILBOX, DOORBELL_AT);
}
