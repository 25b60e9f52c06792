// Radix select: the exact `wanted` largest of `count` keys, the lower index first among equals, by a whole block.
// Three counting passes find the smallest key that gets in, digit by digit, so nothing can overflow however close the
// keys are; a fourth marks the winners in a bitmap, which gives them in order.
//
// Shared  SELECTION  u32: room for two scans [2][WARPS], the bin found [4], the histogram [BINS], then a bitmap of the
//                    keys above the threshold, and one of those equal to it
#pragma once
#include "math.cuh"

// `keys(i)` gives the sort keys i to i + 3, and may give anything past `count`. `emit(rank, index)` is called with
// ascending indices. Needs wanted <= count <= MOST.
template <u32 MOST, class Keys, class Emit> DEVICE void select_largest(u32 count, u32 wanted, Keys keys, Emit emit) {
    constexpr int DIGIT_BITS = 11;
    constexpr u32 BINS = 1 << DIGIT_BITS;
    constexpr u32 OWN_BINS = BINS / THREADS;
    constexpr u32 OWN_WORDS = divide_up(MOST, 32 * THREADS);
    constexpr u32 AHEAD = 4;
    static_assert(SELECTION_BYTES >= (2 * WARPS + 4 + BINS + 2 * OWN_WORDS * THREADS) * sizeof(u32));
    u32* room = shared_at<u32>(SELECTION_AT);
    u32* found = room + 2 * WARPS;
    u32* bins = found + 4;
    u32* above = bins + BINS;
    u32* equal = above + OWN_WORDS * THREADS;
    const auto each_key = [&](auto action) {
        for (u32 first = 4 * thread_index(); first < count; first += 4 * AHEAD * THREADS) {
            Vector<u32, 4> loaded[AHEAD];
            UNROLL for (u32 i = 0; i < AHEAD; ++i) {
                if (first + 4 * i * THREADS < count) loaded[i] = keys(first + 4 * i * THREADS);
            }
            UNROLL for (u32 i = 0; i < AHEAD; ++i) {
                const u32 index = first + 4 * i * THREADS;
                if (index >= count) break;
                UNROLL for (u32 j = 0; j < 4; ++j) {
                    if (index + j < count) action(index + j, loaded[i][j]);
                }
            }
        }
    };
    for (u32 i = thread_index(); i < BINS + 2 * OWN_WORDS * THREADS; i += THREADS) bins[i] = 0;
    sync_block();

    u32 threshold = 0, known = 0, missing = wanted;
    NO_UNROLL for (int shift = 32 - DIGIT_BITS; shift > -DIGIT_BITS; shift -= DIGIT_BITS) {
        const u32 low = shift < 0 ? 0 : shift, digits = ~known >> low;
        each_key([&](u32, u32 key) {
            if ((key & known) == threshold) shared_atomic_add(bins + BINS - 1 - ((key >> low) & digits), 1);
        });
        sync_block();
        u32 own[OWN_BINS], sum = 0;
        UNROLL for (u32 i = 0; i < OWN_BINS; ++i) {
            own[i] = bins[thread_index() * OWN_BINS + i];
            sum += own[i];
            bins[thread_index() * OWN_BINS + i] = 0;
        }
        u32 before = exclusive_scan(sum, room);
        UNROLL for (u32 i = 0; i < OWN_BINS; ++i) {
            if (before < missing && missing <= before + own[i]) {
                found[0] = BINS - 1 - (thread_index() * OWN_BINS + i);
                found[1] = missing - before;
                found[2] = own[i];
            }
            before += own[i];
        }
        sync_block();
        threshold |= found[0] << low;
        known |= digits << low;
        missing = found[1];
        if (missing == found[2]) {
            break;  // the whole bin gets in, so its further digits do not matter
        }
    }

    each_key([&](u32 index, u32 key) {
        if (key >= threshold) {
            shared_atomic_add(((key & known) == threshold ? equal : above) + index / 32, 1u << (index % 32));
        }
    });
    sync_block();
    const u32 first_word = thread_index() * OWN_WORDS;
    u32 aboves = 0, equals = 0;
    UNROLL for (u32 word = first_word; word < first_word + OWN_WORDS; ++word) {
        aboves += count_ones(above[word]);
        equals += count_ones(equal[word]);
    }
    u32 ties = exclusive_scan(equals, room);
    u32 rank = exclusive_scan(aboves, room + WARPS) + min_u32(ties, missing);
    for (u32 word = first_word; word < first_word + OWN_WORDS; ++word) {
        for (u32 bits = above[word] | (ties < missing ? equal[word] : 0); bits; bits &= bits - 1) {
            const u32 bit = bits & -bits;
            if ((above[word] & bit) || ties++ < missing) emit(rank++, 32 * word + 31 - leading_zeros(bit));
        }
    }
    sync_block();
}
