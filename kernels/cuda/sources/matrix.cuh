// Repacked matrices in global memory: their tiles, factors and codebooks. docs/weight-layouts.md has the bits.
//
// A tile is 16 rows, a group is 32 columns, and a step is the four groups that a warp takes at a time.
// The compiler defines a type for each matrix, called M here, with these members:
//   FORMAT, ROWS, COLUMNS                       It maps COLUMNS inputs to ROWS outputs.
//   CODE_LINES                                  Lines of codes in a group. A line has 8 bytes for each of 16 rows.
//   EXTRA, SUB                                  Bytes of a row in these planes for each group, or 0.
//   BLOCK_EXTRA, SCALE                          The same for each block of BLOCK_VALUES columns.
//   EXTRA_AT, SUB_AT, BLOCK_EXTRA_AT, SCALE_AT  Where each plane starts in a tile of TILE_BYTES. Codes come first.
//   FACTOR_AT                                   Where an f32 that multiplies every weight is, or 0.
//   codebook(), CODEBOOK_BYTES, CODEBOOK_AT     The table that the codes index, and its place in shared memory.
#pragma once
#include "dequantise.cuh"

template <class M> constexpr u32 TILES_OF = divide_up(M::ROWS, 16);
template <class M> constexpr u32 GROUPS_OF = M::COLUMNS / 32;
template <class M> constexpr u32 STEPS_OF = divide_up(M::COLUMNS, 128);

// Where a matrix starts: an argument, and for an expert an offset in it.
struct Place {
    u32 argument;
    u64 offset = 0;
};

template <class M> DEVICE float factor_of(Memory& memory, Place place) {
    return M::FACTOR_AT ? memory.load_as<float>(place.argument, place.offset + M::FACTOR_AT) : 1;
}

template <class M> DEVICE void copy_codebook() {
    if constexpr (M::CODEBOOK_BYTES > 0) {
        for (u32 i = thread_index(); i < M::CODEBOOK_BYTES / 16; i += THREADS) {
            start_copy(shared_at<Pairs>(M::CODEBOOK_AT) + i, (const Pairs*)M::codebook() + i, true);
        }
    }
}

// The whole block starts copying the types' codebooks. It waits for its copies and passes a barrier before it
// dequantises.
template <class First, class Second = First> DEVICE void start_codebooks() {
    copy_codebook<First>();
    if (First::CODEBOOK_BYTES == 0 || First::CODEBOOK_AT != Second::CODEBOOK_AT) copy_codebook<Second>();
    if (First::CODEBOOK_BYTES + Second::CODEBOOK_BYTES > 0) close_copy_batch();
}

template <class... M> DEVICE void stage_codebooks() {
    start_codebooks<M...>();
    if ((M::CODEBOOK_BYTES + ...) == 0) return;
    wait_for_copies<0>();
    sync_block();
}

// A tile where it lies in global memory, which has no swizzle.
struct StoredTile {
    Memory& memory;
    Place place;

    static constexpr u32 swizzle(u32 pair, u32) { return pair; }
    template <u32 COUNT> DEVICE void load(u32 (&words)[COUNT], u32 offset, u32 further) const {
        memory.load_weights(words, place.argument, place.offset + offset + further);
    }
    DEVICE u32 two_bytes(u32 offset, u32 further) const {
        return memory.load_weight_bytes(place.argument, place.offset + offset + further);
    }
};

// A tile past the matrix's last reads the last, and its results go unused.
template <class M> DEVICE StoredTile tile_of(Memory& memory, Place matrix, u32 tile) {
    return {memory, {matrix.argument, matrix.offset + (u64)min_u32(tile, TILES_OF<M> - 1) * M::TILE_BYTES}};
}

// Dequantises one row into shared memory, as f32. The caller stages the codebook before, and passes a barrier after.
template <class M> DEVICE void dequantise_row(Memory& memory, Place matrix, u32 row, float* values) {
    const float factor = factor_of<M>(memory, matrix);
    for (u32 group = thread_index(); group < GROUPS_OF<M>; group += THREADS) {
        PackedFragment<M> fragment;
        fragment.load(tile_of<M>(memory, matrix, row / 16), group, 0, row % 16 / 2);
        UNROLL for (u32 piece = 0; piece < 4; ++piece) {
            u32 a[2][4];
            fragment.fragments(a, group, piece);
            UNROLL for (u32 i = 0; i < 2; ++i) {
                ((Floats*)values)[8 * group + 2 * piece + i] =
                    (row % 2 ? to_floats(a[i][1], a[i][3]) : to_floats(a[i][0], a[i][2])) * factor;
            }
        }
    }
}
