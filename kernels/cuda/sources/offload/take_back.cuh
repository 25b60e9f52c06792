// Weights the CPU's results for a prefill chunk, and puts them among the GPU's, for combine.cuh.
//
// Arguments  HANDOVER        see handed_pick.cuh, with f32 [pick][WIDTH] at byte RESULTS_AT
//            EXPERT_WEIGHTS  f32 [T][USED]
//            OUTPUT          f16 [T][USED][WIDTH], updated with SCALE times the weighted results
// Constants  WIDTH, RESULTS_AT, SCALE, and those of handed_pick.cuh
// Grid       x: pick. 128 threads.
// Shared     None.
#include "offload/handed_pick.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 assignment = handed_pick(memory);
    if (assignment == NO_PICK) return;
    const float factor = SCALE * memory.load<float>(EXPERT_WEIGHTS, assignment);
    for (u32 column = 4 * thread_index(); column < WIDTH; column += 4 * THREADS) {
        const Floats result = memory.load<float, 4>(HANDOVER, RESULTS_AT / 4 + block_x() * WIDTH + column);
        memory.store<u16>(OUTPUT, assignment * WIDTH + column, to_halves(result * factor));
    }
}
