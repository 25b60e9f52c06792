// Reorders a prefill chunk's activations for warpgroup_gemm.cuh.
//
// Arguments  INPUT   f16 [T][COLUMNS]
//            OUTPUT  the same as interleaved_rows.cuh describes it, written
// Constants  COLUMNS (a multiple of 128), ROUNDS
// Grid       x: ROUNDS * THREADS / 16 steps of 128 columns, row after row. Half a warp takes a step.
// Shared     None.
#include "prefill/interleaved_rows.cuh"

static_assert(COLUMNS % 128 == 0);

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 steps = memory.control.tokens * (COLUMNS / 128), q = lane() % 16;
    const auto step_of = [](u32 round) { return (block_x() * ROUNDS + round) * (THREADS / 16) + thread_index() / 16; };
    Pairs halves[ROUNDS];
    UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
        const u64 first = 64ull * min_u32(step_of(round), steps - 1);
        halves[round] = interleaved(q, [&](u32 pair) { return memory.load<u32>(INPUT, first + pair); });
    }
    UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
        if (step_of(round) < steps) memory.store<Pairs>(OUTPUT, 16ull * step_of(round) + q, halves[round]);
    }
}
