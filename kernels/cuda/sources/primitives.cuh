// Every hardware primitive that the kernels use. The GPU emulator implements this same header in plain C++.
// Variants are chosen by the capability macros that the compiler sets, never by __CUDA_ARCH__, so that an older
// GPU's variant can be tried on a newer one:
//   MMA_DEPTH              16 from Ampere on, 8 on Turing, 0 on Volta
//   HAS_ASYNC_COPY         from Ampere on, with warp reductions
//   HAS_DEPENDENT_LAUNCH   from Hopper on
//   WEIGHTS_PASS_ONCE      in decode steps
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define DEVICE_TABLE __device__ const
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// Followed by the kernel's body, which sees `parameters`.
#define KERNEL(name, threads, blocks_per_multiprocessor)                             \
    extern "C" __global__ void __launch_bounds__(threads, blocks_per_multiprocessor) \
        name(const __grid_constant__ Parameters parameters)

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_x() { return blockIdx.x; }
DEVICE u32 block_y() { return blockIdx.y; }
DEVICE u32 block_z() { return blockIdx.z; }
DEVICE u32 blocks_x() { return gridDim.x; }
DEVICE u32 blocks_y() { return gridDim.y; }

// The block's dynamic shared memory; kernels have no other.
DEVICE u8* shared_memory() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return dynamic_shared;
}

// Threads that have returned no longer count.
DEVICE void sync_block() { __syncthreads(); }

// All 32 lanes take part in each of these.
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 ballot(bool condition) { return __ballot_sync(~0u, condition); }
DEVICE u32 warp_max_unsigned(u32 value) {
#if HAS_ASYNC_COPY
    return __reduce_max_sync(~0u, value);
#else
    UNROLL for (u32 mask = 16; mask; mask /= 2) value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}
DEVICE u32 warp_sum_unsigned(u32 value) {
#if HAS_ASYNC_COPY
    return __reduce_add_sync(~0u, value);
#else
    UNROLL for (u32 mask = 16; mask; mask /= 2) value += shuffle_xor(value, mask);
    return value;
#endif
}

DEVICE u32 shared_atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
// Returns what was there. Only ever reached on a fault, so it may be slow; the address is host memory.
DEVICE u32 atomic_exchange_if_zero(u32* address, u32 value) { return atomicCAS(address, 0, value); }

// A flag in pinned memory. Whoever sees it set also sees what was written before, by the host or by the setter's block
// ahead of a barrier.
DEVICE u32 load_flag(const u32* address) {
    u32 value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}
DEVICE void set_flag(u32* address) { asm volatile("st.release.sys.global.u32 [%0], 1;" ::"l"(address) : "memory"); }
// The clock of a loop that waits for the host. Such a loop comes before all that its kernel cannot do twice.
DEVICE u64 waiting_nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

DEVICE u32 count_ones(u32 value) { return __popc(value); }
DEVICE u32 leading_zeros(u32 value) { return __clz(value); }
// Byte i of the result is byte `(selector >> 4 i) & 7` of `high:low`, or that byte's sign if the nibble's top bit is
// set.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}
// sum plus the products of the four unsigned bytes. It runs beside the pipeline of shifts and masks.
DEVICE u32 dot_bytes(u32 a, u32 b, u32 sum) { return __dp4a(a, b, sum); }
// word >> 16, in that other pipeline.
DEVICE u32 high_half(u32 word) { return __dp2a_lo(word, 0x100u, 0u); }
// (value & mask) | fill, in one instruction even when both are constants.
DEVICE u32 lop3_and_or(u32 value, u32 mask, u32 fill) {
    u32 result;
    // 0xea is the truth table of (a & b) | c.
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(fill));
    return result;
}

// A constant that the assembler will keep in a register, and not make anew before each use. Blocks have no y.
DEVICE u32 in_register(u32 constant) { return constant + threadIdx.y; }
// Keeps the compiler from putting off the work that gives `value`.
DEVICE void compute_by_now(u32& value) { asm volatile("" : "+r"(value)); }
DEVICE void compute_by_now(float& value) { asm volatile("" : "+f"(value)); }
// The same for the assembler, which only a use stops. Blocks have no y, so this one does nothing.
DEVICE void use_now(u32 value) {
    if (value & threadIdx.y) __trap();
}

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE float exponential(float value) {
    constexpr float LOG2_E = 1.44269504f;
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value * LOG2_E));
    return result;
}
DEVICE float logarithm(float value) { return logf(value); }
DEVICE float log_one_plus(float value) { return log1pf(value); }
DEVICE float square_root(float value) { return sqrtf(value); }
DEVICE float inverse_root(float value) {
    float result;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}
DEVICE float divide_roughly(float a, float b) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    return a * inverse;
}
DEVICE float max_f32(float a, float b) { return fmaxf(a, b); }
DEVICE float magnitude(float value) { return fabsf(value); }
// Keeps a NaN, which fminf and fmaxf would drop.
DEVICE float saturate(float value, float limit) { return fabsf(value) > limit ? copysignf(limit, value) : value; }
DEVICE int round_to_int(float value) { return __float2int_rn(value); }
DEVICE double round_to_whole(double value) { return rint(value); }
// Of the angle pi * half_turns.
DEVICE void sine_cosine(float half_turns, float& sine, float& cosine) { sincospif(half_turns, &sine, &cosine); }

constexpr float LARGEST_F16 = 65504;

// A pair is a half2: two f16 in a word, the first in the low bits. All of these round to nearest even, once.
// This one is for weights. A value beyond the range becomes infinite.
DEVICE u32 pack_half2_in_range(float low, float high) {
    u32 pair;
#if HAS_ASYNC_COPY
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}
// A value beyond the range becomes the largest of its sign, and a NaN stays one.
DEVICE u32 pack_half2(float low, float high) {
#if HAS_ASYNC_COPY
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    return pack_half2_in_range(saturate(low, LARGEST_F16), saturate(high, LARGEST_F16));
#endif
}
DEVICE float low_of(u32 pair) {
    float value;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(value) : "r"(pair));
    return value;
}
DEVICE float high_of(u32 pair) {
    float value;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(pair));
    return value;
}
// An instruction that takes this as an operand needs none ahead of it.
DEVICE u32 low_twice(u32 pair) {
    u32 result;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(result) : "r"(pair));
    return result;
}
DEVICE u32 pair_add(u32 a, u32 b) {
    u32 result;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}
DEVICE u32 pair_multiply(u32 a, u32 b) {
    u32 result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}
DEVICE u32 pair_multiply_add(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

#if MMA_DEPTH
// The first eight depths of multiply_fragments.
DEVICE void multiply_short_fragments(float (&c)[4], u32 a0, u32 a1, u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
}

// C[16][8] += A[16][16] B[16][8], over the whole warp, from pairs into f32. With g = lane / 4 and t = lane % 4:
//   a[0], a[1]: rows g and g + 8 at depths 2t, 2t + 1     a[2], a[3]: the same at depths 2t + 8, 2t + 9
//   b0, b1: column g at those two pairs of depths         c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
DEVICE void multiply_fragments(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if MMA_DEPTH == 16
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    multiply_short_fragments(c, a[0], a[1], b0);
    multiply_short_fragments(c, a[2], a[3], b1);
#endif
}

// The same product from signed bytes into 32-bit integers. A word has depths 4t to 4t + 3, of rows g and g + 8 of A and
// of column g of B.
DEVICE void multiply_bytes(u32 (&c)[4], u32 a0, u32 a1, u32 b) {
#if MMA_DEPTH == 16
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
#else
    UNROLL for (int half = 0; half < 2; ++half) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(c[2 * half]), "+r"(c[2 * half + 1])
            : "r"(half ? a1 : a0), "r"(b));
    }
#endif
}
// At depth 32: a[2], a[3] and b1 have the second 16.
DEVICE void multiply_bytes(u32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if MMA_DEPTH == 16
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    multiply_bytes(c, a[0], a[1], b0);
    multiply_bytes(c, a[2], a[3], b1);
#endif
}
#else
// Four times C[8][8] += A[8][4] B[4][8], each in the eight lanes that agree in lane / 4 % 4. With h = lane / 16 * 4:
//   a0, a1: row h + lane % 4       b0, b1: that column       c[i]: (h + (i & 2) + lane % 2, (i & 5) + (lane & 2))
DEVICE void multiply_quarters(float (&c)[8], u32 a0, u32 a1, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "
        "{%0,%1,%2,%3,%4,%5,%6,%7};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
        : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}
#endif

// wgmma, which only sm_90a has. The four warps of a warpgroup call these together.
// B's first 16 depths in shared memory. A column has 128 bytes, whose pieces of 16 are swizzled by its index in its 8.
// Each 8 columns start at a multiple of 1024 bytes, `stride` apart. Adding 1 to the result moves `first` by 16 bytes.
DEVICE u64 describe_swizzled(const void* first, u32 stride) {
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62, UNUSED_STRIDE = 1 << 16;
    return SWIZZLE_128_BYTES | (u64)(stride / 16) << 32 | UNUSED_STRIDE | (u32)__cvta_generic_to_shared(first) / 16;
}
// Comes between a thread's copies to shared memory and the barrier after which wgmma reads them.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Comes after all writes to the batch's registers.
DEVICE void begin_wgmma_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// For each warp, multiply_fragments with each 8 of B's columns. It may use its operands until wait_for_wgmma.
#define WGMMA(columns, sums, a_and_b, ...)                                                               \
    DEVICE void start_wgmma(float (&c)[columns / 2], const u32(&a)[4], u64 b) {                          \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" sums "}, " a_and_b \
                     ", 1, 1, 1, 0;"                                                                     \
                     : __VA_ARGS__                                                                       \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                              \
    }
#define FOUR(at) "+f"(c[at]), "+f"(c[at + 1]), "+f"(c[at + 2]), "+f"(c[at + 3])
#define SIXTEEN(at) FOUR(at), FOUR(at + 4), FOUR(at + 8), FOUR(at + 12)
#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_32 SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_48 SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_64 SUMS_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
WGMMA(32, SUMS_16, "{%16,%17,%18,%19}, %20", SIXTEEN(0))
WGMMA(64, SUMS_32, "{%32,%33,%34,%35}, %36", SIXTEEN(0), SIXTEEN(16))
WGMMA(96, SUMS_48, "{%48,%49,%50,%51}, %52", SIXTEEN(0), SIXTEEN(16), SIXTEEN(32))
WGMMA(128, SUMS_64, "{%64,%65,%66,%67}, %68", SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48))
#undef SIXTEEN
#undef FOUR
DEVICE void close_wgmma_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Returns when at most LEFT closed batches are still under way.
template <int LEFT> DEVICE void wait_for_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// Loads of weights; `words` is aligned to its own size. They are not marked as constant data, because the assembler
// would then move them behind wait_for_earlier_kernels. Where a kernel reads each weight once (WEIGHTS_PASS_ONCE), they
// are the first to leave L2, which keeps code and activations there.
#if HAS_ASYNC_COPY && WEIGHTS_PASS_ONCE
#define LOAD_WEIGHTS(kind, operands)                                                        \
    "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; ld.global" kind \
    ".L2::cache_hint " operands ", policy;}"
#else
#define LOAD_WEIGHTS(kind, operands) "ld.global" kind " " operands ";"
#endif
DEVICE void load_weight_words(u32 (&words)[4], const void* address) {
    asm volatile(LOAD_WEIGHTS(".L1::no_allocate.v4.u32", "{%0,%1,%2,%3}, [%4]")
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
}
DEVICE void load_weight_words(u32 (&words)[2], const void* address) {
    asm volatile(LOAD_WEIGHTS(".v2.u32", "{%0,%1}, [%2]") : "=r"(words[0]), "=r"(words[1]) : "l"(address));
}
DEVICE void load_weight_words(u32 (&words)[1], const void* address) {
    asm volatile(LOAD_WEIGHTS(".u32", "%0, [%1]") : "=r"(words[0]) : "l"(address));
}
DEVICE u32 load_weight_u16(const void* address) {
    u32 value;
    asm volatile(LOAD_WEIGHTS(".u16", "%0, [%1]") : "=r"(value) : "l"(address));
    return value;
}

// Copies 16 bytes to shared memory, or zeros if they are not `wanted`. They are there after wait_for_copies.
// It takes no cache hint: with one, NVRTC 12.9 and 13.0 can assemble an instruction that sm_90 rejects.
DEVICE void start_copy(void* destination, const void* source, bool wanted) {
#if HAS_ASYNC_COPY
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((u32)__cvta_generic_to_shared(destination)),
                 "l"(source), "r"(wanted ? 16 : 0)
                 : "memory");
#else
    *(uint4*)destination = wanted ? *(const uint4*)source : uint4{};
#endif
}
DEVICE void close_copy_batch() {
#if HAS_ASYNC_COPY
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
// Returns when at most LEFT of this thread's closed batches are still under way.
template <int LEFT> DEVICE void wait_for_copies() {
#if HAS_ASYNC_COPY
    asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
#endif
}

// A hint that this line of 128 bytes will be read soon. Hopper's bulk prefetch holds up the kernels around it.
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Programmatic dependent launch: a kernel starts while the one before it still runs.
DEVICE void let_later_kernels_start() {
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// Before this a kernel may read only weights, and write only shared memory.
DEVICE void wait_for_earlier_kernels() {
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
