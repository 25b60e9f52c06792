// Rows of the KV cache, which is [cache index][KV_HEADS][key, value] rows of ROW_BYTES. A row is one of
//   CACHE_BITS 16  f16 [HEAD_WIDTH]
//   CACHE_BITS 8   signed bytes, then an f16 scale for every 32
//   CACHE_BITS 4   nibbles, which are the value plus 8, then an f16 scale for every 32. A word has eight: the even ones
//                  in its low half, and the odd ones in its high half
// Needs KV_HEADS, HEAD_WIDTH, CACHE_BITS and ROW_BYTES.
#pragma once
#include "math.cuh"

// In a quantised row, the scales follow.
constexpr u32 CODE_BYTES = HEAD_WIDTH * CACHE_BITS / 8;
// 127 * 512: the largest code times its rounded scale is then still an f16.
constexpr float LARGEST_QUANTISED = 65024;

// Pairs of f16. The last bit of 1024 is worth 1, so a code that is or-ed into it is added with no conversion.
constexpr u32 PLUS_1024 = 0x64006400, MINUS_1024_AND_128 = 0xe480e480, MINUS_1024_AND_8 = 0xe408e408;

// `which` is 0 for the key and 1 for the value.
DEVICE u64 row_offset(u32 entry, u32 kv_head, u32 which) {
    return (u64)entry * (2 * KV_HEADS * ROW_BYTES) + (2 * kv_head + which) * ROW_BYTES;
}

// By a whole warp, whose lanes hold the 32 components of the group.
DEVICE void encode_group(u8* row, u32 group, float value) {
    if constexpr (CACHE_BITS == 16) {
        ((u16*)row)[32 * group + lane()] = (u16)pack_half2(value, 0);
    } else {
        value = saturate(value, LARGEST_QUANTISED);
        const float largest = max_lanes(magnitude(value));
        float scale;
        if constexpr (CACHE_BITS == 8) {
            scale = largest / 127;
            row[32 * group + lane()] = (u8)(scale > 0 ? round_to_int(value / scale) : 0);
        } else {
            scale = (ballot(value == largest) ? largest : -largest) / -8;
            u32 word = min_u32(8 + (scale != 0 ? round_to_int(value / scale) : 0), 15)
                       << (lane() % 2 * 16 + lane() % 8 / 2 * 4);
            UNROLL for (u32 mask = 1; mask < 8; mask *= 2) word |= shuffle_xor(word, mask);
            if (lane() % 8 == 0) ((u32*)row)[4 * group + lane() / 8] = word;
        }
        if (lane() == 0) ((u16*)(row + CODE_BYTES))[group] = (u16)pack_half2(scale, 0);
    }
}

struct CacheRow {
    u32 argument;
    u64 offset;
};

// Eight components, kept as stored until they are needed so that the load need not be waited for.
struct CachePiece {
    using Stored = Vector<u32, CACHE_BITS / 4>;
    Stored stored;
    // An f16 in the low half.
    u32 scale;

    DEVICE void load(Memory& memory, CacheRow row, u32 first) {
        stored = memory.load_as<Stored>(row.argument, row.offset + first * CACHE_BITS / 8);
        if constexpr (CACHE_BITS < 16) {
            scale = memory.load_as<u16>(row.argument, row.offset + CODE_BYTES + first / 32 * 2);
        }
    }

    // Components 2 index and 2 index + 1.
    DEVICE u32 pair(u32 index) const {
        if constexpr (CACHE_BITS == 16) {
            return stored[index];
        } else if constexpr (CACHE_BITS == 8) {
            const u32 carried =
                permute_bytes(stored[index / 2] ^ 0x80808080, PLUS_1024 & 0xffff, index % 2 ? 0x5352 : 0x5150);
            return pair_multiply(pair_add(carried, MINUS_1024_AND_128), low_twice(scale));
        } else {
            const u32 carried = lop3_and_or(stored[0] >> (4 * index), 0x000f000f, PLUS_1024);
            return pair_multiply(pair_add(carried, MINUS_1024_AND_8), low_twice(scale));
        }
    }
};

// What lane t of four holds of a row, in loads that are as wide as the row's alignment allows.
class QuarterRow {
    static constexpr u32 PIECES = HEAD_WIDTH / 32;
    // So many pieces come in one load. In an int8 row those are 16 components, and the scales then take one load too.
    static constexpr u32 TOGETHER = CACHE_BITS == 8 && HEAD_WIDTH == 256 ? 2 : 1;

  public:
    static DEVICE u32 first_component(u32 piece, u32 t) {
        return 8 * ((piece / TOGETHER * 4 + t) * TOGETHER + piece % TOGETHER);
    }

    DEVICE void load(Memory& memory, CacheRow row, u32 t) {
        if constexpr (TOGETHER == 1) {
            UNROLL for (u32 i = 0; i < PIECES; ++i) pieces[i].load(memory, row, first_component(i, t));
        } else {
            const Pairs scales = memory.load_as<Pairs>(row.argument, row.offset + CODE_BYTES);
            UNROLL for (u32 i = 0; i < PIECES / 2; ++i) {
                const Pairs codes = memory.load_as<Pairs>(row.argument, row.offset + first_component(2 * i, t));
                UNROLL for (u32 word = 0; word < 4; ++word) pieces[2 * i + word / 2].stored[word % 2] = codes[word];
                pieces[2 * i].scale = scales[i];
            }
        }
    }

    DEVICE CachePiece piece(u32 index, u32 t) const {
        return TOGETHER == 1 ? pieces[index]
                             : CachePiece{pieces[index].stored, pieces[index / 2 * 2].scale >> (t / 2 * 16)};
    }

  private:
    CachePiece pieces[PIECES];
};
