// Sorts a chunk's picks by expert into ORDER, and cuts each expert's into BATCHES of (expert, first, count).
// The order within an expert varies from run to run, and no result depends on it. One block.
#include "math.cuh"

constexpr u32 HELD = divide_up(EXPERTS, THREADS), AHEAD = 8;

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 picks = memory.control.tokens * USED;
    u32* counts = shared_at<u32>(COUNTS_AT);
    u32* room = shared_at<u32>(ROOM_AT);
    const auto each_pick = [&](auto action) {
        for (u32 first = thread_index(); first < picks; first += AHEAD * THREADS) {
            u32 experts[AHEAD];
            UNROLL for (u32 i = 0; i < AHEAD; ++i) experts[i] = memory.load<u32>(CHOSEN, smaller(first + i * THREADS, picks - 1));
            UNROLL for (u32 i = 0; i < AHEAD; ++i)
                if (first + i * THREADS < picks) action(first + i * THREADS, memory.guard(CHOSEN, experts[i], EXPERTS) ? experts[i] : 0);
        }
    };
    for (u32 expert = thread_index(); expert < HELD * THREADS; expert += THREADS) counts[expert] = 0;
    for (u32 batch = thread_index(); batch < divide_up(picks, TOKENS) + EXPERTS; batch += THREADS)
        memory.store<u32>(BATCHES, 4 * batch, Vector<u32, 4>{});
    sync_block();
    each_pick([&](u32, u32 expert) { shared_atomic_add(counts + expert, 1); });
    sync_block();

    u32* own = counts + thread_index() * HELD;
    u32 members = 0, batches = 0;
    for (u32 i = 0; i < HELD; ++i) members += own[i], batches += divide_up(own[i], TOKENS);
    u32 first = sum_before(members, room), batch = sum_before(batches, room + WARPS);
    for (u32 i = 0; i < HELD; ++i) {
        const u32 count = own[i];
        for (u32 done = 0; done < count; done += TOKENS)
            memory.store<u32>(BATCHES, 4 * batch++, Vector<u32, 4>{thread_index() * HELD + i, first + done, smaller(TOKENS, count - done), 0});
        own[i] = first;
        first += count;
    }
    sync_block();
    each_pick([&](u32 pick, u32 expert) { memory.store<u32>(ORDER, shared_atomic_add(counts + expert, 1), pick); });
}
