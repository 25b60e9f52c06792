// Chooses a chunk's experts, a warp for each token.
#include "routing.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_x() * WARPS + warp();
    if (token < memory.control.tokens) store_choices(memory, token, choose_experts(memory, token));
}
