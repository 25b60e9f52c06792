// Adds a prefill chunk's dense and routed results to every stream of the residual. If a hyper-connection comes next,
// this also takes its RMSNorm, which would otherwise read the whole residual again.
//
// Arguments  RESIDUAL        f32 [T][STREAMS][WIDTH], updated
//   optional STREAM_WEIGHTS  f32 [T][STREAMS]: with UPDATE_SCALE, the results' factor for each stream
//            ROUTED          f16 [T][USED][WIDTH]: the experts' weighted results, divided by ROUTED_SCALE
//            DENSE           f32 [T][WIDTH]
//            DENSE_GATE      f32 [T], whose sigmoid weights DENSE
//            NORM_WEIGHT     f32 [STREAMS][WIDTH]
//            NORMALISED      f16 [T][STREAMS][WIDTH], written
// Constants  STREAMS, WIDTH, USED, UPDATE_SCALE, ROUTED_SCALE, EPSILON
// Grid       x: token, the last first. The block holds a ResidualRow of each stream.
// Shared     ROOM            see row.cuh
#include "rows/row.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    // The results that were written last are still in L2.
    const u32 token = blocks_x() - 1 - block_x();
    ResidualRow streams[STREAMS], result;
    if constexpr (present(ROUTED)) {
        UNROLL for (u32 rank = 0; rank < USED; ++rank) {
            result.add(ResidualRow::of_halves(memory, ROUTED, token * USED + rank), ROUTED_SCALE);
        }
    }
    if constexpr (present(DENSE)) {
        result.add(ResidualRow::of(memory, DENSE, token),
                   present(DENSE_GATE) ? sigmoid(memory.load<float>(DENSE_GATE, token)) : 1);
    }
    float weights[STREAMS];
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        streams[stream] = ResidualRow::of(memory, RESIDUAL, token * STREAMS + stream);
        weights[stream] = present(STREAM_WEIGHTS) ? memory.load<float>(STREAM_WEIGHTS, token * STREAMS + stream) : 1;
    }
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        streams[stream].add(result, UPDATE_SCALE * weights[stream]);
        streams[stream].store(memory, RESIDUAL, token * STREAMS + stream);
    }
    if constexpr (present(NORMALISED)) {
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
            streams[stream]
                .rms_norm(ResidualRow::of(memory, NORM_WEIGHT, stream), EPSILON)
                .store_halves(memory, NORMALISED, token * STREAMS + stream);
        }
    }
}
