// Copies the inputs of the picks that the CPU computes in a prefill chunk to the host.
//
// Arguments  INPUT     f16 [T][WIDTH]
//            HANDOVER  see handed_pick.cuh; updated with f16 [pick][WIDTH] at byte INPUTS_AT
// Constants  WIDTH, INPUTS_AT, and those of handed_pick.cuh
// Grid       x: pick. 128 threads.
// Shared     None.
#include "offload/handed_pick.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 assignment = handed_pick(memory);
    if (assignment == NO_PICK) return;
    for (u32 column = 8 * thread_index(); column < WIDTH; column += 8 * THREADS) {
        memory.store<u16>(HANDOVER, INPUTS_AT / 2 + block_x() * WIDTH + column,
                          memory.load_halves(INPUT, assignment / USED * WIDTH + column));
    }
}
