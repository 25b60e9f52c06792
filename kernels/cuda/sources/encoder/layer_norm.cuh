// LayerNorm of each patch.
//
// Arguments  INPUT         f32 [patch][WIDTH]
//            WEIGHT, BIAS  f32 [WIDTH]
//            OUTPUT        f16 [patch][STRIDE], written, with zeros past WIDTH
// Constants  WIDTH, STRIDE, EPSILON
// Grid       x: patch. The block holds one ResidualRow.
// Shared     ROOM          see row.cuh
#include "rows/row.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    ResidualRow row = ResidualRow::of(memory, INPUT, block_x());
    float sum = 0;
    row.each([&](Floats& values, u32) { sum += dot(values, {1, 1, 1, 1}); });
    const float mean = sum_block(sum, shared_at<float>(ROOM_AT)) * (1.0f / WIDTH);
    row.each([&](Floats& values, u32) { values = values + Floats{-mean, -mean, -mean, -mean}; });
    row = row.rms_norm(ResidualRow::of(memory, WEIGHT, 0), EPSILON);
    row.add(ResidualRow::of(memory, BIAS, 0));
    row.each(
        [&](Floats& values, u32 column) { memory.store<u16>(OUTPUT, block_x() * STRIDE + column, to_halves(values)); });
    for (u32 column = WIDTH + thread_index(); column < STRIDE; column += THREADS) {
        memory.store_half(OUTPUT, block_x() * STRIDE + column, 0);
    }
}
