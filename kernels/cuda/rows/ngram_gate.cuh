// Adds the gated n-gram value to one stream of one token, and leaves it normalised for the convolution.
#include "rows/row.cuh"

ENTRY {
    Memory memory(parameters);
    const u32 stream = block_x() % STREAMS;
    const Row key_gain = Row::of(memory, KEY_GAIN, stream), query_gain = Row::of(memory, QUERY_GAIN, stream);
    const Row convolution_gain = Row::of(memory, CONVOLUTION_GAIN, stream);
    memory.wait();
    Row x = Row::of(memory, RESIDUAL, block_x()), value = Row::of(memory, VALUE, block_x() / STREAMS);
    const Row key = Row::of(memory, KEYS, block_x()).normalised(key_gain, EPSILON);
    const float score = key.dot_with(x.normalised(query_gain, EPSILON)) * inverse_root(WIDTH);
    const float root = square_root(maximum(magnitude(score), 1e-6f));
    const float gate = sigmoid(score > 0 ? root : score < 0 ? -root : score);
    value.each([&](Floats& values, u32) { values = values * gate; });
    x.add(value);
    x.store(memory, RESIDUAL, block_x());
    value.normalised(convolution_gain, EPSILON).store(memory, NORMALISED, block_x());
}
