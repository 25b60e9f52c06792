// Decode steps, and sparse attention in prefill, where every token has keys of its own.
// Grouped-query attention with an online softmax, for one token and a band of up to 16 query heads that share a KV
// head. The heads are the rows of the matmuls. Keys and values go straight from the cache into tensor-core fragments,
// 64 positions at a time: the four warps divide the positions for the scores, and the components for the values.
//
// Arguments  READY_QUERIES  f16 [T][HEADS][HEAD_WIDTH]
//            CACHE          see cache.cuh
//            scalar 0       the launch's first token
//   sparse   SELECTED       u32 [T][KEPT] blocks; with a POOL, the LIST of page.cuh
//   paged    POOL           PAGES blocks of the cache, on the GPU
//   unsplit  OUTPUT         f16 [T][HEADS][HEAD_WIDTH], written
//            QUERIES        for the gates; see attended.cuh
//   split    PARTIAL        f32 [T][HEADS][SPLITS][HEAD_WIDTH], written for merge.cuh: the weighted sum of values
//            PARTIAL_SUMS   f32 [T][HEADS][SPLITS][2], written: the largest score, and the sum of weights
// Constants  HEADS, SPLITS, PAGES (0 without a pool), SCALE (of the scores), MASKED (earlier positions are left to
//            causal.cuh), and those of cache.cuh and attended.cuh
// Grid       x: token, y: KV head and band, z: split, which takes every SPLITS-th tile of positions. 128 threads.
// Shared     QUERIES        Pairs [16][QUERY_ROW]
//            BLOCKS         u32 [KEPT + 1]: the token's blocks or pages
//            SCORES         f32 [2][16][SCORE_ROW], double-buffered
#include "attention/attended.cuh"
#include "attention/cache.cuh"
#include "tensor_cores.cuh"

static_assert(WARPS == 4);
constexpr u32 SHARING = HEADS / KV_HEADS, BANDS = divide_up(SHARING, 16);
// A head in pieces of 32 components for the scores, and in slices of 64 for each warp for the values.
constexpr u32 PIECES = HEAD_WIDTH / 32, SLICES = divide_up(HEAD_WIDTH, 256);
// Rows in shared memory are padded against bank conflicts.
constexpr u32 QUERY_ROW = (PIECES | 1) * 4, SCORE_ROW = TILE_KEYS + 16;
// For permute_bytes: the low halves of two pairs, and their high halves.
constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;

static_assert(QUERIES_BYTES >= 16 * QUERY_ROW * sizeof(Pairs));
static_assert(BLOCKS_BYTES >= (KEPT + 1) * sizeof(u32));
static_assert(SCORES_BYTES >= 2 * 16 * SCORE_ROW * sizeof(float));

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = memory.scalar(0) + block_x();
    const u32 kv_head = block_y() / BANDS;
    const u32 band = block_y() % BANDS * 16;
    const u32 g = MMA_GROUP;
    const u32 t = MMA_THREAD;
    const Row own_row = memory.row(token);
    const u32 position = own_row.position, base = own_row.base(), count = attended_count(position);
    const u32 first_head = token * HEADS + kv_head * SHARING + band, heads = min_u32(16, SHARING - band);
    if (token >= memory.control.tokens || block_z() * TILE_KEYS >= count || position + 1 <= MASKED) return;

    Pairs* queries = shared_at<Pairs>(QUERIES_AT);
    u32* blocks = shared_at<u32>(BLOCKS_AT);
    UNROLL for (u32 round = 0; round < divide_up(64 * PIECES, THREADS); ++round) {
        const u32 i = round * THREADS + thread_index(), head = i / (4 * PIECES);
        if (head < 16) {
            const u32 component = QuarterRow::first_component(i / 4 % PIECES, i % 4);
            memory.copy_to_shared(queries + head * QUERY_ROW + i % (4 * PIECES), READY_QUERIES,
                                  2 * ((first_head + head) * HEAD_WIDTH + component), head < heads);
        }
    }
    close_copy_batch();
    if constexpr (present(POOL)) {
        UNROLL for (u32 round = 0; round * THREADS <= KEPT; ++round) {
            const u32 i = min_u32(round * THREADS + thread_index(), KEPT);
            const u32 page = memory.load<u32>(SELECTED, token * (KEPT + 1) + i);
            if (round * THREADS + thread_index() <= KEPT) {
                blocks[i] = memory.guard(POOL, page, PAGES + own_row.cache_index / BLOCK + 1) ? page : 0;
            }
        }
    } else if constexpr (KEPT > 0) {
        const u32 complete = (position + 1) / BLOCK;
        u32 loaded[divide_up(KEPT + 1, THREADS)];
        UNROLL for (u32 round = 0; round * THREADS <= KEPT; ++round) {
            loaded[round] =
                memory.load<u32>(SELECTED, token * KEPT + min_u32(round * THREADS + thread_index(), KEPT - 1));
        }
        UNROLL for (u32 round = 0; round * THREADS <= KEPT; ++round) {
            const u32 i = round * THREADS + thread_index();
            // The incomplete block follows the selected ones.
            if (i <= KEPT) {
                const u32 block = i >= min_u32(complete, KEPT)
                                      ? complete
                                      : (memory.guard(CACHE, loaded[round], complete) ? loaded[round] : 0);
                blocks[i] = base / BLOCK + block;
            }
        }
    }
    wait_for_copies<0>();
    sync_block();

    // Past the last position the last is read again, and its score is masked.
    const auto row_of = [&](u32 index, u32 which) {
        index = min_u32(index, count - 1);
        const u32 entry = KEPT > 0 ? blocks[index / BLOCK] * BLOCK + index % BLOCK : base + index;
        if (present(POOL) && entry < PAGES * BLOCK) return CacheRow{POOL, row_offset(entry, kv_head, which)};
        return CacheRow{CACHE, row_offset(entry - PAGES * BLOCK, kv_head, which)};
    };
    const auto slice_start = [&](u32 slice) { return 64 * (4 * slice + warp()); };
    QuarterRow keys[2];
    CachePiece values[SLICES][4][4];
    const auto load_keys = [&](u32 first) {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            const CacheRow row = row_of(first + 16 * warp() + 8 * half + g, 0);
            keys[half].load(memory, row, t);
        }
    };
    const auto load_values = [&](u32 first) {
        const auto load = [&](u32 i, CacheRow row) {
            UNROLL for (u32 slice = 0; slice < SLICES; ++slice) {
                values[slice][i / 4][i % 4].load(memory, row, min_u32(slice_start(slice) + 8 * g, HEAD_WIDTH - 8));
            }
        };
        // In all tiles but the last, a lane's four positions are neighbours in the cache, and need one address.
        if ((KEPT == 0 || BLOCK % 4 == 0) && first + TILE_KEYS <= count) {
            UNROLL for (u32 i = 0; i < 16; ++i) {
                const CacheRow row = row_of(first + i / 4 * 16 + 4 * t, 1);
                load(i, {row.argument, row.offset + row_offset(i % 4, 0, 0)});
            }
        } else {
            UNROLL for (u32 i = 0; i < 16; ++i) load(i, row_of(first + i / 4 * 16 + 4 * t + i % 4, 1));
        }
    };

    float outputs[SLICES][8][4] = {}, best[2] = {LOWEST, LOWEST}, total[2] = {};
    u32 first = block_z() * TILE_KEYS;
    load_keys(first);
    load_values(first);
    for (u32 buffer = 0; first < count; first += SPLITS * TILE_KEYS, buffer ^= 1) {
        const u32 following = first + SPLITS * TILE_KEYS;
        float* scores = shared_at<float>(SCORES_AT) + buffer * 16 * SCORE_ROW;
        // Scores: queries times this warp's 16 keys, as [8 keys][two chains of sums].
        float c[2][2][4] = {};
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            const Pairs upper = queries[g * QUERY_ROW + 4 * piece + t];
            const Pairs lower = queries[(g + 8) * QUERY_ROW + 4 * piece + t];
            const CachePiece key[2] = {keys[0].piece(piece, t), keys[1].piece(piece, t)};
            UNROLL for (u32 i = 0; i < 4; i += 2) {
                UNROLL for (u32 half = 0; half < 2; ++half) {
                    multiply_accumulate(c[half][i / 2], {upper[i], lower[i], upper[i + 1], lower[i + 1]},
                                        key[half].pair(i), key[half].pair(i + 1));
                }
            }
        }
        if (following < count) load_keys(following);
        UNROLL for (u32 half = 0; half < 2; ++half) {
            UNROLL for (u32 row = 0; row < 2; ++row) {
                const u32 key = 16 * warp() + 8 * half + 2 * t;
                Vector<float, 2> two;
                UNROLL for (u32 i = 0; i < 2; ++i) {
                    two[i] =
                        first + key + i < count ? SCALE * (c[half][0][2 * row + i] + c[half][1][2 * row + i]) : LOWEST;
                }
                *(Vector<float, 2>*)(scores + (g + 8 * row) * SCORE_ROW + key) = two;
            }
        }
        sync_block();

        // Every warp takes the softmax of all 64 scores, as the A fragments of four steps of 16 positions.
        u32 weights[4][4];
        UNROLL for (u32 row = 0; row < 2; ++row) {
            Floats own[4];
            float new_best = best[row];
            UNROLL for (u32 step = 0; step < 4; ++step) {
                own[step] = *(const Floats*)(scores + (g + 8 * row) * SCORE_ROW + 16 * step + 4 * t);
                UNROLL for (u32 i = 0; i < 4; ++i) new_best = max_f32(new_best, own[step][i]);
            }
            new_best = max_lanes<4>(new_best);
            const float rescale = exponential(best[row] - new_best);
            best[row] = new_best;
            total[row] *= rescale;
            UNROLL for (u32 i = 0; i < 16 * SLICES; ++i) outputs[i / 16][i / 2 % 8][2 * row + i % 2] *= rescale;
            UNROLL for (u32 step = 0; step < 4; ++step) {
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    own[step][i] = exponential(own[step][i] - new_best);
                    total[row] += own[step][i];
                }
                const FourHalves halves = to_halves(own[step]);
                weights[step][row] = halves[0];
                weights[step][2 + row] = halves[1];
            }
        }
        // Weights times values. Matmul m has component 8 g + m as its column g, so a lane ends with 16 neighbouring
        // components.
        UNROLL for (u32 slice = 0; slice < SLICES; ++slice) {
            UNROLL for (u32 step = 0; step < 4; ++step) {
                UNROLL for (u32 m = 0; m < 8; ++m) {
                    const CachePiece* four = values[slice][step];
                    const u32 selector = m % 2 ? HIGH_HALVES : LOW_HALVES;
                    multiply_accumulate(outputs[slice][m], weights[step],
                                        permute_bytes(four[0].pair(m / 2), four[1].pair(m / 2), selector),
                                        permute_bytes(four[2].pair(m / 2), four[3].pair(m / 2), selector));
                }
            }
        }
        if (following < count) load_values(following);
    }

    UNROLL for (u32 row = 0; row < 2; ++row) {
        const float sum = sum_lanes<4>(total[row]);
        const u32 head = first_head + g + 8 * row, part = head * SPLITS + block_z();
        if (g + 8 * row >= heads) continue;
        if (SPLITS > 1 && warp() == 0 && t == 0) {
            memory.store<float>(PARTIAL_SUMS, 2 * part, Vector<float, 2>{best[row], sum});
        }
        const auto component_of = [&](u32 i) { return slice_start(i / 4) + 16 * t + i % 4 * 4; };
        // All are loaded ahead of the first store, which they might otherwise have to follow.
        Floats factors[4 * SLICES];
        UNROLL for (u32 i = 0; i < (SPLITS > 1 ? 0 : 4 * SLICES); ++i) {
            factors[i] = output_gate(memory, head, min_u32(component_of(i), HEAD_WIDTH - 4)) * divide_roughly(1, sum);
        }
        UNROLL for (u32 i = 0; i < 4 * SLICES; ++i) {
            if (HEAD_WIDTH % 256 && component_of(i) >= HEAD_WIDTH) continue;
            Floats four;
            UNROLL for (u32 j = 0; j < 4; ++j) four[j] = outputs[i / 4][i % 2 * 4 + j][2 * row + i % 4 / 2];
            if (SPLITS > 1) {
                memory.store<float>(PARTIAL, part * HEAD_WIDTH + component_of(i), four);
            } else {
                memory.store<u16>(OUTPUT, head * HEAD_WIDTH + component_of(i), to_halves(four * factors[i]));
            }
        }
    }
}
