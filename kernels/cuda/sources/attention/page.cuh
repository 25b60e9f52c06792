// Finds a page for every block that a decode step attends to, and lists those that fetch.cuh must fill. A page is the
// GPU's copy of one block of a KV cache that is in host memory. Pages are evicted by the clock algorithm.
//
// Arguments  SELECTED   u32 [T][KEPT]: each token's complete blocks
//            DIRECTORY  u32, updated. For each of BLOCKS, 0 or its page plus 1; from OWNERS, each page's last block;
//                       from USES, each page's last run, or 0 once the hand has passed it; the HAND; the count of RUNS
//            LIST       u32 [TOKENS][KEPT + 1], written: a page, or PAGES plus the block if this run uses every page
//            FETCHES    u32, written: a count, an unused word, then pairs of a block and its page
// Constants  KEPT, PAGES, TOKENS (the most in a step), BLOCK (positions in a block), BLOCKS (in the whole KV pool)
// Grid       One block of up to 1024 threads, so that barriers order all use of the directory.
// Shared     ROOM       u32: room for a scan [WARPS], the count of misses, and the clock's progress [2]
#include "math.cuh"

constexpr u32 LISTED = KEPT + 1, HELD = divide_up(TOKENS * LISTED, THREADS), SWEEP = min_u32(THREADS, PAGES);
constexpr u32 OWNERS = BLOCKS, USES = OWNERS + PAGES, HAND = USES + PAGES, RUNS = HAND + 1;
constexpr u32 NONE = ~0u, CLAIM = 1u << 31;

// A token's selected blocks, then its incomplete one, by their index in the KV pool.
DEVICE u32 wanted_block(Memory& memory, u32 request) {
    const u32 token = request / LISTED, rank = request % LISTED;
    const Row row = memory.row(token);
    const u32 end = row.position + 1, base = row.base() / BLOCK;
    const u32 complete = end / BLOCK, selected = min_u32(complete, KEPT);
    if (token >= memory.control.tokens) return NONE;
    if (rank >= selected) return rank == selected && end % BLOCK ? base + complete : NONE;
    const u32 block = memory.load<u32>(SELECTED, token * KEPT + rank);
    return memory.guard(DIRECTORY, block, complete) ? base + block : NONE;
}

// Gives pages to the first of `misses` blocks, and returns to how many. The hand takes the pages that have not been
// used since it last passed, so two turns find every page that this run does not use.
DEVICE u32 sweep_clock(Memory& memory, u32 misses, u32 hand, u32 now, u32* room) {
    u32* progress = room + WARPS + 1;
    u32 placed = 0;
    for (u32 swept = 0; placed < misses && swept < 2 * PAGES; swept += SWEEP) {
        const u32 page = (hand + thread_index()) % PAGES;
        const bool looks = thread_index() < SWEEP;
        const u32 use = looks ? memory.load<u32>(DIRECTORY, USES + page) : now;
        const u32 miss = placed + exclusive_scan(use == 0, room), through = miss + (use == 0);
        if (looks && miss < misses) {
            if (use == 0) {
                const u32 block = memory.load<u32>(FETCHES, 2 + 2 * miss);
                const u32 owner = memory.load<u32>(DIRECTORY, OWNERS + page);
                // Its last block may have been written since, and have another page by now.
                if (memory.guard(DIRECTORY, owner, BLOCKS) && memory.load<u32>(DIRECTORY, owner) == page + 1) {
                    memory.store<u32>(DIRECTORY, owner, 0u);
                }
                memory.store<u32>(DIRECTORY, block, page + 1);
                memory.store<u32>(DIRECTORY, OWNERS + page, block);
                memory.store<u32>(FETCHES, 3 + 2 * miss, page);
            }
            if (use != now) memory.store<u32>(DIRECTORY, USES + page, use == 0 ? now : 0);
            if (through == misses || thread_index() == SWEEP - 1) {
                progress[0] = through;
                progress[1] = (page + 1) % PAGES;
            }
        }
        sync_block();
        placed = progress[0];
        hand = progress[1];
    }
    if (thread_index() == 0) memory.store<u32>(DIRECTORY, HAND, hand);
    return placed;
}

static_assert(ROOM_BYTES >= (WARPS + 3) * sizeof(u32));

ENTRY {
    Memory memory(parameters);
    memory.wait();
    u32* room = shared_at<u32>(ROOM_AT);
    const u32 hand = memory.load<u32>(DIRECTORY, HAND), now = max_u32(memory.load<u32>(DIRECTORY, RUNS) + 1, 1);
    const auto request = [](u32 i) { return i * THREADS + thread_index(); };
    u32 blocks[HELD], entries[HELD];
    UNROLL for (u32 i = 0; i < HELD; ++i) blocks[i] = wanted_block(memory, request(i));
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        entries[i] = blocks[i] == NONE ? NONE : memory.load<u32>(DIRECTORY, blocks[i]);
    }
    sync_block();

    // Several tokens may miss one block. Each writes a claim, and the one whose claim stays lists the block.
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        if (entries[i] == 0) {
            memory.store<u32>(DIRECTORY, blocks[i], CLAIM + request(i));
        } else if (blocks[i] != NONE && memory.guard(DIRECTORY, entries[i] - 1, PAGES)) {
            memory.store<u32>(DIRECTORY, USES + entries[i] - 1, now);
        }
    }
    sync_block();
    bool lists[HELD];
    u32 own = 0;
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        lists[i] = entries[i] == 0 && memory.load<u32>(DIRECTORY, blocks[i]) == CLAIM + request(i);
        own += lists[i];
    }
    u32 miss = exclusive_scan(own, room);
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        if (lists[i]) memory.store<u32>(FETCHES, 2 + 2 * miss++, blocks[i]);
    }
    if (thread_index() == THREADS - 1) room[WARPS] = miss;
    sync_block();

    const u32 misses = room[WARPS], placed = sweep_clock(memory, misses, hand, now, room);
    for (miss = placed + thread_index(); miss < misses; miss += THREADS) {
        memory.store<u32>(DIRECTORY, memory.load<u32>(FETCHES, 2 + 2 * miss), 0u);
    }
    if (thread_index() == 0) {
        memory.store<u32>(FETCHES, 0, placed);
        memory.store<u32>(DIRECTORY, RUNS, now);
    }
    sync_block();

    UNROLL for (u32 i = 0; i < HELD; ++i) {
        const u32 entry = entries[i] == 0 ? memory.load<u32>(DIRECTORY, blocks[i]) : entries[i];
        if (request(i) < TOKENS * LISTED) {
            memory.store<u32>(LIST, request(i), blocks[i] == NONE ? 0 : (entry ? entry - 1 : PAGES + blocks[i]));
        }
    }
}
