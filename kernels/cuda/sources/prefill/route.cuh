// Routes each token to its experts. Decode steps of several tokens use it too.
//
// Arguments  ROUTER_LOGITS, CHOSEN, EXPERT_WEIGHTS: see routing.cuh
// Constants  Those of routing.cuh
// Grid       x: two tokens. 64 threads, a warp for each token.
// Shared     ROUTING  see routing.cuh
#include "routing.cuh"

static_assert(ROUTING_WARPS >= WARPS);

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_x() * WARPS + warp();
    if (token < memory.control.tokens) store_choices(memory, token, choose_experts(memory, token));
}
