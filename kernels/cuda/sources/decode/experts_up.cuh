// SwiGLU of the routed experts for a decode step: silu(gate input) * (up input) for each assignment.
// Without SLOTS every block routes the token itself, which saves a launch, and the first stores the choice.
//
// Arguments  INPUT         f16 [T][columns]
//            EXPERT_BLOBS  u8 [slot][EXPERT_BYTES]: a matrix of type Gate, and at byte UP_AT one of type Up
//            SLOTS         u32 [T][USED], optional; see expert_slots.cuh
//            HIDDEN        f16 [T][USED][rows], written
//            ROUTER_LOGITS, CHOSEN, EXPERT_WEIGHTS: without SLOTS; see routing.cuh
// Constants  EXPERT_BYTES, UP_AT, SLOT_COUNT, TILES, WEIGHT_REGISTERS, and those of routing.cuh
// Grid       x: token, y: the expert's rank, z: TILES tiles of 16 rows. The warps divide the columns.
//            The tiles change slowest, so tokens that share an expert read it at the same time, and share it in L2.
// Shared     ROUTING       see routing.cuh
//            CHOSEN        u32: this block's expert
//            SUMS          f32 [gate, up][TILES][WARPS][16]
#include "decode/expert_slots.cuh"
#include "decode/split_k.cuh"
#include "routing.cuh"

static_assert(present(SLOTS) || ROUTING_WARPS >= 1);
static_assert(CHOSEN_BYTES >= sizeof(u32));
static_assert(SUMS_BYTES >= 2 * TILES * WARPS * 16 * sizeof(float));

ENTRY {
    Memory memory(parameters);
    const u32 token = block_x(), rank = block_y(), share = block_z();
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
    SplitKGemv<Gate, 1, TILES> gate(memory, {EXPERT_BLOBS, blob}, share, shared_at<float>(SUMS_AT));
    SplitKGemv<Up, 1, TILES> up(memory, {EXPERT_BLOBS, blob + UP_AT}, share, shared_at<float>(SUMS_AT) + gate.SUMS);
    if (!present(SLOTS) && warp() == 0 && share == 0 && rank == 0) store_choices(memory, token, choice);
    multiply_all(rows_of<Gate>(memory, INPUT, token), gate, up);
    // For the next kernel, which learns the slot only after its wait.
    memory.prefetch_share(EXPERT_BLOBS, blob + DOWN_AT, EXPERT_BYTES - DOWN_AT, share, gate.BLOCKS);
    gate.each_result([&](u32 i) {
        memory.store_half(HIDDEN, (token * USED + rank) * Gate::ROWS + gate.row_of(i),
                          silu(gate.result(i)) * up.result(i));
    });
}
