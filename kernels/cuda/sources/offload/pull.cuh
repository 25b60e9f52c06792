// Copies the experts that are to be pulled from host memory into their slots of the expert cache. Every block takes a
// share of each.
//
// Arguments  SLOTS, PULLS  see receive.cuh
//            HOST_BLOBS    u8 [expert][EXPERT_BYTES], pinned
//            BLOBS         u8 [slot][EXPERT_BYTES], updated
// Constants  USED, EXPERT_BYTES
// Grid       x: a grid-stride loop over an expert's bytes. The block has at least a thread for each assignment.
// Shared     COUNT       u32: how many pulls there are
//            LIST        u32 [THREADS][expert, slot]
#include "math.cuh"

// The link is slow to answer, so each thread keeps this many loads under way.
constexpr u32 AHEAD = 4, PIECES = EXPERT_BYTES / 16;

static_assert(COUNT_BYTES >= sizeof(u32));
static_assert(LIST_BYTES >= THREADS * sizeof(Vector<u32, 2>));

ENTRY {
    Memory memory(parameters);
    u32* count = shared_at<u32>(COUNT_AT);
    auto* pulls = shared_at<Vector<u32, 2>>(LIST_AT);
    if (thread_index() == 0) *count = 0;
    sync_block();
    memory.wait();
    const u32 assignment = thread_index();
    if (assignment < memory.control.tokens * USED) {
        const u32 expert = memory.load<u32>(PULLS, assignment), slot = memory.load<u32>(SLOTS, assignment);
        if (expert != ~0u && memory.guard(BLOBS, slot, memory.fixed_bytes(BLOBS) / EXPERT_BYTES) &&
            memory.guard(HOST_BLOBS, expert, memory.fixed_bytes(HOST_BLOBS) / EXPERT_BYTES)) {
            pulls[shared_atomic_add(count, 1)] = {expert, slot};
        }
    }
    sync_block();
    // Blocks may list the pulls in different orders, so each takes the same pieces of every expert.
    const u32 stride = blocks_x() * THREADS;
    for (u32 pull = 0; pull < *count; ++pull) {
        const u64 from = (u64)pulls[pull][0] * PIECES, to = (u64)pulls[pull][1] * PIECES;
        for (u32 first = block_x() * THREADS + thread_index(); first < PIECES; first += AHEAD * stride) {
            Pairs pieces[AHEAD];
            UNROLL for (u32 i = 0; i < AHEAD; ++i) {
                if (first + i * stride < PIECES) {
                    pieces[i] = memory.load_as<Pairs>(HOST_BLOBS, 16 * (from + first + i * stride));
                }
            }
            UNROLL for (u32 i = 0; i < AHEAD; ++i) {
                if (first + i * stride < PIECES) memory.store<Pairs>(BLOBS, to + first + i * stride, pieces[i]);
            }
        }
    }
}
