// Finds a page for every block that a window attends to, and lists those that fetch must fill. One block of threads
// does it all, so barriers order its use of the directory.
//
// LIST gets KEPT + 1 entries for each token: a page, or PAGES plus the block if every page is in use by this run.
// FETCHES gets a count, an unused word, then pairs of a block and its page.
#include "math.cuh"

constexpr u32 LISTED = KEPT + 1, HELD = divide_up(TOKENS * LISTED, THREADS), SWEEP = smaller(THREADS, PAGES);
constexpr u32 OWNERS = BLOCKS, USES = OWNERS + PAGES, HAND = USES + PAGES, RUNS = HAND + 1;
constexpr u32 NONE = ~0u, CLAIM = 1u << 31;

// A token's selected blocks, then its incomplete one.
DEVICE u32 wanted_block(Memory& memory, u32 request) {
    const u32 token = request / LISTED, rank = request % LISTED, end = memory.control.position + token + 1;
    const u32 complete = end / BLOCK, selected = smaller(complete, KEPT);
    if (token >= memory.control.tokens) return NONE;
    if (rank >= selected) return rank == selected && end % BLOCK ? complete : NONE;
    const u32 block = memory.load<u32>(SELECTED, token * KEPT + rank);
    return memory.guard(DIRECTORY, block, complete) ? block : NONE;
}

// Gives pages to the first of `misses` blocks, and returns to how many. The hand takes the pages that have not been
// used since it last passed, so two turns find every page that this run does not use.
DEVICE u32 turn_clock(Memory& memory, u32 misses, u32 hand, u32 now, u32* room) {
    u32* progress = room + WARPS + 1;
    u32 placed = 0;
    for (u32 swept = 0; placed < misses && swept < 2 * PAGES; swept += SWEEP) {
        const u32 page = (hand + thread_index()) % PAGES;
        const bool looks = thread_index() < SWEEP;
        const u32 use = looks ? memory.load<u32>(DIRECTORY, USES + page) : now;
        const u32 miss = placed + sum_before(use == 0, room), through = miss + (use == 0);
        if (looks && miss < misses) {
            if (use == 0) {
                const u32 block = memory.load<u32>(FETCHES, 2 + 2 * miss), owner = memory.load<u32>(DIRECTORY, OWNERS + page);
                // Its last block may have been written since, and have another page by now.
                if (memory.guard(DIRECTORY, owner, BLOCKS) && memory.load<u32>(DIRECTORY, owner) == page + 1)
                    memory.store<u32>(DIRECTORY, owner, 0u);
                memory.store<u32>(DIRECTORY, block, page + 1);
                memory.store<u32>(DIRECTORY, OWNERS + page, block);
                memory.store<u32>(FETCHES, 3 + 2 * miss, page);
            }
            if (use != now) memory.store<u32>(DIRECTORY, USES + page, use == 0 ? now : 0);
            if (through == misses || thread_index() == SWEEP - 1) progress[0] = through, progress[1] = (page + 1) % PAGES;
        }
        sync_block();
        placed = progress[0], hand = progress[1];
    }
    if (thread_index() == 0) memory.store<u32>(DIRECTORY, HAND, hand);
    return placed;
}

ENTRY {
    Memory memory(parameters);
    memory.wait();
    u32* room = shared_at<u32>(ROOM_AT);
    const u32 hand = memory.load<u32>(DIRECTORY, HAND), now = larger(memory.load<u32>(DIRECTORY, RUNS) + 1, 1);
    const auto request = [](u32 i) { return i * THREADS + thread_index(); };
    u32 blocks[HELD], entries[HELD];
    UNROLL for (u32 i = 0; i < HELD; ++i) blocks[i] = wanted_block(memory, request(i));
    UNROLL for (u32 i = 0; i < HELD; ++i) entries[i] = blocks[i] == NONE ? NONE : memory.load<u32>(DIRECTORY, blocks[i]);
    sync_block();

    // Several tokens may miss one block. Each writes a claim, and the one whose claim stays lists the block.
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        if (entries[i] == 0) memory.store<u32>(DIRECTORY, blocks[i], CLAIM + request(i));
        else if (blocks[i] != NONE && memory.guard(DIRECTORY, entries[i] - 1, PAGES)) memory.store<u32>(DIRECTORY, USES + entries[i] - 1, now);
    }
    sync_block();
    bool lists[HELD];
    u32 own = 0;
    UNROLL for (u32 i = 0; i < HELD; ++i) own += lists[i] = entries[i] == 0 && memory.load<u32>(DIRECTORY, blocks[i]) == CLAIM + request(i);
    u32 miss = sum_before(own, room);
    UNROLL for (u32 i = 0; i < HELD; ++i)
        if (lists[i]) memory.store<u32>(FETCHES, 2 + 2 * miss++, blocks[i]);
    if (thread_index() == THREADS - 1) room[WARPS] = miss;
    sync_block();

    const u32 misses = room[WARPS], placed = turn_clock(memory, misses, hand, now, room);
    for (miss = placed + thread_index(); miss < misses; miss += THREADS) memory.store<u32>(DIRECTORY, memory.load<u32>(FETCHES, 2 + 2 * miss), 0u);
    if (thread_index() == 0) memory.store<u32>(FETCHES, 0, placed), memory.store<u32>(DIRECTORY, RUNS, now);
    sync_block();

    UNROLL for (u32 i = 0; i < HELD; ++i) {
        const u32 entry = entries[i] == 0 ? memory.load<u32>(DIRECTORY, blocks[i]) : entries[i];
        if (request(i) < TOKENS * LISTED) memory.store<u32>(LIST, request(i), blocks[i] == NONE ? 0 : entry ? entry - 1 : PAGES + blocks[i]);
    }
}
