// Normalises and rotates a token's heads, a warp each: keys and values into the cache, queries and block keys to f16.
#include "attention/cache.cuh"

// Lane l holds components l, l + 32, and so on.
template <u32 WIDTH> struct Head {
    static constexpr u32 HELD = WIDTH / 32;
    float at[HELD] = {};

    DEVICE void add(Memory& memory, u32 argument, u32 row, float factor = 1) {
        UNROLL for (u32 i = 0; i < HELD; ++i) at[i] += factor * memory.load<float>(argument, row * WIDTH + 32 * i + lane());
    }

    DEVICE void normalise_and_rotate(Memory& memory, u32 gain, u32 position) {
        if (present(gain)) {
            float square = 0;
            Head gains;
            gains.add(memory, gain, 0);
            UNROLL for (u32 i = 0; i < HELD; ++i) square += at[i] * at[i];
            const float norm = inverse_root(sum_lanes(square) * (1.0f / WIDTH) + EPSILON);
            UNROLL for (u32 i = 0; i < HELD; ++i) at[i] *= norm * gains.at[i];
        }
        constexpr u32 TURNED = divide_up(ROPE_WIDTH, 32), HALF = ROPE_WIDTH / 2;
        float* partners = shared_at<float>(PARTNERS_AT) + warp() * 32 * TURNED;
        UNROLL for (u32 i = 0; i < TURNED; ++i) partners[32 * i + lane()] = at[i];
        sync_warp();
        UNROLL for (u32 i = 0; i < TURNED; ++i) {
            const u32 own = 32 * i + lane(), pair = ROPE_NEIGHBOURS ? own / 2 : own % HALF;
            if (own >= ROPE_WIDTH) continue;
            const bool second = ROPE_NEIGHBOURS ? own % 2 : own >= HALF;
            // In f64, since an f32 angle is off by a hundredth of a radian at the end of a long context.
            double turns = position * TURNS_PER_POSITION[pair];
            if (present(ROPE_FACTORS)) turns /= memory.load<float>(ROPE_FACTORS, pair);
            float sine, cosine;
            sine_cosine(2 * float(turns - round_to_whole(turns)), sine, cosine);
            const float partner = partners[ROPE_NEIGHBOURS ? own ^ 1 : second ? pair : pair + HALF];
            at[i] = at[i] * cosine + partner * (second ? sine : -sine);
        }
    }

    // Multiplies by the Hadamard matrix of SPREAD_WIDTH.
    DEVICE void spread() {
        if constexpr (SPREAD_WIDTH > 1) {
            UNROLL for (u32 distance = 1; distance < 32; distance *= 2)
                UNROLL for (u32 i = 0; i < HELD; ++i) at[i] = exchange(at[i], distance) + (lane() & distance ? -at[i] : at[i]);
            UNROLL for (u32 distance = 1; distance < SPREAD_WIDTH / 32; distance *= 2)
                UNROLL for (u32 i = 0; i < HELD; ++i)
                    if (!(i & distance)) {
                        const float first = at[i], second = at[i + distance];
                        at[i] = first + second, at[i + distance] = first - second;
                    }
            UNROLL for (u32 i = 0; i < HELD; ++i) at[i] *= SPREAD_SCALE;
        }
    }

    DEVICE void store_halves(Memory& memory, u32 argument, u32 row) const {
        UNROLL for (u32 i = 0; i < HELD; ++i) memory.store_half(argument, (u64)row * WIDTH + 32 * i + lane(), at[i]);
    }
};

// The row is put together in shared memory and leaves in wide stores, since a paged cache is across the bus.
DEVICE void store_in_cache(Memory& memory, u64 offset, const Head<HEAD_WIDTH>& head) {
    constexpr u32 WORDS = ROW_BYTES % 16 ? 1 : 4, USED_BYTES = CODE_BYTES + (CACHE_BITS < 16 ? HEAD_WIDTH / 16 : 0);
    u8* row = shared_at<u8>(ROWS_AT) + warp() * ROW_BYTES;
    UNROLL for (u32 i = 0; i < head.HELD; ++i) encode_group(row, i, head.at[i]);
    if (USED_BYTES + lane() < ROW_BYTES) row[USED_BYTES + lane()] = 0;
    sync_warp();
    for (u32 at = 4 * WORDS * lane(); at < ROW_BYTES; at += 4 * WORDS * 32) {
        const Vector<u32, WORDS> words = *(const Vector<u32, WORDS>*)(row + at);
        memory.store<u8>(CACHE, offset + at, words);
        if (present(STAGED)) memory.store<u8>(STAGED, offset + at, words);
    }
}

// A block's first token in this run makes its key. Only token 0 can need the ring, so it also refills it.
DEVICE void make_block_key(Memory& memory, u32 token) {
    constexpr u32 RECENT_LENGTH = BLOCK - 1 + MAX_WINDOW;
    const u32 start = memory.control.position, tokens = memory.control.tokens, first = (start + token) / BLOCK * BLOCK;
    if ((token == 0 || first == start + token) && first + BLOCK <= start + tokens) {
        Head<INDEX_WIDTH> key;
        UNROLL for (u32 i = 0; i < BLOCK; ++i) {
            if (first + i < start) key.add(memory, RECENT, (first + i) % RECENT_LENGTH, 1.0f / BLOCK);
            else key.add(memory, RAW_KEYS, first + i - start, 1.0f / BLOCK);
        }
        key.normalise_and_rotate(memory, INDEX_KEY_GAIN, first);
        key.store_halves(memory, BLOCK_KEYS, first / BLOCK);
    }
    if (token == 0)
        for (u32 kept = tokens - smaller(tokens, RECENT_LENGTH); kept < tokens; ++kept) {
            Head<INDEX_WIDTH> raw;
            raw.add(memory, RAW_KEYS, kept);
            UNROLL for (u32 i = 0; i < raw.HELD; ++i)
                memory.store<float>(RECENT, (start + kept) % RECENT_LENGTH * INDEX_WIDTH + 32 * i + lane(), raw.at[i]);
        }
}

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_y(), position = memory.control.position + token, job = block_x() * WARPS + warp();
    if (token > 0 && token >= memory.control.tokens) return;
    if (job < 2 * KV_HEADS) {
        Head<HEAD_WIDTH> head;
        if (job % 2) {
            head.add(memory, VALUES, token * KV_HEADS + job / 2);
        } else {
            head.add(memory, KEYS, token * KV_HEADS + job / 2);
            head.normalise_and_rotate(memory, KEY_GAIN, position);
            head.spread();
        }
        store_in_cache(memory, row_offset(position, job / 2, job % 2), head);
        // The block's page, if it has one, no longer equals the cache.
        if (present(DIRECTORY) && job == 0 && lane() == 0) memory.store<u32>(DIRECTORY, position / BLOCK, 0u);
    } else if (const u32 query = job - 2 * KV_HEADS; query < HEADS) {
        Head<HEAD_WIDTH> head;
        head.add(memory, QUERIES, (token * HEADS + query) * (GATED ? 2 : 1));
        head.normalise_and_rotate(memory, QUERY_GAIN, position);
        head.spread();
        head.store_halves(memory, READY_QUERIES, token * HEADS + query);
    } else if (const u32 index_query = query - HEADS; index_query < INDEX_HEADS) {
        Head<INDEX_WIDTH> head;
        head.add(memory, INDEX_QUERIES, token * INDEX_HEADS + index_query);
        head.normalise_and_rotate(memory, INDEX_QUERY_GAIN, position);
        head.store_halves(memory, READY_INDEX_QUERIES, token * INDEX_HEADS + index_query);
    } else if (present(RAW_KEYS) && index_query == INDEX_HEADS) {
        make_block_key(memory, token);
    }
}
