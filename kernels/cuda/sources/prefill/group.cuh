// Sorts a prefill chunk's assignments by expert, and cuts each expert's into batches for a grouped GEMM.
// The order within an expert varies from run to run, and no result depends on it.
//
// Arguments  CHOSEN         u32 [T][USED]: experts
//            ORDER          u32 [T * USED], written: the sorted assignments
//            BATCHES        u32 [batch][expert, first in ORDER, count, unused], written; spare batches are zero
//            FIRST_BATCHES  u32 [EXPERTS], optional, written: each expert's first batch
//            HANDOVER       optional: u32 [EXPERTS] at byte FLAGS_AT. A flagged expert is the CPU's, and gets no batch
// Constants  EXPERTS, USED, TOKENS (the most in a batch), FLAGS_AT
// Grid       One block of 1024 threads.
// Shared     COUNTS         u32 [THREADS][HELD]: each expert's count, and later its next place in ORDER
//            ROOM           u32 [2][WARPS], for two scans
#include "math.cuh"

constexpr u32 HELD = divide_up(EXPERTS, THREADS), AHEAD = 8;

static_assert(COUNTS_BYTES >= THREADS * HELD * sizeof(u32));
static_assert(ROOM_BYTES >= 2 * WARPS * sizeof(u32));

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 assignments = memory.control.tokens * USED;
    u32* counts = shared_at<u32>(COUNTS_AT);
    u32* room = shared_at<u32>(ROOM_AT);
    const auto each_assignment = [&](auto action) {
        for (u32 first = thread_index(); first < assignments; first += AHEAD * THREADS) {
            u32 experts[AHEAD];
            UNROLL for (u32 i = 0; i < AHEAD; ++i) {
                experts[i] = memory.load<u32>(CHOSEN, min_u32(first + i * THREADS, assignments - 1));
            }
            UNROLL for (u32 i = 0; i < AHEAD; ++i) {
                if (first + i * THREADS < assignments) {
                    action(first + i * THREADS, memory.guard(CHOSEN, experts[i], EXPERTS) ? experts[i] : 0);
                }
            }
        }
    };
    bool on_cpu[HELD];
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        const u32 expert = thread_index() * HELD + i;
        on_cpu[i] = present(HANDOVER) && expert < EXPERTS && memory.load<u32>(HANDOVER, FLAGS_AT / 4 + expert);
    }
    for (u32 expert = thread_index(); expert < HELD * THREADS; expert += THREADS) counts[expert] = 0;
    for (u32 batch = thread_index(); batch < divide_up(assignments, TOKENS) + EXPERTS; batch += THREADS) {
        memory.store<u32>(BATCHES, 4 * batch, Vector<u32, 4>{});
    }
    sync_block();
    each_assignment([&](u32, u32 expert) { shared_atomic_add(counts + expert, 1); });
    sync_block();

    u32* own = counts + thread_index() * HELD;
    u32 members = 0, batches = 0;
    for (u32 i = 0; i < HELD; ++i) {
        members += own[i];
        batches += on_cpu[i] ? 0 : divide_up(own[i], TOKENS);
    }
    u32 first = exclusive_scan(members, room), batch = exclusive_scan(batches, room + WARPS);
    for (u32 i = 0; i < HELD; ++i) {
        const u32 count = own[i], expert = thread_index() * HELD + i;
        if (present(FIRST_BATCHES) && expert < EXPERTS) memory.store<u32>(FIRST_BATCHES, expert, batch);
        for (u32 done = 0; done < count && !on_cpu[i]; done += TOKENS) {
            memory.store<u32>(BATCHES, 4 * batch++,
                              Vector<u32, 4>{expert, first + done, min_u32(TOKENS, count - done), 0});
        }
        own[i] = first;
        first += count;
    }
    sync_block();
    each_assignment([&](u32 assignment, u32 expert) {
        memory.store<u32>(ORDER, shared_atomic_add(counts + expert, 1), assignment);
    });
}
