// Joins the partial results of attend. Eight lanes divide the splits of four components of one head.
#include "attention/span.cuh"

constexpr u32 HELD = divide_up(SPLITS, 8);

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_y(), item = (block_x() * THREADS + thread_index()) / 8;
    const u32 head = token * HEADS + item / (HEAD_WIDTH / 4), component = item % (HEAD_WIDTH / 4) * 4;
    Floats parts[HELD];
    Vector<float, 2> sums[HELD];
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        const u32 part = head * SPLITS + smaller(8 * i + lane() % 8, SPLITS - 1);
        parts[i] = memory.load<float, 4>(PARTIAL, part * HEAD_WIDTH + component);
        sums[i] = memory.load<float, 2>(PARTIAL_SUMS, 2 * part);
    }
    const Floats gate = output_gate(memory, head, component);
    if (token >= memory.control.tokens) return;
    const u32 used = smaller(SPLITS, divide_up(attended_count(memory.control.position + token), TILE_KEYS));
    float best = LOWEST, total = 0;
    UNROLL for (u32 i = 0; i < HELD; ++i)
        if (8 * i + lane() % 8 < used) best = maximum(best, sums[i][0]);
    best = max_lanes<8>(best);
    Floats output{};
    UNROLL for (u32 i = 0; i < HELD; ++i)
        if (8 * i + lane() % 8 < used) {
            const float fade = exponential(sums[i][0] - best);
            total += fade * sums[i][1];
            output = output + parts[i] * fade;
        }
    total = sum_lanes<8>(total);
    UNROLL for (u32 i = 0; i < 4; ++i) output[i] = sum_lanes<8>(output[i]) / total;
    if (lane() % 8 == 0) memory.store<u16>(OUTPUT, head * HEAD_WIDTH + component, to_halves(output * gate));
}
