// Split-K GEMV: the warps of a block divide the columns of one tile, and add their sums through shared memory.
// Needs WEIGHT_REGISTERS, for weights.cuh.
#pragma once
#include "decode/gemv.cuh"

// One tile, by a whole block. `sums` has room for SUMS floats, and `room` is for weights that are STAGED.
template <class M, u32 TOKENS, bool STAGED = false> class SplitKGemv {
  public:
    static constexpr u32 VALUES = 16 * TOKENS, SUMS = WARPS * VALUES;
    static constexpr bool COPIES_TO_SHARED = STAGED || M::CODEBOOK_BYTES > 0;

    DEVICE SplitKGemv(Memory& memory, Place matrix, u32 tile, float* sums, u8* room = nullptr)
        : tile(tile),
          weights(start_weights<M, STEPS, STAGED, THREADS>(memory, matrix, tile, columns(), room)),
          factor(factor_of<M>(memory, matrix)),
          sums(sums) {}

    template <class Source> DEVICE auto gemv(Source activations) const {
        return start_gemv<M, STEPS, TOKENS>(columns(), activations);
    }
    template <class Own> DEVICE void multiply(const Own& gemv) { gemv.multiply(weights, sums + warp() * VALUES); }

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

// The whole block carries out one GEMV or two. Two of one shape share their activations.
template <class Source, class First, class... Second>
DEVICE void multiply_all(Source activations, First& first, Second&... second) {
    const auto with = [&](const auto& first_gemv, const auto&... second_gemv) {
        if constexpr (COPY_TO_SHARED<First, Second...>) {
            wait_for_copies<0>();
            sync_block();
        }
        first.multiply(first_gemv);
        (second.multiply(second_gemv), ...);
    };
    const auto gemv = first.gemv(activations);
    if constexpr ((SAME<First, Second> || ...)) {
        with(gemv, gemv);
    } else {
        with(gemv, second.gemv(activations)...);
    }
    sync_block();
}
