// FlashAttention-2 for a block of query rows that share their keys and values. Each warp keeps ROW_TILES tiles of 16
// rows in registers, with their outputs. The block brings 32 keys at a time into shared memory as f16, whatever their
// format, and then their values, transposed. Each is on its way while the other is multiplied.
//
// Constants  HEAD_WIDTH (a multiple of 8), ROW_TILES, SCALE (of the scores)
// Shared     KEY_TILE    f16 [PIECES][key][32 components]
//            VALUE_TILE  f16 [CHUNKS][8 components][key], each chunk padded to VALUE_CHUNK_WORDS
#pragma once
#include "tensor_cores.cuh"

constexpr u32 FLASH_KEYS = 32, BLOCK_ROWS = 16 * ROW_TILES * WARPS;
// A head in chunks of 8 components, which is what a lane loads, and in pieces of 32.
constexpr u32 CHUNKS = HEAD_WIDTH / 8, PIECES = divide_up(HEAD_WIDTH, 32);
// The padding puts the four chunks that a warp stores at once into different banks.
constexpr u32 VALUE_CHUNK_WORDS = 8 * FLASH_KEYS / 2 + 8;

static_assert(KEY_TILE_BYTES >= PIECES * FLASH_KEYS * 32 * sizeof(u16));
static_assert(VALUE_TILE_BYTES >= CHUNKS * VALUE_CHUNK_WORDS * sizeof(u32));

// Eight f16 components, for keys and values that are stored so.
struct HalfChunk {
    Pairs stored;

    DEVICE u32 pair(u32 index) const { return stored[index]; }
};

// A thread's share of a tile between its load and its store. An item is one chunk of TOGETHER neighbouring keys.
// `Chunk::pair(i)` gives components 2 i and 2 i + 1.
template <class Chunk, u32 TOGETHER> class TileShare {
  public:
    // `load_chunk(key, first component)` is asked only for keys below `count`: the last stands in for later ones.
    template <class Load> DEVICE void load(Load load_chunk, u32 first_key, u32 count) {
        each([&](Chunk(&own)[TOGETHER], u32 key, u32 chunk) {
            UNROLL for (u32 i = 0; i < TOGETHER; ++i) {
                own[i] = load_chunk(min_u32(first_key + key + i, count - 1), 8 * min_u32(chunk, CHUNKS - 1));
            }
        });
    }

    // Chunks past the head's end repeat its last, and meet queries of zero.
    DEVICE void store_keys() {
        each([&](Chunk(&own)[TOGETHER], u32 key, u32 chunk) {
            shared_at<Pairs>(KEY_TILE_AT)[(chunk / 4 * FLASH_KEYS + key) * 4 + chunk % 4] = {
                own[0].pair(0), own[0].pair(1), own[0].pair(2), own[0].pair(3)};
        });
    }

    DEVICE void store_values() {
        // For permute_bytes: the low halves of two pairs, and their high halves.
        constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
        each([&](Chunk(&own)[TOGETHER], u32 key, u32 chunk) {
            if (CHUNKS % 4 && chunk >= CHUNKS) return;
            u32* words = shared_at<u32>(VALUE_TILE_AT) + chunk * VALUE_CHUNK_WORDS + key / 2;
            UNROLL for (u32 i = 0; i < 8; ++i) {
                words[i * FLASH_KEYS / 2] =
                    permute_bytes(own[0].pair(i / 2), own[1].pair(i / 2), i % 2 ? HIGH_HALVES : LOW_HALVES);
            }
        });
    }

  private:
    static constexpr u32 PIECE_ITEMS = 4 * FLASH_KEYS / TOGETHER, ITEMS = PIECES * PIECE_ITEMS;
    static constexpr u32 ROUNDS = divide_up(ITEMS, THREADS);
    Chunk chunks[ROUNDS][TOGETHER];

    // Four neighbouring lanes take one piece of a key.
    template <class Action> DEVICE void each(Action action) {
        UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
            const u32 item = round * THREADS + thread_index();
            if (ITEMS % THREADS == 0 || item < ITEMS) {
                action(chunks[round], item % PIECE_ITEMS / 4 * TOGETHER, item / PIECE_ITEMS * 4 + item % 4);
            }
        }
    }
};

// One tile of 16 rows. A lane has a part of rows g and g + 8, which are its halves 0 and 1.
struct RowTile {
    // Both operands take a piece's components in the same order, so a lane can load eight neighbours.
    Pairs queries[2][PIECES];
    u32 visible[2];
    float outputs[CHUNKS][4] = {}, best[2] = {LOWEST, LOWEST}, total[2] = {};
    // Column 2 t + e of matmul m is key 8 t + 2 m + e, so a lane ends with eight neighbouring keys.
    float scores[4][4];
    // Those as the A fragments of two steps of 16 keys.
    u32 weights[2][4];

    // The online softmax, from `scores` to `weights`. Until a row has seen a key it adds rubbish, which that key's
    // rescaling takes to 0.
    template <class Mask> DEVICE void weigh(u32 first_key, Mask mask) {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            const u32 bits = mask(half, first_key + 8 * MMA_THREAD);
            float own[8], new_best = best[half];
            UNROLL for (u32 i = 0; i < 8; ++i) {
                const bool is_seen = first_key + 8 * MMA_THREAD + i < visible[half] && (bits >> i & 1);
                own[i] = is_seen ? SCALE * scores[i / 2][2 * half + i % 2] : LOWEST;
                new_best = max_f32(new_best, own[i]);
            }
            new_best = max_lanes<4>(new_best);
            // Deep in a context, the largest score seldom changes.
            if (ballot(new_best > best[half])) {
                const float rescale = exponential(best[half] - new_best);
                total[half] *= rescale;
                UNROLL for (u32 i = 0; i < 2 * CHUNKS; ++i) outputs[i / 2][2 * half + i % 2] *= rescale;
            }
            best[half] = new_best;
            UNROLL for (u32 m = 0; m < 4; ++m) {
                const float first = exponential(own[2 * m] - new_best), second = exponential(own[2 * m + 1] - new_best);
                total[half] += first + second;
                weights[m / 2][m % 2 * 2 + half] = pack_half2_in_range(first, second);
            }
        }
    }
};

DEVICE void score_keys(RowTile (&tiles)[ROW_TILES]) {
    const Pairs* keys = shared_at<Pairs>(KEY_TILE_AT) + (MMA_GROUP / 2 * 8 + MMA_GROUP % 2) * 4 + MMA_THREAD;
    UNROLL for (u32 i = 0; i < 16 * ROW_TILES; ++i) tiles[i / 16].scores[i / 4 % 4][i % 4] = 0;
    UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
        UNROLL for (u32 m = 0; m < 4; ++m) {
            const Pairs key = keys[(piece * FLASH_KEYS + 2 * m) * 4];
            UNROLL for (u32 i = 0; i < 2 * ROW_TILES; ++i) {
                const Pairs &upper = tiles[i / 2].queries[0][piece], &lower = tiles[i / 2].queries[1][piece];
                const u32 at = i % 2 * 2;
                multiply_accumulate(tiles[i / 2].scores[m], {upper[at], lower[at], upper[at + 1], lower[at + 1]},
                                    key[at], key[at + 1]);
            }
        }
    }
}

DEVICE void add_values(RowTile (&tiles)[ROW_TILES]) {
    UNROLL for (u32 chunk = 0; chunk < CHUNKS; ++chunk) {
        const Pairs values = shared_at<Pairs>(VALUE_TILE_AT + 4 * chunk * VALUE_CHUNK_WORDS)[lane()];
        UNROLL for (u32 i = 0; i < 2 * ROW_TILES; ++i) {
            multiply_accumulate(tiles[i / 2].outputs[chunk], tiles[i / 2].weights[i % 2], values[i % 2 * 2],
                                values[i % 2 * 2 + 1]);
        }
    }
}

struct NoMask {
    DEVICE u32 operator()(u32, u32) const { return 255; }
};

// The whole block calls this, for its first `rows` rows, which see at most `count` keys. Components are multiples of 8.
//   query(row, component)       gives Pairs
//   visible(row)                gives how many keys the row sees, from the first; at least one
//   key(index, component)       gives a HalfChunk or the like, as does value()
//   finish(row, component, a, b)  gets the outputs at an even component and the next
//   mask(row, key)              optional: a bit for each of eight keys, without which the row does not see it after all
template <class Query, class Visible, class Key, class Value, class Finish, class Mask = NoMask>
DEVICE void flash_attention(u32 rows, u32 count, Query query, Visible visible, Key key, Value value, Finish finish,
                            Mask mask = {}) {
    const auto row_of = [](u32 i) { return 16 * ROW_TILES * warp() + 8 * i + MMA_GROUP; };
    TileShare<decltype(key(0, 0)), 1> keys;
    TileShare<decltype(value(0, 0)), 2> values;
    keys.load(key, 0, count);
    RowTile tiles[ROW_TILES];
    UNROLL for (u32 i = 0; i < 2 * ROW_TILES; ++i) {
        const u32 row = min_u32(row_of(i), rows - 1);
        tiles[i / 2].visible[i % 2] = visible(row);
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            const u32 component = 32 * piece + 8 * MMA_THREAD;
            tiles[i / 2].queries[i % 2][piece] = component < HEAD_WIDTH ? query(row, component) : Pairs{};
        }
    }

    // Each barrier completes one tile in shared memory, and frees the other.
    NO_UNROLL for (u32 first = 0; first < count; first += FLASH_KEYS) {
        keys.store_keys();
        values.load(value, first, count);
        sync_block();
        score_keys(tiles);
        UNROLL for (u32 i = 0; i < ROW_TILES; ++i) {
            tiles[i].weigh(first,
                           [&](u32 half, u32 key) { return mask(min_u32(row_of(2 * i + half), rows - 1), key); });
        }
        values.store_values();
        keys.load(key, first + FLASH_KEYS, count);
        sync_block();
        add_values(tiles);
    }

    UNROLL for (u32 i = 0; i < 2 * ROW_TILES; ++i) {
        const float factor = 1 / sum_lanes<4>(tiles[i / 2].total[i % 2]);
        if (row_of(i) >= rows) continue;
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; ++chunk) {
            const float* pair = tiles[i / 2].outputs[chunk] + i % 2 * 2;
            finish(row_of(i), 8 * chunk + 2 * MMA_THREAD, pair[0] * factor, pair[1] * factor);
        }
    }
}
