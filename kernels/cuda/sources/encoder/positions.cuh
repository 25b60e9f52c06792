// Adds to each patch the position table, stretched over the image and read bilinearly.
//
// Arguments  TABLE     f32 [SIDE][SIDE][WIDTH]
//            RESIDUAL  f32 [patch][WIDTH], updated
// Constants  SIDE, WIDTH, and those of patch.cuh
// Grid       x: patch
#include "encoder/patch.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const auto own = place_of(memory, block_x()), last = place_of(memory, memory.control.tokens * PATCHES - 1);
    u32 before[2], after[2];
    float share[2];
    UNROLL for (u32 axis = 0; axis < 2; ++axis) {
        const float at = float(own[axis]) * (SIDE - 1) / float(max_u32(last[axis], 1));
        before[axis] = min_u32(u32(at), SIDE - 1);
        after[axis] = min_u32(before[axis] + 1, SIDE - 1);
        share[axis] = at - float(before[axis]);
    }
    for (u32 column = 4 * thread_index(); column < WIDTH; column += 4 * THREADS) {
        Floats sum = memory.load<float, 4>(RESIDUAL, block_x() * WIDTH + column);
        UNROLL for (u32 corner = 0; corner < 4; ++corner) {
            const bool down = corner / 2, across = corner % 2;
            const u32 point = (down ? after[0] : before[0]) * SIDE + (across ? after[1] : before[1]);
            const float weight = (down ? share[0] : 1 - share[0]) * (across ? share[1] : 1 - share[1]);
            sum = sum + memory.load<float, 4>(TABLE, point * WIDTH + column) * weight;
        }
        memory.store<float>(RESIDUAL, block_x() * WIDTH + column, sum);
    }
}
