// Adds a prefill chunk's dense and routed results to every stream of the residual.
//
// Arguments  RESIDUAL        f32 [T][STREAMS][WIDTH], updated
//   optional STREAM_WEIGHTS  f32 [T][STREAMS]: with UPDATE_SCALE, the results' factor for each stream
//            ROUTED          f16 [T][USED][WIDTH]: the experts' weighted results, divided by ROUTED_SCALE
//            DENSE           f32 [T][WIDTH]
//            DENSE_GATE      f32 [T], whose sigmoid weights DENSE
// Constants  STREAMS, WIDTH, USED, UPDATE_SCALE, ROUTED_SCALE
// Grid       x: 1024 values of [T][WIDTH]. 256 threads, with four values each.
// Shared     None.
#include "math.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 item = block_x() * THREADS + thread_index(), token = item / (WIDTH / 4), column = item % (WIDTH / 4) * 4;
    if (token >= memory.control.tokens) return;
    Floats before[STREAMS], result{};
    float weights[STREAMS];
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        before[stream] = memory.load<float, 4>(RESIDUAL, (token * STREAMS + stream) * WIDTH + column);
        weights[stream] = present(STREAM_WEIGHTS) ? memory.load<float>(STREAM_WEIGHTS, token * STREAMS + stream) : 1;
    }
    if constexpr (present(ROUTED)) {
        UNROLL for (u32 rank = 0; rank < USED; ++rank) {
            const auto halves = memory.load_as<FourHalves>(ROUTED, 2 * ((token * USED + rank) * WIDTH + column));
            result = result + to_floats(halves[0], halves[1]) * ROUTED_SCALE;
        }
    }
    if constexpr (present(DENSE)) {
        result = result + memory.load<float, 4>(DENSE, token * WIDTH + column) *
                              (present(DENSE_GATE) ? sigmoid(memory.load<float>(DENSE_GATE, token)) : 1);
    }
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        memory.store<float>(RESIDUAL, (token * STREAMS + stream) * WIDTH + column,
                            before[stream] + result * (UPDATE_SCALE * weights[stream]));
    }
}
