// Joins the partial results of split attention, and gates them.
//
// Arguments  PARTIAL       f32 [T][HEADS][SPLITS][HEAD_WIDTH]: the weighted sum of values
//            PARTIAL_SUMS  f32 [T][HEADS][SPLITS][2]: the largest score, and the sum of weights
//            QUERIES       for the gates; see attended.cuh
//            OUTPUT        f16 [T][HEADS][HEAD_WIDTH], written
// Constants  HEADS, SPLITS, and those of attended.cuh
// Grid       x: 32 components of one head, y: token. 64 threads; eight lanes divide the splits of four components.
// Shared     None.
#include "attention/attended.cuh"

constexpr u32 HELD = divide_up(SPLITS, 8);

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_y(), item = (block_x() * THREADS + thread_index()) / 8;
    const u32 head = token * HEADS + item / (HEAD_WIDTH / 4), component = item % (HEAD_WIDTH / 4) * 4;
    Floats parts[HELD];
    Vector<float, 2> sums[HELD];
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        const u32 part = head * SPLITS + min_u32(8 * i + lane() % 8, SPLITS - 1);
        parts[i] = memory.load<float, 4>(PARTIAL, part * HEAD_WIDTH + component);
        sums[i] = memory.load<float, 2>(PARTIAL_SUMS, 2 * part);
    }
    const Floats gate = output_gate(memory, head, component);
    const u32 position = memory.row(token).position;
    if (token >= memory.control.tokens) return;
    const u32 used = min_u32(SPLITS, divide_up(attended_count(position), TILE_KEYS));
    float best = LOWEST, total = 0;
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        if (8 * i + lane() % 8 < used) best = max_f32(best, sums[i][0]);
    }
    best = max_lanes<8>(best);
    Floats output{};
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        if (8 * i + lane() % 8 < used) {
            const float rescale = exponential(sums[i][0] - best);
            total += rescale * sums[i][1];
            output = output + parts[i] * rescale;
        }
    }
    total = sum_lanes<8>(total);
    UNROLL for (u32 i = 0; i < 4; ++i) output[i] = sum_lanes<8>(output[i]) / total;
    if (lane() % 8 == 0) memory.store<u16>(OUTPUT, head * HEAD_WIDTH + component, to_halves(output * gate));
}
