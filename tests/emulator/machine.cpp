// The emulator's library: launches, warp collectives, asynchronous copies and guarded memory. It runs one block at a
// time, and the driver calls it from one thread at a time.
#include "arithmetic.h"
#include "fibers.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <initializer_list>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace emulator {

Running running;

// All ones is a NaN as f32 and as f16, and past every limit as an index.
constexpr int POISON = 0xff;
constexpr u64 GUARD_BYTES = 1 << 20, PAGE_BYTES = 64 << 10, STACK_BYTES = 128 << 10, MAX_SHARED_BYTES = 256 << 10;

static u64 round_up(u64 value, u64 multiple) { return (value + multiple - 1) / multiple * multiple; }

// Only one warp is ever part of the way through a collective, so all share these. Results are apart from operands,
// since the first lanes to leave offer their next operands before the last have read their results.
static u32 offered[LANES], shuffled[LANES], reduced;
static struct {
    u16 a[16][16], b[16][8];
    float* c[LANES];
} product;

void sync_warp(Site site) {
    collective(site, [] {});
}

u32 shuffle(u32 value, u32 lane, Site site) {
    offered[running.thread % LANES] = value;
    collective(site, [] { memcpy(shuffled, offered, sizeof offered); });
    return shuffled[lane % LANES];
}

template <class Combine> static inline u32 reduce(u32 value, Site site, Combine combine) {
    offered[running.thread % LANES] = value;
    collective(site, [&] {
        reduced = 0;
        for (u32 each : offered) reduced = combine(reduced, each);
    });
    return reduced;
}

u32 warp_max(u32 value, Site site) {
    return reduce(value, site, [](u32 a, u32 b) { return a > b ? a : b; });
}
u32 warp_sum(u32 value, Site site) {
    return reduce(value, site, [](u32 a, u32 b) { return a + b; });
}
u32 ballot(bool condition, Site site) { return warp_sum((u32)condition << running.thread % LANES, site); }

static void complete_fragments() {
    Floats8 a[16][2], b[16];
    for (u32 i = 0; i < 16; ++i) {
        widen_eight(product.a[i], a[i][0]);
        widen_eight(product.a[i] + 8, a[i][1]);
        widen_eight(product.b[i], b[i]);
    }
    for (u32 row = 0; row < 8; ++row) {
        Floats8 upper = {}, lower = {};
#pragma GCC unroll 16
        for (u32 depth = 0; depth < 16; ++depth) {
            upper += ((float*)a[row])[depth] * b[depth];
            lower += ((float*)a[row + 8])[depth] * b[depth];
        }
#pragma GCC unroll 4
        for (u32 column = 0; column < 8; column += 2) {
            float* own = product.c[4 * row + column / 2];
            Floats4 sums;
            memcpy(&sums, own, sizeof sums);
            sums += Floats4{upper[column], upper[column + 1], lower[column], lower[column + 1]};
            memcpy(own, &sums, sizeof sums);
        }
    }
}

void multiply_fragments(float* c, const u32* a, u32 b0, u32 b1, Site site) {
    const u32 lane = running.thread % LANES, group = lane / 4, depth = lane % 4 * 2;
#pragma GCC unroll 4
    for (u32 i = 0; i < 4; ++i) memcpy(&product.a[group + i % 2 * 8][depth + i / 2 * 8], a + i, 4);
    product.b[depth][group] = b0, product.b[depth + 1][group] = b0 >> 16;
    product.b[depth + 8][group] = b1, product.b[depth + 9][group] = b1 >> 16;
    product.c[lane] = c;
    collective(site, complete_fragments);
}

static struct {
    signed char a[16][32], b[8][32];  // [row or column][depth]
    u32* c[LANES];
} bytes;

static void complete_bytes() {
    for (u32 row = 0; row < 16; ++row) {
        for (u32 column = 0; column < 8; ++column) {
            int sum = 0;
            for (u32 depth = 0; depth < 32; ++depth) sum += bytes.a[row][depth] * bytes.b[column][depth];
            bytes.c[row % 8 * 4 + column / 2][row / 8 * 2 + column % 2] += sum;
        }
    }
}

void multiply_bytes(u32* c, const u32* a, u32 b0, u32 b1, Site site) {
    const u32 lane = running.thread % LANES, group = lane / 4, depth = lane % 4 * 4;
    for (u32 i = 0; i < 4; ++i) memcpy(&bytes.a[group + i % 2 * 8][depth + i / 2 * 16], a + i, 4);
    memcpy(&bytes.b[group][depth], &b0, 4);
    memcpy(&bytes.b[group][depth + 16], &b1, 4);
    bytes.c[lane] = c;
    collective(site, complete_bytes);
}

static struct {
    u16 a[4][4][8], b[4][4][8];  // [quarter][depth][row or column]
} quarters;

static void complete_quarters() {
    for (u32 quarter = 0; quarter < 4; ++quarter) {
        Floats8 a[4], b[4];
        for (u32 depth = 0; depth < 4; ++depth) {
            widen_eight(quarters.a[quarter][depth], a[depth]);
            widen_eight(quarters.b[quarter][depth], b[depth]);
        }
        for (u32 row = 0; row < 8; ++row) {
            const Floats8 sum = a[0][row] * b[0] + a[1][row] * b[1] + a[2][row] * b[2] + a[3][row] * b[3];
#pragma GCC unroll 8
            for (u32 column = 0; column < 8; ++column)
                product.c[row / 4 * 16 + 4 * quarter + (column & 2) + row % 2][(column & 5) + (row & 2)] += sum[column];
        }
    }
}

void multiply_quarters(float* c, u32 a0, u32 a1, u32 b0, u32 b1, Site site) {
    const u32 lane = running.thread % LANES, quarter = lane / 4 % 4, own = lane / 16 * 4 + lane % 4;
#pragma GCC unroll 4
    for (u32 depth = 0; depth < 4; ++depth) {
        quarters.a[quarter][depth][own] = (depth < 2 ? a0 : a1) >> depth % 2 * 16;
        quarters.b[quarter][depth][own] = (depth < 2 ? b0 : b1) >> depth % 2 * 16;
    }
    product.c[lane] = c;
    collective(site, complete_quarters);
}

constexpr u32 MAX_COPIES = 251;
static u32 shared_bytes;
static struct Copies {
    u32 started, landed, closed_batches;
    struct {
        void* destination;
        const void* source;
        u32 batch;
    } ring[MAX_COPIES];
} copies[MAX_THREADS];

static void forget_copies() {
    Copies& own = copies[running.thread];
    own.started = own.landed = own.closed_batches = 0;
}

static void check_copy(void* destination, const void* source) {
    const u64 offset = (u8*)destination - running.shared;
    if (offset % 16 || (u64)source % 16)
        fail("MISALIGNED_ADDRESS", "a copy from %p to shared byte %lld", source, offset);
    if (offset >= shared_bytes) fail("ILLEGAL_ADDRESS", "a copy to shared byte %lld of %u", offset, shared_bytes);
    // A GPU may read it from now on.
    if (source) (void)*(const volatile u8*)source;
}

void copy_now(void* destination, const void* source) {
    check_copy(destination, source);
    if (source) memcpy(destination, source, 16);
    else memset(destination, 0, 16);
}

// The old bytes go at once and the new ones come only at the wait, so that reading either too late or too early shows.
void start_copy(void* destination, const void* source) {
    Copies& own = copies[running.thread];
    check_copy(destination, source);
    if (own.started - own.landed == MAX_COPIES) fail("LAUNCH_FAILED", "over %u copies are under way", MAX_COPIES);
    own.ring[own.started++ % MAX_COPIES] = {destination, source, own.closed_batches};
    memset(destination, POISON, 16);
}

void close_copy_batch() { ++copies[running.thread].closed_batches; }

void wait_for_copies(u32 pending) {
    Copies& own = copies[running.thread];
    for (; own.landed != own.started; ++own.landed) {
        const auto& copy = own.ring[own.landed % MAX_COPIES];
        if (copy.batch + pending >= own.closed_batches) break;
        copy_now(copy.destination, copy.source);
    }
    if (own.landed == own.started) own.landed = own.started = 0;
}

static bool prologue_only, waited;

void wait_for_earlier_kernels() {
    waited = true;
    if (prologue_only) abandon_thread();
}

void prefetch(const void* address, u32 bytes) {
    if ((u64)address % 16 || bytes % 16) fail("MISALIGNED_ADDRESS", "a prefetch of %u bytes from %p", bytes, address);
    if (bytes && !prologue_only) (void)((const volatile u8*)address)[0], (void)((const volatile u8*)address)[bytes - 1];
}

static sigjmp_buf launch_exit;
static char failure[512];
static __thread bool launching;
static struct sigaction earlier_actions[NSIG];

void fail(const char* code, const char* format, ...) {
    char cause[384];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    snprintf(failure, sizeof failure, "CUDA_ERROR_%s (block %u,%u,%u thread %u: %s)", code, running.block[0],
             running.block[1], running.block[2], running.thread, cause);
    siglongjmp(launch_exit, 1);
}

static void on_signal(int number, siginfo_t* details, void*) {
    // Not a kernel's doing: the instruction runs again, and meets the handler that was there before.
    if (!launching) return (void)sigaction(number, &earlier_actions[number], nullptr);
    if (number == SIGFPE) fail("LAUNCH_FAILED", "an integer is divided by zero");
    if (number == SIGILL) fail("ILLEGAL_INSTRUCTION", "a trap");
    const u64 offset = (u8*)details->si_addr - running.shared;
    if (offset < GUARD_BYTES) fail("ILLEGAL_ADDRESS", "an access to shared byte %llu of %u", offset, shared_bytes);
    if (prologue_only) fail("LAUNCH_FAILED", "an access to something other than weights, before the wait");
    fail("ILLEGAL_ADDRESS", "an access to %p", details->si_addr);
}

// Kernels are compiled with -fsanitize=alignment, since a GPU faults where x86 does not.
struct Misalignment {
    const char* file;
    u32 line, column;
    const void* type;
    u8 log_alignment;
};
EXPORT void __ubsan_handle_type_mismatch_v1_abort(const Misalignment* where, const void* address) {
    fail("MISALIGNED_ADDRESS", "%s:%u needs a multiple of %u, and has %p", where->file, where->line,
         1u << where->log_alignment, address);
}

// Returns the end of `bytes` that have an unmapped guard on either side, or null.
static u8* map_guarded(u64 bytes) {
    bytes = round_up(bytes, PAGE_BYTES);
    u8* start = (u8*)mmap(nullptr, bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + GUARD_BYTES, bytes, PROT_READ | PROT_WRITE)) return nullptr;
    return start + GUARD_BYTES + bytes;
}

EXPORT u8* emulator_allocate(u64 bytes) {
    bytes = round_up(bytes, 256);
    u8* end = map_guarded(bytes);
    return end ? (u8*)memset(end - bytes, POISON, bytes) : nullptr;
}

EXPORT void emulator_free(u8* start, u64 bytes) {
    const u64 mapped = round_up(bytes, PAGE_BYTES);
    munmap(start + round_up(bytes, 256) - mapped - GUARD_BYTES, mapped + 2 * GUARD_BYTES);
}

static u8 *stacks[MAX_THREADS], *shared_end;

static bool prepare() {
    for (u32 i = 0; i < MAX_THREADS; ++i) {
        if (!(stacks[i] = map_guarded(STACK_BYTES))) return false;
        // Stacks that ended at the same offset in a page would evict each other from the cache.
        stacks[i] -= i % 61 * 576;
    }
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigaction(number, &action, &earlier_actions[number]);
    return (shared_end = map_guarded(MAX_SHARED_BYTES));
}

struct Launch {
    void (*kernel)(const void* parameters);
    const void* parameters;
    u32 grid[3], threads, shared_bytes, early, prologue_only;
};

static void run_grid(const Launch& launch) {
    static u32 launches;
    const auto [width, height, depth] = launch.grid;
    const u64 blocks = (u64)width * height * depth;
    // Blocks, warps and lanes each run in both orders in turn, so that nothing can rely on one.
    const bool last_first = __builtin_parity(++launches);
    for (u64 done = 0; done < blocks; ++done) {
        const u64 index = last_first ? blocks - 1 - done : done;
        running.block[0] = index % width, running.block[1] = index / width % height,
        running.block[2] = index / width / height;
        block.backwards = (launches + done) % 2;
        memset(running.shared, POISON, shared_end - running.shared);
        memcpy(block.free_stacks, stacks, sizeof stacks);
        block.free_stack_count = MAX_THREADS;
        run_block();
        for (const u8* slack = running.shared + shared_bytes; slack < shared_end; ++slack)
            if (*slack != POISON)
                fail("ILLEGAL_ADDRESS", "some thread wrote shared byte %td of %u", slack - running.shared,
                     shared_bytes);
    }
    if (launch.early && !waited) fail("LAUNCH_FAILED", "the kernel started early, and never waited for the one ahead");
}

// Returns null, or what went wrong.
EXPORT const char* emulator_launch(const Launch* launch) {
    static const bool prepared = prepare();
    if (!prepared) return "CUDA_ERROR_OUT_OF_MEMORY (the emulator cannot map its stacks)";
    shared_bytes = launch->shared_bytes;
    running = {0, {}, {launch->grid[0], launch->grid[1], launch->grid[2]}, shared_end - round_up(shared_bytes, 128)};
    prologue_only = launch->prologue_only, waited = false;
    block.kernel = launch->kernel, block.parameters = launch->parameters, block.warp_count = launch->threads / LANES;
    failure[0] = 0;
    launching = true;
    if (!sigsetjmp(launch_exit, 0)) run_grid(*launch);
    launching = false;
    return failure[0] ? failure : nullptr;
}

}  // namespace emulator
