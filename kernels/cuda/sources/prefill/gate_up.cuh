// SwiGLU for a prefill chunk: silu(gate input) * (up input), of a dense network, or with BATCHES of the routed experts.
//
// Arguments  INPUT       f16 [T][columns]
//   dense    WEIGHTS     a matrix of type Gate
//            UP_WEIGHTS  one of type Up
//            OUTPUT      f16 [T][rows], written
//   experts  WEIGHTS     u8 [expert][EXPERT_BYTES]: a matrix of type Gate, and at byte UP_AT one of type Up
//            OUTPUT      f16 [place in ORDER][rows], written
//            BATCHES, FIRST_BATCHES, ORDER, scalars 0 and 1: see batch.cuh
// Constants  UP_AT, and those of batch.cuh and gemm.cuh
//            INT8        a macro: the GEMM is int8_gemm.cuh, and INPUT and OUTPUT are as in int8_rows.cuh
//            WARPGROUPS  a macro: it is warpgroup_gemm.cuh, and they are as in interleaved_rows.cuh
// Grid       x: WARPS tiles of 16 rows, y: batch. 4 to 8 warps, each with one tile of both matrices.
// Shared     STAGES      see gemm.cuh
#include "prefill/batch.cuh"
#if INT8
#include "prefill/int8_gemm.cuh"
#elif WARPGROUPS
#include "prefill/interleaved_rows.cuh"
#include "prefill/warpgroup_gemm.cuh"
#else
#include "prefill/gemm.cuh"
#endif

#if INT8 || WARPGROUPS
// The block's 128 outputs are one step of each token's row. They meet in shared memory, to be scaled or reordered.
template <class Hidden> DEVICE void store_hidden(Memory& memory, const Batch& batch, const Sums& sums, Hidden hidden) {
    // Padded against bank conflicts.
    constexpr u32 ROW_PAIRS = 64 + 4;
    static_assert(WARPS == 8 && STAGES_BYTES >= TOKENS * ROW_PAIRS * sizeof(u32));
    u32* rows = shared_at<u32>(STAGES_AT);
    wait_for_copies<0>();
    sync_block();
    each_token(sums, batch.count, [&](u32 token, auto gates, auto ups) {
        rows[token * ROW_PAIRS + row_in(warp()) / 2] = hidden(gates, ups);
    });
    sync_block();
    for (u32 first = 2 * warp(); first < batch.count; first += 2 * WARPS) {
        const u32 token = first + lane() / 16, row = batch.first + token;
        const bool wanted = token < batch.count;
        const u32 *own = rows + token * ROW_PAIRS, offset = row * row_bytes(Gate::ROWS) + block_x() * STEP_BYTES;
#if INT8
        store_int8_step(memory, OUTPUT, offset, wanted ? ((const Pairs*)own)[lane() % 16] : Pairs{}, wanted);
#else
        const Pairs halves = interleaved(lane() % 16, [&](u32 pair) { return own[pair]; });
        if (wanted) memory.store<Pairs>(OUTPUT, offset / 16 + lane() % 16, halves);
#endif
    }
}
#else
template <class Hidden> DEVICE void store_hidden(Memory& memory, const Batch& batch, const Sums& sums, Hidden hidden) {
    const u32 tile = block_x() * WARPS + warp();
    if (tile >= TILES_OF<Gate>) return;
    each_token(sums, batch.count, [&](u32 token, auto gates, auto ups) {
        memory.store<u16>(OUTPUT, (batch.first + token) * Gate::ROWS + row_in(tile), hidden(gates, ups));
    });
}
#endif

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const Batch batch = Batch::of_block(memory);
    if (batch.count == 0) return;
    start_codebooks<Gate, Up>();
    const u32 tile = block_x() * WARPS + warp();
    const Place gate{WEIGHTS, batch.blob}, up{present(BATCHES) ? WEIGHTS : UP_WEIGHTS, batch.blob + UP_AT};
    const float gate_factor = factor_of<Gate>(memory, gate), up_factor = factor_of<Up>(memory, up);
    const auto token_of = [&](u32 token) { return batch.assignment(memory, token) / USED; };
    auto activations = [&] {
        if constexpr (present(BATCHES)) {
            return start_activations<Gate::COLUMNS>(memory, INPUT, batch.count, token_of);
        } else {
            return start_activations<Gate::COLUMNS>(memory, INPUT, batch.count, InOrder{batch.first});
        }
    }();
    Sums sums;
    gemm<Gate, Up>(sums, activations, {memory, gate, tile}, {memory, up, tile}, tile >= TILES_OF<Gate>);
    store_hidden(memory, batch, sums, [&](auto gates, auto ups) {
        const auto hidden = [&](u32 i) { return silu(gates[i] * gate_factor) * ups[i] * up_factor; };
        return pack_half2(hidden(0), hidden(1));
    });
}
