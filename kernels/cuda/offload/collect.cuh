// Waits for the host's sum of the picks that it kept, if it kept any of this token (y), and adds that to the residual.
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
        before[stream] = memory.load<float, 4>(RESIDUAL, (token * STREAMS + stream) * WIDTH + smaller(column, WIDTH - 4));
        weights[stream] = present(STREAM_WEIGHTS) ? memory.load<float>(STREAM_WEIGHTS, token * STREAMS + stream) : 1;
    }
    if (thread_index() == 0) memory.await_host(MAILBOX, DONE_AT);
    sync_block();
    if (column >= WIDTH) return;
    const Floats sum = memory.load<float, 4>(MAILBOX, SUMS_AT / 4 + token * WIDTH + column);
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream)
        memory.store<float>(RESIDUAL, (token * STREAMS + stream) * WIDTH + column, before[stream] + sum * (UPDATE_SCALE * weights[stream]));
}
