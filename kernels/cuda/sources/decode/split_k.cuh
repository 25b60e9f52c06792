// Split-K GEMV: the warps of a block divide the columns of some neighbouring tiles, and add their sums through shared
// memory. A warp keeps its activations from tile to tile. Needs WEIGHT_REGISTERS, for weights.cuh.
#pragma once
#include "decode/gemv.cuh"

// A matrix is cut into BLOCKS shares of TILES tiles, of which the last may be short, and a whole block takes one.
// `sums` has room for SUMS floats, and `room` is for a single tile that is STAGED.
template <class M, u32 TOKENS, u32 TILES, bool STAGED = false> class SplitKGemv {
    static_assert(TILES == 1 || !STAGED);

  public:
    static constexpr u32 BLOCKS = divide_up(TILES_OF<M>, TILES), VALUES = 16 * TOKENS, SUMS = TILES * WARPS * VALUES;
    static constexpr bool COPIES_TO_SHARED = STAGED || M::CODEBOOK_BYTES > 0;
    const u32 first_tile, tiles;

    DEVICE SplitKGemv(Memory& memory, Place matrix, u32 share, float* sums, u8* room = nullptr)
        : first_tile(share * TILES),
          tiles(TILES_OF<M> % TILES ? min_u32(TILES, TILES_OF<M> - first_tile) : TILES),
          weights(start_weights<M, STEPS, STAGED, THREADS>(memory, matrix, first_tile, columns(), room)),
          factor(factor_of<M>(memory, matrix)),
          sums(sums) {}

    template <class Source> DEVICE auto gemv(Source activations) const {
        return start_gemv<M, STEPS, TOKENS>(columns(), activations);
    }

    // Tile after tile. The next is asked for first if it `IS_ALONE` in the block and the registers hold both.
    template <bool IS_ALONE, class Own> DEVICE void multiply(const Own& gemv, u32 tile) {
        constexpr bool LOADS_AHEAD = IS_ALONE && TOKENS == 1 && STEPS * PackedFragment<M>::REGISTERS <= 20;
        auto current = weights;
        if (LOADS_AHEAD) start_tile(tile + 1);
        gemv.multiply(current, sums + (tile * WARPS + warp()) * VALUES);
        if (!LOADS_AHEAD) start_tile(tile + 1);
    }

    // After a barrier: the results, by tile, token and row.
    DEVICE u32 token_of(u32 index) const { return index / 16 % TOKENS; }
    DEVICE u32 row_of(u32 index) const { return 16 * (first_tile + index / VALUES) + index % 16; }
    DEVICE float result(u32 index) const {
        return factor * sum_strided<WARPS>(sums + index / VALUES * WARPS * VALUES + index % VALUES, VALUES);
    }

    // The block calls `action(index)` for each result of a row that the matrix has.
    template <class Action> DEVICE void each_result(Action action) const {
        UNROLL for (u32 first = 0; first < TILES * VALUES; first += THREADS) {
            const u32 index = first + thread_index();
            if (index < TILES * VALUES && row_of(index) < M::ROWS) action(index);
        }
    }

  private:
    static constexpr u32 STEPS = divide_up(STEPS_OF<M>, WARPS);
    static DEVICE Columns<M> columns() { return Columns<M>::part(warp(), WARPS); }

    Either<STAGED, StagedWeights<M, THREADS>, HeldWeights<M, STEPS>> weights;
    const float factor;
    float* const sums;

    DEVICE void start_tile(u32 tile) {
        if constexpr (!STAGED) {
            if (tile < tiles) weights.next_tile();
        }
    }
};

template <class... Products> constexpr bool COPY_TO_SHARED = (Products::COPIES_TO_SHARED || ...);

// The whole block carries out one GEMV, or two with the same rows. Two of one shape share their activations.
template <class Source, class First, class... Second>
DEVICE void multiply_all(Source activations, First& first, Second&... second) {
    const auto with = [&](const auto& first_gemv, const auto&... second_gemv) {
        if constexpr (COPY_TO_SHARED<First, Second...>) {
            wait_for_copies<0>();
            sync_block();
        }
        u32 tile = 0;
        NO_UNROLL
        do {
            first.template multiply<sizeof...(Second) == 0>(first_gemv, tile);
            (second.template multiply<false>(second_gemv, tile), ...);
        } while (++tile < first.tiles);
    };
    const auto gemv = first.gemv(activations);
    if constexpr ((SAME<First, Second> || ...)) {
        with(gemv, gemv);
    } else {
        with(gemv, second.gemv(activations)...);
    }
    sync_block();
}
