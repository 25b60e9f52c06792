// Gate and up of the routed experts. A block takes one tile of the expert of one rank (y) for one token (z).
// Every block repeats the choice, which is quicker than a launch for it.
#include "routing.cuh"
#include "window/strip.cuh"

ENTRY {
    Memory memory(parameters);
    const u32 tile = block_x(), rank = block_y(), token = block_z();
    u32* chosen = shared_at<u32>(CHOSEN_AT);
    stage_codebook<Gate>();
    stage_codebook<Up>();
    memory.wait();
    if (token > 0 && token >= memory.control.tokens) return;
    Choice choice{};
    if (warp() == 0) {
        choice = choose_experts(memory, token, rank + 1);
        if (lane() == rank) *chosen = choice.expert;
    }
    sync_block();
    const u64 blob = (u64)*chosen * EXPERT_BYTES;
    SplitProduct<Gate, 1, 1> gate(memory, {EXPERT_BLOBS, blob}, tile, shared_at<float>(SUMS_AT));
    SplitProduct<Up, 1, 1> up(memory, {EXPERT_BLOBS, blob + UP_AT}, tile, shared_at<float>(SUMS_AT) + gate.ROOM);
    memory.prefetch_share(EXPERT_BLOBS, blob + DOWN_AT, EXPERT_BYTES - DOWN_AT, tile, TILES_OF<Gate>);
    if (warp() == 0 && tile == 0 && rank == USED - 1) store_choices(memory, token, choice);
    const auto input = [&](u32, u32 column) { return memory.load_halves(INPUT, token * Gate::COLUMNS + column); };
    gate.multiply(input);
    up.multiply(input);
    sync_block();
    const u32 row = thread_index();
    if (row < 16) memory.store_half(HIDDEN, (token * USED + rank) * Gate::ROWS + 16 * tile + row, silu(gate.result(row)) * up.result(row));
}
