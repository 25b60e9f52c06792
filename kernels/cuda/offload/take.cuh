// On a peer GPU: brings a request over from the host's memory, so that the products need not cross the link. One block.
#include "memory.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 tokens = memory.control.tokens, pick = thread_index();
    if (pick == 0) memory.store<u32>(DEVICE_CONTROL, 0, memory.control);
    if (pick < tokens * USED) {
        memory.store<u32>(SLOTS, pick, memory.load<u32>(MAILBOX, ORDERS_AT / 4 + pick));
        memory.store<float>(EXPERT_WEIGHTS, pick, memory.load<float>(MAILBOX, WEIGHTS_AT / 4 + pick));
    }
    for (u32 at = 8 * thread_index(); at < tokens * WIDTH; at += 8 * THREADS)
        memory.store<u16>(INPUT, at, memory.load_halves(MAILBOX, INPUTS_AT / 2 + at));
}
