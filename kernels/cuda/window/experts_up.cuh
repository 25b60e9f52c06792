// Gate and up of the routed experts. A block takes a run of tiles of the expert of one rank (y) for one token (z).
// SLOTS gives each pick's blob. Without it every block repeats the choice, which saves a launch.
#include "routing.cuh"
#include "window/slots.cuh"
#include "window/strip.cuh"

ENTRY {
    Memory memory(parameters);
    const u32 part = block_x(), rank = block_y(), token = block_z();
    u32* chosen = shared_at<u32>(CHOSEN_AT);
    memory.wait();
    u32 slot = present(SLOTS) ? memory.load<u32>(SLOTS, token * USED + rank) : 0;
    if (token > 0 && token >= memory.control.tokens) return;
    Choice choice{};
    if constexpr (!present(SLOTS)) {
        if (warp() == 0) choice = choose_experts(memory, token);
        if (thread_index() == rank) *chosen = choice.expert;
        sync_block();
        slot = *chosen;
    }
    if (!is_here(memory, slot)) return;
    start_codebooks<Gate, Up>();
    const u64 blob = (u64)slot * EXPERT_BYTES;
    SplitProduct<Gate, RUN, 1> gate(memory, {EXPERT_BLOBS, blob}, part, shared_at<float>(SUMS_AT), shared_at<u8>(STAGED_AT));
    SplitProduct<Up, RUN, 1> up(memory, {EXPERT_BLOBS, blob + UP_AT}, part, shared_at<float>(SUMS_AT) + gate.SUMS, shared_at<u8>(STAGED_AT) + gate.STAGED_BYTES);
    if (!present(SLOTS) && warp() == 0 && part == 0 && rank == 0) store_choices(memory, token, choice);
    multiply_all([&](u32, u32 column) { return memory.load_halves(INPUT, token * Gate::COLUMNS + column); }, gate, up);
    NO_UNROLL for (u32 i = thread_index(); i < gate.values(); i += THREADS)
        memory.store_half(HIDDEN, (token * USED + rank) * Gate::ROWS + gate.row_of(i), silu(gate.result(i)) * up.result(i));
}
