// The largest logit of each SEGMENT of a row, and the sum of exponentials relative to it. Eight lanes for each.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 segment = (block_x() * THREADS + thread_index()) / 8, token = block_y();
    if (token >= memory.control.tokens) return;
    float logits[SEGMENT / 8], best = LOWEST, sum = 0;
    UNROLL for (u32 i = 0; i < SEGMENT / 8; ++i) {
        const u32 id = segment * SEGMENT + 8 * i + lane() % 8;
        logits[i] = id < VOCABULARY ? memory.load<float>(LOGITS, token * VOCABULARY + id) : LOWEST;
        best = maximum(best, logits[i]);
    }
    best = max_lanes<8>(best);
    // The product with 0 turns any logit that is not finite into a sum that is not.
    UNROLL for (u32 i = 0; i < SEGMENT / 8; ++i) sum += exponential(logits[i] - best) + 0 * logits[i];
    sum = sum_lanes<8>(sum);
    if (lane() % 8 != 0 || segment >= SEGMENT_STRIDE) return;
    memory.store<float>(MAXIMA, token * SEGMENT_STRIDE + segment, best);
    memory.store<float>(SUMS, token * SEGMENT_STRIDE + segment, sum);
}
