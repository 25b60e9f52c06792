// RMSNorm and RoPE for a run's heads. Keys and values go into the KV cache, and queries become f16. With sparse
// attention it does the same for the indexer, which keeps a key for each complete BLOCK of positions: the mean of its
// raw keys.
//
// Arguments  KEYS, VALUES             f32 [T][KV_HEADS][HEAD_WIDTH]
//            CACHE                    written; see cache.cuh
//   optional QUERIES                  f32 [T][HEADS][HEAD_WIDTH]; if GATED, a gate of that width follows each head
//            READY_QUERIES            f16 [T][HEADS][HEAD_WIDTH], written
//            KEY_NORM_WEIGHT          f32 [HEAD_WIDTH], as is QUERY_NORM_WEIGHT; without one there is no norm
//            ROPE_FACTORS             f32 [ROPE_WIDTH / 2], which divide the angles
//            STAGED                   a copy of a paged cache on the GPU, written too
//            DIRECTORY                of a paged cache, updated; see page.cuh
//   indexer  RAW_KEYS                 f32 [T][INDEX_WIDTH]
//            RAW_KEY_RING             f32 [sequence][RING_LENGTH][INDEX_WIDTH], updated
//            ROPE_RING                RopePositions [sequence][RING_LENGTH], updated; optional
//            BLOCK_KEYS               f16 [block][INDEX_WIDTH], written
//            INDEX_QUERIES            f32 [T][INDEX_HEADS][INDEX_WIDTH]
//            READY_INDEX_QUERIES      f16 of that shape, written
//            INDEX_KEY_NORM_WEIGHT    f32 [INDEX_WIDTH], as is INDEX_QUERY_NORM_WEIGHT
// Constants  The sizes above, those of cache.cuh, GATED, BLOCK and EPSILON
//            ROPE_WIDTH               how many of a head's first components are rotated
//            ROPE_INTERLEAVED         pairs are (2 i, 2 i + 1), and not (i, i + ROPE_WIDTH / 2)
//            TURNS_PER_POSITION       f64 [ROPE_WIDTH / 2]: each pair's frequency
//            ROPE_AXES                u8 [ROPE_WIDTH / 2]: which of the three rope positions it follows
//            ROPE_MAGNITUDE           multiplies the rotated components
//            HADAMARD_WIDTH           of the transform for queries and keys, or 1; HADAMARD_SCALE is its inverse root
// Grid       x: four jobs, y: token. 128 threads, a warp for each job. The jobs are the keys and values, the queries,
//            the indexer's queries, and the block key.
// Shared     PARTNERS                 f32 [WARPS][ROPE_WIDTH, rounded up to 32]: a head before its rotation
//            KV_ROWS                  u8 [WARPS][ROW_BYTES]: a row on its way to the cache
#include "attention/cache.cuh"

// Time, height, width, and an unused word.
using RopePositions = Vector<u32, 4>;

DEVICE RopePositions rope_positions(const Row& row) { return {row.rope[0], row.rope[1], row.rope[2], 0}; }

// Lane l holds components l, l + 32, and so on.
template <u32 WIDTH> struct Head {
    static constexpr u32 HELD = WIDTH / 32;
    float at[HELD] = {};

    DEVICE void add(Memory& memory, u32 argument, u32 row, float factor = 1) {
        UNROLL for (u32 i = 0; i < HELD; ++i) {
            at[i] += factor * memory.load<float>(argument, row * WIDTH + 32 * i + lane());
        }
    }

    DEVICE void normalise_and_rotate(Memory& memory, u32 norm_weight, RopePositions positions) {
        if (present(norm_weight)) {
            float square = 0;
            Head norm_weights;
            norm_weights.add(memory, norm_weight, 0);
            UNROLL for (u32 i = 0; i < HELD; ++i) square += at[i] * at[i];
            const float norm = inverse_root(sum_lanes(square) * (1.0f / WIDTH) + EPSILON);
            UNROLL for (u32 i = 0; i < HELD; ++i) at[i] *= norm * norm_weights.at[i];
        }
        constexpr u32 ROTATED = divide_up(ROPE_WIDTH, 32), HALF = ROPE_WIDTH / 2;
        float* partners = shared_at<float>(PARTNERS_AT) + warp() * 32 * ROTATED;
        UNROLL for (u32 i = 0; i < ROTATED; ++i) partners[32 * i + lane()] = at[i];
        sync_warp();
        UNROLL for (u32 i = 0; i < ROTATED; ++i) {
            const u32 own = 32 * i + lane(), pair = ROPE_INTERLEAVED ? own / 2 : own % HALF;
            if (own >= ROPE_WIDTH) continue;
            const bool second = ROPE_INTERLEAVED ? own % 2 : own >= HALF;
            const u32 axis = ROPE_AXES[pair],
                      position = axis == 0 ? positions[0] : (axis == 1 ? positions[1] : positions[2]);
            // In f64, since an f32 angle is off by a hundredth of a radian at the end of a long context.
            double turns = position * TURNS_PER_POSITION[pair];
            if (present(ROPE_FACTORS)) turns /= memory.load<float>(ROPE_FACTORS, pair);
            float sine, cosine;
            sine_cosine(2 * float(turns - round_to_whole(turns)), sine, cosine);
            const float partner = partners[ROPE_INTERLEAVED ? (own ^ 1) : (second ? pair : pair + HALF)];
            at[i] = ROPE_MAGNITUDE * (at[i] * cosine + partner * (second ? sine : -sine));
        }
    }

    // Multiplies by the Hadamard matrix of HADAMARD_WIDTH.
    DEVICE void hadamard() {
        if constexpr (HADAMARD_WIDTH > 1) {
            UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
                UNROLL for (u32 i = 0; i < HELD; ++i) {
                    at[i] = shuffle_xor(at[i], distance) + ((lane() & distance) ? -at[i] : at[i]);
                }
            }
            UNROLL for (u32 distance = 1; distance < HADAMARD_WIDTH / 32; distance *= 2) {
                UNROLL for (u32 i = 0; i < HELD; ++i) {
                    if (!(i & distance)) {
                        const float first = at[i], second = at[i + distance];
                        at[i] = first + second;
                        at[i + distance] = first - second;
                    }
                }
            }
            UNROLL for (u32 i = 0; i < HELD; ++i) at[i] *= HADAMARD_SCALE;
        }
    }

    DEVICE void store_halves(Memory& memory, u32 argument, u32 row) const {
        UNROLL for (u32 i = 0; i < HELD; ++i) memory.store_half(argument, (u64)row * WIDTH + 32 * i + lane(), at[i]);
    }
};

// The row is put together in shared memory and leaves in wide stores, since a paged cache is across the bus.
DEVICE void store_in_cache(Memory& memory, u64 offset, const Head<HEAD_WIDTH>& head) {
    constexpr u32 WORDS = ROW_BYTES % 16 ? 1 : 4, USED_BYTES = CODE_BYTES + (CACHE_BITS < 16 ? HEAD_WIDTH / 16 : 0);
    u8* row = shared_at<u8>(KV_ROWS_AT) + warp() * ROW_BYTES;
    UNROLL for (u32 i = 0; i < head.HELD; ++i) encode_group(row, i, head.at[i]);
    if (USED_BYTES + lane() < ROW_BYTES) row[USED_BYTES + lane()] = 0;
    sync_warp();
    for (u32 at = 4 * WORDS * lane(); at < ROW_BYTES; at += 4 * WORDS * 32) {
        const Vector<u32, WORDS> words = *(const Vector<u32, WORDS>*)(row + at);
        memory.store<u8>(CACHE, offset + at, words);
        if (present(STAGED)) memory.store<u8>(STAGED, offset + at, words);
    }
}

// A block's first token in this run makes its key. Only a sequence's first row can need the rings, so it also refills
// them.
DEVICE void make_block_key(Memory& memory, u32 token, const Row& row) {
    constexpr u32 RING_LENGTH = BLOCK - 1 + MAX_ROLLBACK;
    const auto in_ring = [&](u32 position) { return row.sequence * RING_LENGTH + position % RING_LENGTH; };
    // The positions of the sequence's first row, and of this block's first token.
    const u32 start = row.position - (token - row.first), first = row.position / BLOCK * BLOCK;
    if ((token == row.first || first == row.position) && first + BLOCK <= start + row.count) {
        Head<INDEX_WIDTH> key;
        UNROLL for (u32 i = 0; i < BLOCK; ++i) {
            if (first + i < start) {
                key.add(memory, RAW_KEY_RING, in_ring(first + i), 1.0f / BLOCK);
            } else {
                key.add(memory, RAW_KEYS, row.first + first + i - start, 1.0f / BLOCK);
            }
        }
        RopePositions positions = rope_positions(row);
        if (first < start) {
            positions = present(ROPE_RING) ? memory.load<u32, 4>(ROPE_RING, 4 * in_ring(first))
                                           : RopePositions{first, first, first, 0};
        }
        key.normalise_and_rotate(memory, INDEX_KEY_NORM_WEIGHT, positions);
        key.store_halves(memory, BLOCK_KEYS, row.cache_index / BLOCK);
    }
    if (token != row.first) return;
    // Every lane has read the rings.
    sync_warp();
    for (u32 kept = row.count - min_u32(row.count, RING_LENGTH); kept < row.count; ++kept) {
        Head<INDEX_WIDTH> raw;
        raw.add(memory, RAW_KEYS, token + kept);
        UNROLL for (u32 i = 0; i < raw.HELD; ++i) {
            memory.store<float>(RAW_KEY_RING, in_ring(start + kept) * INDEX_WIDTH + 32 * i + lane(), raw.at[i]);
        }
        if (present(ROPE_RING) && lane() == 0) {
            memory.store<u32>(ROPE_RING, 4 * in_ring(start + kept), rope_positions(memory.row(token + kept)));
        }
    }
}

static_assert(PARTNERS_BYTES >= WARPS * 32 * divide_up(ROPE_WIDTH, 32) * sizeof(float));
static_assert(KV_ROWS_BYTES >= WARPS * ROW_BYTES);

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_y(), job = block_x() * WARPS + warp();
    const Row row = memory.row(token);
    if (token > 0 && token >= memory.control.tokens) return;
    if (job < 2 * KV_HEADS) {
        Head<HEAD_WIDTH> head;
        if (job % 2) {
            head.add(memory, VALUES, token * KV_HEADS + job / 2);
        } else {
            head.add(memory, KEYS, token * KV_HEADS + job / 2);
            head.normalise_and_rotate(memory, KEY_NORM_WEIGHT, rope_positions(row));
            head.hadamard();
        }
        store_in_cache(memory, row_offset(row.cache_index, job / 2, job % 2), head);
        // The block's page, if it has one, no longer equals the cache.
        if (present(DIRECTORY) && job == 0 && lane() == 0) memory.store<u32>(DIRECTORY, row.cache_index / BLOCK, 0u);
    } else if (const u32 query = job - 2 * KV_HEADS; query < HEADS) {
        Head<HEAD_WIDTH> head;
        head.add(memory, QUERIES, (token * HEADS + query) * (GATED ? 2 : 1));
        head.normalise_and_rotate(memory, QUERY_NORM_WEIGHT, rope_positions(row));
        head.hadamard();
        head.store_halves(memory, READY_QUERIES, token * HEADS + query);
    } else if (const u32 index_query = query - HEADS; index_query < INDEX_HEADS) {
        Head<INDEX_WIDTH> head;
        head.add(memory, INDEX_QUERIES, token * INDEX_HEADS + index_query);
        head.normalise_and_rotate(memory, INDEX_QUERY_NORM_WEIGHT, rope_positions(row));
        head.store_halves(memory, READY_INDEX_QUERIES, token * INDEX_HEADS + index_query);
    } else if (present(RAW_KEYS) && index_query == INDEX_HEADS) {
        make_block_key(memory, token, row);
    }
}
