// Gate and up of the routed experts. A block takes a tile of the expert of one rank (y) for one token (z).
// SLOTS gives each pick's blob. Without it every block repeats the choice, which saves a launch.
#include "routing.cuh"
#include "window/slots.cuh"
#include "window/split.cuh"

ENTRY {
    Memory memory(parameters);
    const u32 tile = block_x(), rank = block_y(), token = block_z();
    u32* chosen = shared_at<u32>(CHOSEN_AT);
    start_codebooks<Gate, Up>();
    memory.wait();
    u32 slot = present(SLOTS) ? memory.load<u32>(SLOTS, token * USED + rank) : 0;
    if (present(SLOTS) && token >= memory.control.tokens) return;
    Choice choice{};
    if constexpr (!present(SLOTS)) {
        if (warp() == 0) choice = choose_experts(memory, token);
        if (thread_index() == rank) *chosen = choice.expert;
        sync_block();
        slot = *chosen;
    }
    if (!is_here(memory, slot)) return;
    const u64 blob = (u64)slot * EXPERT_BYTES;
    SplitProduct<Gate, 1> gate(memory, {EXPERT_BLOBS, blob}, tile, shared_at<float>(SUMS_AT));
    SplitProduct<Up, 1> up(memory, {EXPERT_BLOBS, blob + UP_AT}, tile, shared_at<float>(SUMS_AT) + gate.SUMS);
    if (!present(SLOTS) && warp() == 0 && tile == 0 && rank == 0) store_choices(memory, token, choice);
    multiply_all([&](u32, u32 column) { return memory.load_halves(INPUT, token * Gate::COLUMNS + column); }, gate, up);
    if (const u32 i = thread_index(); i < 16)
        memory.store_half(HIDDEN, (token * USED + rank) * Gate::ROWS + gate.row_of(i), silu(gate.result(i)) * up.result(i));
}
