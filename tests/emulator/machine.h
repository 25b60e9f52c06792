// What an emulated kernel asks of the emulator's library, which is compiled once, with optimisation.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#pragma GCC visibility push(default)
namespace emulator {

// As a default argument, this is the place of the call.
struct Site {
    const char* file;
    u32 line;
};
#define EMULATOR_CALLER ::emulator::Site site = {__builtin_FILE(), __builtin_LINE()}

struct Running {
    u32 thread, block[3], grid[3];
    u8* shared;
};
extern Running running;

[[noreturn]] void fail(const char* code, const char* format, ...) __attribute__((format(printf, 2, 3)));

void sync_block(Site site);
void sync_warp(Site site);
u32 shuffle(u32 value, u32 lane, Site site);
u32 ballot(bool condition, Site site);
u32 warp_max(u32 value, Site site);
u32 warp_sum(u32 value, Site site);
void multiply_fragments(float* c, const u32* a, u32 b0, u32 b1, Site site);
void multiply_bytes(u32* c, const u32* a, u32 b0, u32 b1, Site site);
void multiply_quarters(float* c, u32 a0, u32 a1, u32 b0, u32 b1, Site site);

void copy_now(void* destination, const void* source);
void start_copy(void* destination, const void* source);
void close_copy_batch();
void wait_for_copies(u32 pending);
void prefetch(const void* address, u32 bytes);
void wait_for_earlier_kernels();

u32 permute_bytes(u32 low, u32 high, u32 selector);
float widen(u32 half);
u32 make_pair(float low, float high);
u32 pair_add(u32 a, u32 b);
u32 pair_multiply(u32 a, u32 b);
u32 pair_multiply_add(u32 a, u32 b, u32 c);
int round_to_int(float value);
void sine_cosine(float half_turns, float& sine, float& cosine);

}  // namespace emulator
#pragma GCC visibility pop
