// If any of a token's assignments was computed elsewhere, waits for the host's sum of those and adds it to the
// residual.
//
// Arguments  MAILBOX         pinned memory, with a u32 flag at byte DONE_AT, and f32 [T][WIDTH] at SUMS_AT
//            SLOTS           u32 [T][USED]: ~0 for such an assignment
//            RESIDUAL        f32 [T][STREAMS][WIDTH], updated
//            STREAM_WEIGHTS  f32 [T][STREAMS], optional: with UPDATE_SCALE, the sum's factor for each stream
// Constants  USED, STREAMS, WIDTH, UPDATE_SCALE, DONE_AT, SUMS_AT
// Grid       x: four columns for each thread, y: token. Few blocks wait, for the reason in receive.cuh.
// Shared     None.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_y(), column = 4 * (block_x() * THREADS + thread_index());
    if (token >= memory.control.tokens) return;
    if (!ballot(lane() < USED && memory.load<u32>(SLOTS, token * USED + lane()) == ~0u)) return;
    Floats before[STREAMS];
    float weights[STREAMS];
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        before[stream] =
            memory.load<float, 4>(RESIDUAL, (token * STREAMS + stream) * WIDTH + min_u32(column, WIDTH - 4));
        weights[stream] = present(STREAM_WEIGHTS) ? memory.load<float>(STREAM_WEIGHTS, token * STREAMS + stream) : 1;
    }
    if (thread_index() == 0) memory.await_host(MAILBOX, DONE_AT);
    sync_block();
    if (column >= WIDTH) return;
    const Floats sum = memory.load<float, 4>(MAILBOX, SUMS_AT / 4 + token * WIDTH + column);
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        memory.store<float>(RESIDUAL, (token * STREAMS + stream) * WIDTH + column,
                            before[stream] + sum * (UPDATE_SCALE * weights[stream]));
    }
}
