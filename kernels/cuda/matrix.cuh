// Matrices in global memory: their tiles, factors and codebooks.
#pragma once
#include "slot.cuh"

// The compiler defines a type M for each matrix, with FORMAT, ROWS, COLUMNS, the sizes of Layout and the offsets of
// Planes (layout.rs), FACTOR_AT (0 if not scaled), and CODEBOOK_BYTES, CODEBOOK_AT (in shared memory) and codebook().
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
    if constexpr (M::CODEBOOK_BYTES > 0)
        for (u32 i = thread_index(); i < M::CODEBOOK_BYTES / 16; i += THREADS)
            start_copy(shared_at<Pairs>(M::CODEBOOK_AT) + i, (const Pairs*)M::codebook() + i, true);
}

// The whole block starts copying the types' codebooks. It waits for its copies and passes a barrier before it decodes.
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

// A tile where it lies in global memory.
struct StoredTile {
    Memory& memory;
    Place place;

    static constexpr u32 place_in_line(u32 pair, u32) { return pair; }
    template <u32 COUNT> DEVICE void load(u32 (&words)[COUNT], u32 offset, u32 further = 0) const {
        memory.load_weights(words, place.argument, place.offset + offset + further);
    }
    DEVICE u32 two_bytes(u32 offset) const { return memory.load_weight_bytes(place.argument, place.offset + offset); }
};

// A tile past the matrix's last reads the last, and its results go unused.
template <class M> DEVICE StoredTile tile_of(Memory& memory, Place matrix, u32 tile) {
    return {memory, {matrix.argument, matrix.offset + (u64)smaller(tile, TILES_OF<M> - 1) * M::TILE_BYTES}};
}

// Decodes one row into shared memory, as f32. The caller stages the codebook before, and passes a barrier after.
template <class M> DEVICE void decode_row(Memory& memory, Place matrix, u32 row, float* values) {
    const float factor = factor_of<M>(memory, matrix);
    for (u32 group = thread_index(); group < GROUPS_OF<M>; group += THREADS) {
        Slot<M> slot;
        slot.load(tile_of<M>(memory, matrix, row / 16), group, row % 16 / 2);
        UNROLL for (u32 piece = 0; piece < 4; ++piece) {
            u32 a[2][4];
            slot.fragments(a, group, piece);
            UNROLL for (u32 i = 0; i < 2; ++i)
                ((Floats*)values)[8 * group + 2 * piece + i] = (row % 2 ? to_floats(a[i][1], a[i][3]) : to_floats(a[i][0], a[i][2])) * factor;
        }
    }
}
