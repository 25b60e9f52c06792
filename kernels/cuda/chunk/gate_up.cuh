// silu(gate input) * (up input) for a chunk, as f16. An expert's results stand in the order of their batches.
#include "chunk/batch.cuh"
#include "chunk/panel.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const Batch batch = Batch::of_block(memory);
    if (batch.count == 0) return;
    start_codebooks<Gate, Up>();
    const u32 tile = block_x() * WARPS + warp();
    const Place gate{WEIGHTS, batch.blob}, up{present(BATCHES) ? WEIGHTS : UP_WEIGHTS, batch.blob + UP_AT};
    const float gate_factor = factor_of<Gate>(memory, gate), up_factor = factor_of<Up>(memory, up);
    const auto picked = [&](u32 token) { return batch.pick(memory, token) / USED; };
    auto activations = [&] {
        if constexpr (present(BATCHES)) return start_activations<Gate::COLUMNS>(memory, INPUT, batch.count, picked);
        else return start_activations<Gate::COLUMNS>(memory, INPUT, batch.count, InOrder{batch.first});
    }();
    Sums sums;
    multiply_panel<Gate, Up>(sums, activations, {memory, gate, tile}, {memory, up, tile}, tile >= TILES_OF<Gate>);
    if (tile >= TILES_OF<Gate>) return;
    each_token(sums, batch.count, [&](u32 token, auto gates, auto ups) {
        const auto hidden = [&](u32 i) { return silu(gates[i] * gate_factor) * ups[i] * up_factor; };
        memory.store<u16>(OUTPUT, (batch.first + token) * Gate::ROWS + row_in(tile), make_pair(hidden(0), hidden(1)));
    });
}
