// Rows of the key and value cache, in each format.
#pragma once
#include "math.cuh"

// `which` is 0 for the key and 1 for the value.
DEVICE u64 cache_row(u32 position, u32 kv_head, u32 which) {
    return (u64)position * (2 * KV_HEADS * ROW_BYTES) + (2 * kv_head + which) * ROW_BYTES;
}

// By a whole warp, whose lanes hold the 32 components from `first`.
DEVICE void store_in_cache(Memory& memory, u64 row, u32 first, float value) {
    if constexpr (CACHE_BITS == 16) {
        memory.store_half(CACHE, row / 2 + first + lane(), value);
    } else {
        const float scale = max_lanes(magnitude(value)) / 127;
        memory.store<u8>(CACHE, row + first + lane(), (u8)(scale > 0 ? round_to_int(value / scale) : 0));
        if (lane() == 0) memory.store_half(CACHE, (row + HEAD_WIDTH) / 2 + first / 32, scale);
    }
}

// Eight components, kept as stored until they are needed so that the load need not be waited for.
class CachePiece {
  public:
    DEVICE void load(Memory& memory, u64 row, u32 first) {
        stored = memory.load_as<Stored>(CACHE, row + first * CACHE_BITS / 8);
        if constexpr (CACHE_BITS < 16) scale = memory.load_as<u16>(CACHE, row + HEAD_WIDTH + first / 32 * 2);
    }

    DEVICE u32 pair(u32 index) const {
        if constexpr (CACHE_BITS == 16) {
            return stored[index];
        } else {
            const u32 carried = permute_bytes(stored[index / 2] ^ 0x80808080, 0x6400, index % 2 ? 0x5352 : 0x5150);
            return pair_multiply(pair_add(carried, 0xe480e480), scale * 0x10001);  // less 1024 + 128
        }
    }

  private:
    using Stored = Vector<u32, CACHE_BITS / 4>;
    Stored stored;
    u32 scale;
};
