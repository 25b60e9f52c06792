// kernels/cuda/sources/primitives.cuh in plain C++; that file says what each primitive does.
// It includes no standard header, since those would take longer to compile than most kernels.
#pragma once
#include "machine.h"

#define DEVICE inline
#define DEVICE_TABLE const
#define OFFSET_OF __builtin_offsetof
#define UNROLL
#define NO_UNROLL
#define KERNEL(name, threads, blocks_per_multiprocessor)                                         \
    extern "C" __attribute__((visibility("default"))) const u32 emulator_most_threads = threads; \
    extern "C" __attribute__((visibility("default"))) void name(const Parameters& parameters)

DEVICE u32 thread_index() { return emulator::running.thread; }
DEVICE u32 block_x() { return emulator::running.block[0]; }
DEVICE u32 block_y() { return emulator::running.block[1]; }
DEVICE u32 block_z() { return emulator::running.block[2]; }
DEVICE u32 blocks_x() { return emulator::running.grid[0]; }
DEVICE u32 blocks_y() { return emulator::running.grid[1]; }
DEVICE u8* shared_memory() { return emulator::running.shared; }

DEVICE void sync_block(EMULATOR_CALLER) { emulator::sync_block(site); }
DEVICE void sync_warp(EMULATOR_CALLER) { emulator::sync_warp(site); }
DEVICE u32 shuffle(u32 value, u32 lane, EMULATOR_CALLER) { return emulator::shuffle(value, lane, site); }
DEVICE u32 shuffle_xor(u32 value, u32 mask, EMULATOR_CALLER) {
    return emulator::shuffle(value, emulator::running.thread ^ mask, site);
}
DEVICE u32 ballot(bool condition, EMULATOR_CALLER) { return emulator::ballot(condition, site); }
DEVICE u32 warp_max_unsigned(u32 value, EMULATOR_CALLER) { return emulator::warp_max(value, site); }
DEVICE u32 warp_sum_unsigned(u32 value, EMULATOR_CALLER) { return emulator::warp_sum(value, site); }

// Threads take turns only at barriers and collectives, so these need no lock.
DEVICE u32 shared_atomic_add(u32* address, u32 value) { return (*address += value) - value; }
DEVICE u32 atomic_exchange_if_zero(u32* address, u32 value) {
    const u32 before = *address;
    if (before == 0) *address = value;
    return before;
}

DEVICE u32 in_register(u32 constant) { return constant; }
DEVICE void compute_by_now(u32&) {}
DEVICE void compute_by_now(float&) {}
DEVICE void use_now(u32) {}

// The host cannot run beside an emulated kernel. So a kernel that waits for it gives up, and starts again when the host
// next asks after its stream. Only if that keeps happening does time pass.
static u64 fruitless_waits;
DEVICE u32 load_flag(const u32* address) {
    if (*address) fruitless_waits = 0;
    return *address;
}
DEVICE void set_flag(u32* address) { *address = 1; }
DEVICE u64 waiting_nanoseconds() {
    if (++fruitless_waits < 64) emulator::fail("NOT_READY", "it waits for the host");
    return fruitless_waits * 1000000;
}

DEVICE u32 count_ones(u32 value) { return __builtin_popcount(value); }
DEVICE u32 leading_zeros(u32 value) { return value ? __builtin_clz(value) : 32; }
using emulator::permute_bytes;
DEVICE u32 dot_bytes(u32 a, u32 b, u32 sum) {
    for (u32 bit = 0; bit < 32; bit += 8) sum += (a >> bit & 255) * (b >> bit & 255);
    return sum;
}
DEVICE u32 high_half(u32 word) { return word >> 16; }
DEVICE u32 lop3_and_or(u32 value, u32 mask, u32 fill) { return (value & mask) | fill; }

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float exponential(float value) { return __builtin_expf(value); }
DEVICE float logarithm(float value) { return __builtin_logf(value); }
DEVICE float log_one_plus(float value) { return __builtin_log1pf(value); }
DEVICE float square_root(float value) { return __builtin_sqrtf(value); }
DEVICE float inverse_root(float value) { return 1 / __builtin_sqrtf(value); }
DEVICE float divide_roughly(float a, float b) { return a / b; }
DEVICE float max_f32(float a, float b) { return a > b || b != b ? a : b; }
DEVICE float magnitude(float value) { return __builtin_fabsf(value); }
DEVICE float saturate(float value, float limit) { return value > limit ? limit : value < -limit ? -limit : value; }
using emulator::round_to_int;
DEVICE double round_to_whole(double value) { return __builtin_rint(value); }
using emulator::sine_cosine;

DEVICE u32 pack_half2_in_range(float low, float high) { return emulator::make_pair(low, high); }
DEVICE u32 pack_half2(float low, float high) {
    return emulator::make_pair(saturate(low, 65504), saturate(high, 65504));
}
DEVICE float low_of(u32 pair) { return emulator::widen(pair & 0xffff); }
DEVICE float high_of(u32 pair) { return emulator::widen(pair >> 16); }
DEVICE u32 low_twice(u32 pair) { return (pair & 0xffff) * 0x10001; }
using emulator::pair_add;
using emulator::pair_multiply;
using emulator::pair_multiply_add;

#if MMA_DEPTH
DEVICE void multiply_fragments(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, EMULATOR_CALLER) {
    emulator::multiply_fragments(c, a, b0, b1, site);
}
DEVICE void multiply_short_fragments(float (&c)[4], u32 a0, u32 a1, u32 b, EMULATOR_CALLER) {
    multiply_fragments(c, {a0, a1, 0, 0}, b, 0, site);
}
DEVICE void multiply_bytes(u32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, EMULATOR_CALLER) {
    emulator::multiply_bytes(c, a, b0, b1, site);
}
DEVICE void multiply_bytes(u32 (&c)[4], u32 a0, u32 a1, u32 b, EMULATOR_CALLER) {
    multiply_bytes(c, {a0, a1, 0, 0}, b, 0, site);
}
#else
DEVICE void multiply_quarters(float (&c)[8], u32 a0, u32 a1, u32 b0, u32 b1, EMULATOR_CALLER) {
    emulator::multiply_quarters(c, a0, a1, b0, b1, site);
}
#endif

DEVICE void publish_to_wgmma() {}
#if MMA_DEPTH
DEVICE u64 describe_swizzled(const void* first, u32 stride) {
    return (u64)stride << 32 | ((const u8*)first - shared_memory()) / 16;
}
DEVICE void begin_wgmma_batch() {}

// A wgmma is done at once. But each thread notes the words of B that it read, and they must not change until its wait.
static struct WgmmaReads {
    static constexpr u32 BATCHES = 2, WORDS = 128;
    struct {
        u32 count, offsets[WORDS], words[WORDS];
    } batches[BATCHES];
    u32 closed, ended;
} wgmma_reads[1024];

template <u32 SUMS> DEVICE void start_wgmma(float (&c)[SUMS], const u32 (&a)[4], u64 b, EMULATOR_CALLER) {
    WgmmaReads& own = wgmma_reads[thread_index()];
    auto& batch = own.batches[own.closed % own.BATCHES];
    if (own.closed - own.ended == own.BATCHES || batch.count + SUMS / 2 > own.WORDS) {
        emulator::fail("ILLEGAL_INSTRUCTION", "too many wgmma are under way");
    }
    for (u32 i = 0; i < SUMS / 2; ++i, ++batch.count) {
        const u32 lane = thread_index() % 32;
        const u32 plain = (u32)b * 16 + i / 2 * (b >> 32) + lane / 4 * 128 + i % 2 * 16 + lane % 4 * 4;
        const u32 offset = plain ^ (plain / 128 % 8 * 16);
        batch.offsets[batch.count] = offset;
        batch.words[batch.count] = *(const u32*)(shared_memory() + offset);
        const u32* pair = batch.words + batch.count - 1;
        if (i % 2) emulator::multiply_fragments(c + i / 2 * 4, a, pair[0], pair[1], site);
    }
}
DEVICE void close_wgmma_batch() { ++wgmma_reads[thread_index()].closed; }
template <int LEFT> DEVICE void wait_for_wgmma() {
    for (WgmmaReads& own = wgmma_reads[thread_index()]; own.closed - own.ended > LEFT; ++own.ended) {
        for (auto& batch = own.batches[own.ended % own.BATCHES]; batch.count; --batch.count) {
            if (*(const u32*)(shared_memory() + batch.offsets[batch.count - 1]) != batch.words[batch.count - 1]) {
                emulator::fail("ILLEGAL_ADDRESS", "shared memory changed under a wgmma");
            }
        }
    }
}
#endif

template <int COUNT> DEVICE void load_weight_words(u32 (&words)[COUNT], const void* address) {
    static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4);
    if ((u64)address % sizeof words)
        emulator::fail("MISALIGNED_ADDRESS", "%d words are loaded from %p", COUNT, address);
    __builtin_memcpy(words, address, sizeof words);
}
DEVICE u32 load_weight_u16(const void* address) { return *(const u16*)address; }

DEVICE void start_copy(void* destination, const void* source, bool wanted) {
    (HAS_ASYNC_COPY ? emulator::start_copy : emulator::copy_now)(destination, wanted ? source : nullptr);
}
using emulator::close_copy_batch;
template <int PENDING> DEVICE void wait_for_copies() { emulator::wait_for_copies(PENDING); }

DEVICE void prefetch_to_l2(const void* address) { emulator::prefetch(address, 16); }
DEVICE void let_later_kernels_start() {}
using emulator::wait_for_earlier_kernels;
