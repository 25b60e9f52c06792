// A window's product whose columns are divided among the warps of a block.
#pragma once
#include "window/strip.cuh"

// One tile, by a whole block. `room` is for weights that are STAGED.
template <class M, u32 TOKENS, bool STAGED = false> class SplitProduct {
  public:
    static constexpr u32 VALUES = 16 * TOKENS, SUMS = WARPS * VALUES;
    static constexpr bool COPIES_TO_SHARED = STAGED || M::CODEBOOK_BYTES > 0;

    DEVICE SplitProduct(Memory& memory, Place matrix, u32 tile, float* sums, u8* room = nullptr)
        : tile(tile), weights(start_weights<M, STEPS, STAGED, THREADS>(memory, matrix, tile, columns(), room)),
          factor(factor_of<M>(memory, matrix)), sums(sums) {}

    template <class Source> DEVICE auto strip(Source activations) const { return Strip<M, STEPS, TOKENS>(columns(), activations); }
    template <class Own> DEVICE void multiply(const Own& strip) { strip.multiply(weights, sums + warp() * VALUES); }

    // After a barrier: the results, by token and row.
    DEVICE u32 row_of(u32 index) const { return 16 * tile + index % 16; }
    DEVICE float result(u32 index) const { return factor * sum_strided<WARPS>(sums + index, VALUES); }

  private:
    static constexpr u32 STEPS = divide_up(STEPS_OF<M>, WARPS);
    static DEVICE Columns<M> columns() { return {warp() * STEPS * 4}; }

    const u32 tile;
    Either<STAGED, StagedWeights<M, THREADS>, HeldWeights<M, STEPS>> weights;
    const float factor;
    float* const sums;
};

template <class... Products> constexpr bool COPY_TO_SHARED = (Products::COPIES_TO_SHARED || ...);

// The whole block carries out one product or two. Two of one shape share their activations.
template <class Source, class First, class... Second> DEVICE void multiply_all(Source activations, First& first, Second&... second) {
    const auto with = [&](const auto& first_strip, const auto&... second_strip) {
        if constexpr (COPY_TO_SHARED<First, Second...>) {
            wait_for_copies<0>();
            sync_block();
        }
        first.multiply(first_strip);
        (second.multiply(second_strip), ...);
    };
    const auto strip = first.strip(activations);
    if constexpr ((SAME<First, Second> || ...)) with(strip, strip);
    else with(strip, second.strip(activations)...);
    sync_block();
}
