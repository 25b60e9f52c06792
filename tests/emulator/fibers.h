// The threads of one block as fibers. A warp runs for as long as it can before the next one starts, and a lane for as
// long as it can before the next lane does, so that a missing barrier meets the largest skew that there can be.
#pragma once
#include "machine.h"

// Pushes the registers that a call preserves, stores the stack pointer in `*saved`, and resumes the stack `next`.
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(void** saved, void* next);
// The same, but calls `entry` on the empty stack that ends at `top`.
extern "C" __attribute__((visibility("hidden"))) void start_on_stack(void** saved, void* top, void (*entry)());

#if defined(__x86_64__)
#define SUSPEND "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp\n"
#define RESUME "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
#define ENTER "call *%rdx\n"
#elif defined(__aarch64__)
#define EACH_PAIR(op)                                                                                             \
    op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op " x25, x26, [sp, 48]\n" op    \
       " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" op \
       " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
#define SUSPEND "sub sp, sp, 160\n" EACH_PAIR("stp") "mov x9, sp\n str x9, [x0]\n mov sp, x1\n"
#define RESUME EACH_PAIR("ldp") "add sp, sp, 160\n ret\n"
#define ENTER "blr x2\n"
#else
#error "the emulator switches stacks only on x86-64 and aarch64"
#endif
asm(".pushsection .text\n.p2align 6\nswitch_stacks:\n" SUSPEND RESUME "start_on_stack:\n" SUSPEND ENTER
    ".popsection\n");

namespace emulator {

constexpr u32 LANES = 32, MAX_THREADS = 1024, ALL_LANES = ~0u;

struct Warp {
    // Masks of lanes. The running lane is in none of them.
    u32 runnable, in_collective, at_barrier;
    Site collective_site, barrier_site;
};

static struct Block {
    void (*kernel)(const void* parameters);
    const void* parameters;
    u32 warp_count;
    bool backwards;
    Warp warps[MAX_THREADS / LANES];
    // Null for a thread that has not started.
    void* suspended[MAX_THREADS];
    void* launcher;
    // Stacks are taken only by threads that wait, and the one freed last is taken first, while it is still in cache.
    u8* free_stacks[MAX_THREADS];
    u32 free_stack_count;
} block;

constexpr u32 NO_THREAD = ~0u;

static u32 take_lane(u32 warp) {
    u32& runnable = block.warps[warp].runnable;
    const u32 lane = block.backwards ? 31 - __builtin_clz(runnable) : __builtin_ctz(runnable);
    runnable ^= 1u << lane;
    return warp * LANES + lane;
}

// Only when every lane of this warp has stopped.
static __attribute__((noinline)) u32 take_from_later_warp(u32 stopped) {
    const Warp& warp = block.warps[stopped];
    if (warp.in_collective)
        fail("LAUNCH_FAILED",
             "deadlock: lanes %08x wait at %s:%u for lanes %08x at a barrier and lanes %08x that have returned",
             warp.in_collective, warp.collective_site.file, warp.collective_site.line, warp.at_barrier,
             ~(warp.in_collective | warp.at_barrier));
    const u32 step = block.backwards ? -1 : 1;
    for (u32 next = stopped + step; next < block.warp_count; next += step)
        if (block.warps[next].runnable) return take_lane(next);
    // Every thread has now returned or reached the barrier.
    for (u32 each = 0; each < block.warp_count; ++each) {
        block.warps[each].runnable = block.warps[each].at_barrier;
        block.warps[each].at_barrier = 0;
    }
    for (u32 next = block.backwards ? block.warp_count - 1 : 0; next < block.warp_count; next += step)
        if (block.warps[next].runnable) return take_lane(next);
    return NO_THREAD;
}

static inline u32 take_next_thread() {
    const u32 warp = running.thread / LANES;
    return block.warps[warp].runnable ? take_lane(warp) : take_from_later_warp(warp);
}

static void forget_copies();

static void run_threads() {
    u8* const stack = block.free_stacks[--block.free_stack_count];
    u32 next = running.thread;
    do {
        running.thread = next;
        forget_copies();
        block.kernel(block.parameters);
        next = take_next_thread();
    } while (next != NO_THREAD && !block.suspended[next]);
    block.free_stacks[block.free_stack_count++] = stack;
    void* finished;
    if (next == NO_THREAD) switch_stacks(&finished, block.launcher);
    running.thread = next;
    switch_stacks(&finished, block.suspended[next]);
}

static inline void switch_to(void** saved, u32 next) {
    running.thread = next;
    if (block.suspended[next]) switch_stacks(saved, block.suspended[next]);
    else start_on_stack(saved, block.free_stacks[block.free_stack_count - 1], run_threads);
}

static inline void yield() {
    const u32 self = running.thread, next = take_next_thread();
    if (next != self) switch_to(&block.suspended[self], next);
}

// Ends the running thread where it stands. Its stack stays taken for the rest of the block.
static void abandon_thread() {
    void* abandoned;
    const u32 next = take_next_thread();
    if (next == NO_THREAD) switch_stacks(&abandoned, block.launcher);
    switch_to(&abandoned, next);
}

static void run_block() {
    for (u32 each = 0; each < block.warp_count; ++each) block.warps[each] = {ALL_LANES, 0, 0, {}, {}};
    __builtin_memset(block.suspended, 0, block.warp_count * LANES * sizeof(void*));
    switch_to(&block.launcher, take_lane(block.backwards ? block.warp_count - 1 : 0));
}

static inline void join(u32& lanes, Site& theirs, Site site) {
    if (!lanes) theirs = site;
    else if (theirs.line != site.line || theirs.file != site.file)
        fail("LAUNCH_FAILED", "the warp diverged: this lane is at %s:%u, and lanes %08x at %s:%u", site.file, site.line,
             lanes, theirs.file, theirs.line);
    lanes |= 1u << running.thread % LANES;
}

void sync_block(Site site) {
    Warp& warp = block.warps[running.thread / LANES];
    join(warp.at_barrier, warp.barrier_site, site);
    yield();
}

// Returns when all lanes have arrived. The last runs `complete` and carries on, so a collective costs 31 switches.
template <class Complete> static inline void collective(Site site, Complete complete) {
    Warp& warp = block.warps[running.thread / LANES];
    join(warp.in_collective, warp.collective_site, site);
    if (warp.in_collective != ALL_LANES) return yield();
    complete();
    warp.in_collective = 0;
    warp.runnable = ALL_LANES ^ 1u << running.thread % LANES;
}

}  // namespace emulator
