// Rounds a prefill chunk's activations to int8, for the int8 GEMM.
//
// Arguments  INPUT   f16 [T][COLUMNS]
//            OUTPUT  [T] rows as int8_rows.cuh describes them, written
// Constants  COLUMNS, ROUNDS
// Grid       x: ROUNDS * THREADS / 16 steps of 128 columns, row after row. Half a warp takes a step.
// Shared     None.
#include "prefill/int8_rows.cuh"

constexpr u32 STEPS = divide_up(COLUMNS, 128);

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 steps = memory.control.tokens * STEPS;
    const auto step_of = [](u32 round) { return (block_x() * ROUNDS + round) * (THREADS / 16) + thread_index() / 16; };
    Pairs halves[ROUNDS];
    UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
        const u32 step = step_of(round), column = step % STEPS * 128 + lane() % 16 * 8;
        halves[round] =
            step < steps && column < COLUMNS ? memory.load_halves(INPUT, step / STEPS * COLUMNS + column) : Pairs{};
    }
    UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
        store_int8_step(memory, OUTPUT, step_of(round) * INT8_STEP_BYTES, halves[round], step_of(round) < steps);
    }
}
