// First pass of top-k logits: the largest logit of each segment of a row, and the sum of exponentials relative to it.
//
// Arguments  LOGITS        f32 [T][VOCABULARY]
//            MAXIMA, SUMS  f32 [T][SEGMENT_STRIDE], written
// Constants  VOCABULARY, SEGMENT (logits in one), SEGMENT_STRIDE (their number, padded)
// Grid       x: 32 segments, y: token. 256 threads, eight for each segment.
// Shared     None.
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
        best = max_f32(best, logits[i]);
    }
    best = max_lanes<8>(best);
    // The product with 0 turns any logit that is not finite into a sum that is not.
    UNROLL for (u32 i = 0; i < SEGMENT / 8; ++i) sum += exponential(logits[i] - best) + 0 * logits[i];
    sum = sum_lanes<8>(sum);
    if (lane() % 8 != 0 || segment >= SEGMENT_STRIDE) return;
    memory.store<float>(MAXIMA, token * SEGMENT_STRIDE + segment, best);
    memory.store<float>(SUMS, token * SEGMENT_STRIDE + segment, sum);
}
