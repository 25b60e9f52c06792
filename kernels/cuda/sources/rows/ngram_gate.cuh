// Adds a token's n-gram value to each stream of the residual, gated by how well the stream matches its n-gram key.
// It also leaves the RMSNorm of the gated value, for ngram_convolve.cuh.
//
// Arguments  RESIDUAL    f32 [T][STREAMS][WIDTH], updated
//            KEYS        f32 [T][STREAMS][WIDTH]
//            VALUE       f32 [T][WIDTH]
//            KEY_NORM_WEIGHT, QUERY_NORM_WEIGHT, CONV_NORM_WEIGHT
//                        f32 [STREAMS][WIDTH], for the key, the residual and the gated value
//            NORMALISED  f32 [T][STREAMS][WIDTH], written
// Constants  STREAMS, WIDTH, EPSILON
// Grid       x: token and stream. The block holds one ResidualRow.
// Shared     ROOM        see row.cuh
#include "rows/row.cuh"

ENTRY {
    Memory memory(parameters);
    const u32 stream = block_x() % STREAMS;
    const ResidualRow key_norm_weight = ResidualRow::of(memory, KEY_NORM_WEIGHT, stream);
    const ResidualRow query_norm_weight = ResidualRow::of(memory, QUERY_NORM_WEIGHT, stream);
    const ResidualRow conv_norm_weight = ResidualRow::of(memory, CONV_NORM_WEIGHT, stream);
    memory.wait();
    ResidualRow x = ResidualRow::of(memory, RESIDUAL, block_x()),
                value = ResidualRow::of(memory, VALUE, block_x() / STREAMS);
    const ResidualRow key = ResidualRow::of(memory, KEYS, block_x()).rms_norm(key_norm_weight, EPSILON);
    const float score = key.dot_with(x.rms_norm(query_norm_weight, EPSILON)) * inverse_root(WIDTH);
    const float root = square_root(max_f32(magnitude(score), 1e-6f));
    const float gate = sigmoid(score > 0 ? root : (score < 0 ? -root : score));
    value.each([&](Floats& values, u32) { values = values * gate; });
    x.add(value);
    x.store(memory, RESIDUAL, block_x());
    value.rms_norm(conv_norm_weight, EPSILON).store(memory, NORMALISED, block_x());
}
