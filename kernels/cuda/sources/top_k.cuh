// Second pass of top-k logits: a row's TOP_K best, sorted, and its log-sum-exp. The best logits all lie in
// the segments with the best maxima, so only those are read again.
//
// Arguments  LOGITS        f32 [T][VOCABULARY]
//            MAXIMA, SUMS  f32 [T][SEGMENT_STRIDE], from top_k_segments.cuh
//            OUTPUT        TopK [T], written
// Constants  VOCABULARY, SEGMENT (logits in one), SEGMENT_STRIDE (their number, padded)
// Grid       x: token. 1024 threads.
// Shared     SELECTION     see selection.cuh
//            LISTS         u32 [2][TOP_K]: the best segments, then the best candidates in them
//            KEYS          u32 [CANDIDATES]: sort keys of those segments' logits
//            RESULT        TopK
#include "selection.cuh"

constexpr u32 SEGMENTS = divide_up(VOCABULARY, SEGMENT), KEPT_SEGMENTS = min_u32(SEGMENTS, TOP_K);
constexpr u32 CANDIDATES = KEPT_SEGMENTS * SEGMENT;
constexpr u32 LISTED = min_u32(VOCABULARY, TOP_K);
constexpr u32 WORDS = sizeof(TopK) / 4;
constexpr u32 MINUS_INFINITY = 0xff800000;

static_assert(LISTS_BYTES >= 2 * TOP_K * sizeof(u32));
static_assert(KEYS_BYTES >= CANDIDATES * sizeof(u32));
static_assert(RESULT_BYTES >= sizeof(TopK));

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 token = block_x(), own = thread_index();
    if (token >= memory.control.tokens) return;
    u32* segments = shared_at<u32>(LISTS_AT);
    u32* winners = segments + TOP_K;
    u32* keys = shared_at<u32>(KEYS_AT);
    TopK* list = shared_at<TopK>(RESULT_AT);
    select_largest<max_u32(SEGMENTS, CANDIDATES)>(
        SEGMENTS, KEPT_SEGMENTS,
        [&](u32 first) {
            const Floats maxima = memory.load<float, 4>(MAXIMA, token * SEGMENT_STRIDE + first);
            return Vector<u32, 4>{sort_key(maxima[0]), sort_key(maxima[1]), sort_key(maxima[2]), sort_key(maxima[3])};
        },
        [&](u32 rank, u32 segment) { segments[rank] = segment; });

    const auto id_of = [&](u32 candidate) { return segments[candidate / SEGMENT] * SEGMENT + candidate % SEGMENT; };
    UNROLL for (u32 round = 0; round < divide_up(CANDIDATES, THREADS); ++round) {
        const u32 i = round * THREADS + own;
        if (i < CANDIDATES) {
            keys[i] = id_of(i) < VOCABULARY ? sort_key(memory.load<float>(LOGITS, token * VOCABULARY + id_of(i))) : 0;
        }
    }
    select_largest<max_u32(SEGMENTS, CANDIDATES)>(
        CANDIDATES, LISTED, [&](u32 first) { return *(const Vector<u32, 4>*)(keys + first); },
        [&](u32 rank, u32 candidate) { winners[rank] = candidate; });

    // Eight lanes count the winners that come before each one.
    static_assert(THREADS >= 8 * TOP_K);
    const u32 entry = own / 8, key = keys[winners[min_u32(entry, LISTED - 1)]];
    float ahead = 0;
    for (u32 other = own % 8; other < LISTED; other += 8) {
        ahead += keys[winners[other]] > key || (keys[winners[other]] == key && other < entry);
    }
    const u32 rank = (u32)sum_lanes<8>(ahead);
    if (own % 8 == 0 && entry < LISTED) {
        list->tokens[rank] = id_of(winners[entry]);
        list->logits[rank] = from_sort_key(key);
    } else if (own % 8 == 0 && entry < TOP_K) {
        list->tokens[entry] = ~0u;
        list->logits[entry] = as_float(MINUS_INFINITY);
    }
    sync_block();

    float sum = 0;
    UNROLL for (u32 round = 0; round < divide_up(SEGMENTS, THREADS); ++round) {
        const u32 i = round * THREADS + own, index = token * SEGMENT_STRIDE + i;
        if (i < SEGMENTS) {
            sum += memory.load<float>(SUMS, index) * exponential(memory.load<float>(MAXIMA, index) - list->logits[0]);
        }
    }
    sum = sum_block(sum, shared_at<float>(SELECTION_AT));
    if (own < WORDS) {
        const u32 log_sum = as_bits(list->logits[0] + logarithm(sum));
        memory.store<u32>(OUTPUT, token * WORDS + own,
                          own < 2 * TOP_K    ? ((const u32*)list)[own]
                          : own == 2 * TOP_K ? log_sum
                                             : 0);
    }
}
