// The core of every product of a decode window: one warp's share of the columns of a run of tiles, against at most 8 tokens.
//
// A tensor-core product has 8 columns. With fewer tokens than that, the spare columns carry the activations of the
// following steps, so that one load serves several; each step then keeps only its own columns.
//
// Q2_0 against one token, the bulk of most models' experts, uses the spare columns to skip decoding: its two blocks
// in a step get a column each, so their scales can be applied to the sums, and the codes go in as the subnormal halves
// that they already are.
#pragma once
#include "window/weights.cuh"

// The activations for STEPS times 128 columns.
template <class M, u32 STEPS, u32 TOKENS> class Strip {
  public:
    // `activations(token, column)` gives eight f16.
    template <class Source> DEVICE Strip(Columns<M> columns, Source activations) : columns(columns) {
        const u32 g = operand_lane() / 4, t = operand_lane() % 4;
        UNROLL for (u32 batch = 0; batch < BATCHES; ++batch) {
            const u32 step = batch * SHARING + (RAW ? g % 4 : g / TOKENS), group = columns.first_group + 4 * step + t;
            UNROLL for (u32 piece = 0; piece < 4; ++piece) b[batch][piece] = {};
            if (step < STEPS && group < columns.end_group && (!RAW || g / 4 == t / 2))
                UNROLL for (u32 piece = 0; piece < 4; ++piece) b[batch][piece] = activations(g % TOKENS, 32 * group + 8 * piece);
        }
    }

    // Leaves `sums[(tile * TOKENS + token) * 16 + row]`.
    template <class Weights> DEVICE void multiply(Weights& weights, u32 tiles, float* sums) {
        if constexpr (RAW) UNROLL for (u32 batch = 0; batch < BATCHES; ++batch) suit_raw_codes(batch);
        NO_UNROLL for (u32 tile = 0; tile < tiles; ++tile) {
            float totals[4] = {};
            UNROLL for (u32 step = 0; step < STEPS; ++step) add_step(totals, weights.slot(tile, step), step);
            store(totals, sums + tile * TOKENS * 16);
        }
    }

  private:
    static constexpr bool RAW = M::FORMAT == Q2_0 && TOKENS == 1;
    static constexpr u32 SHARING = RAW ? 4 : 8 / TOKENS, BATCHES = divide_up(STEPS, SHARING);
    const Columns<M> columns;
    Pairs b[BATCHES][4];
    float input_sums[BATCHES][2];

    DEVICE void add_step(float (&totals)[4], const Slot<M>& slot, u32 step) const {
        const u32 t = lane() % 4, share = step % SHARING;
        Accumulator<RAW ? 1 : 2> product;
        UNROLL for (u32 piece = 0; piece < 4; ++piece) {
            u32 a[2][4];
            if constexpr (RAW) slot.raw_fragments(a, piece);
            else slot.fragments(a, columns.group_at(step), piece);
            const Pairs& own = b[step / SHARING][piece];
            UNROLL for (u32 i = 0; i < 2; ++i) product.add(a[i], own[2 * i], own[2 * i + 1], i);
        }
        const Floats c = product.sums();
        const u32 raw_scales = RAW ? swap_with_operand_lane(slot.scale[0]) : 0;
        if constexpr (TOKENS > 1) {
            if (2 * t / TOKENS == share) UNROLL for (u32 i = 0; i < 4; ++i) totals[i] += c[i];
        } else if ((RAW ? t % 2 : t) == share / 2) {
            UNROLL for (u32 row = 0; row < 2; ++row) {
                const u32 i = 2 * row + step % 2;
                if constexpr (RAW) totals[2 * row] += (c[i] * 0x1p24f - input_sums[step / SHARING][step % 2]) * (row ? high_of(raw_scales) : low_of(raw_scales));
                else totals[2 * row] += c[i];
            }
        }
    }

    // Gathers each token's columns from the lanes that hold some.
    DEVICE void store(const float (&totals)[4], float* sums) const {
        const u32 g = lane() / 4, t = lane() % 4;
        UNROLL for (u32 column = 0; column < smaller(TOKENS, 2); ++column) {
            Vector<float, 2> rows{totals[column], totals[2 + column]};
            UNROLL for (u32 mask = 2; 2 * mask >= TOKENS && mask; mask /= 2)
                if (2 * mask < STEPS * TOKENS || (RAW && mask == 2)) UNROLL for (u32 row = 0; row < 2; ++row) rows[row] += exchange(rows[row], mask);
            if (2 * t < TOKENS) *(Vector<float, 2>*)(sums + (2 * t + column) * 16 + 2 * g) = rows;
        }
    }

    // Sums the activations for the codes' offset of 1, and undoes the factor 4^n that quad n's place in its byte gives it.
    DEVICE void suit_raw_codes(u32 batch) {
        constexpr u32 ONE = 0x3c003c00;
        Accumulator<2> product;
        UNROLL for (u32 quad = 0; quad < 8; ++quad) {
            u32* pairs = &b[batch][quad / 2][quad % 2 * 2];
            product.add({ONE, ONE, ONE, ONE}, pairs[0], pairs[1], quad);
            if (quad % 4) UNROLL for (u32 i = 0; i < 2; ++i) pairs[i] = pair_multiply(pairs[i], ONE - quad % 4 * 0x08000800);
        }
        const Floats sums = product.sums();
        UNROLL for (u32 i = 0; i < 2; ++i) input_sums[batch][i] = sums[i];
    }
};

template <u32 COUNT> DEVICE float sum_strided(const float* values, u32 stride) {
    float sums[4] = {};
    UNROLL for (u32 i = 0; i < COUNT; ++i) sums[i % 4] = i < 4 ? values[i * stride] : sums[i % 4] + values[i * stride];
    return sums[0] + sums[1] + (sums[2] + sums[3]);
}

// A run of RUN tiles that are staged, or with a RUN of 0 one tile that is held.
template <class M, u32 STEPS, u32 RUN, u32 COPIERS>
DEVICE auto start_weights(Memory& memory, Place matrix, u32 first_tile, u32 tiles, Columns<M> columns, u8* room) {
    if constexpr (RUN > 0) return StagedWeights<M, COPIERS>(memory, matrix, first_tile, tiles, columns, room);
    else return HeldWeights<M, STEPS>(memory, matrix, first_tile, columns);
}

// Block `block`'s run of tiles, with their columns divided among its warps.
template <class M, u32 RUN, u32 TOKENS> class SplitProduct {
  public:
    static constexpr u32 TILES = larger(RUN, 1), BLOCKS = divide_up(TILES_OF<M>, TILES), TILE_VALUES = 16 * TOKENS;
    static constexpr u32 SUMS = WARPS * TILES * TILE_VALUES, STAGED_BYTES = RUN * StagedWeights<M, THREADS>::STRIDE;
    static constexpr bool COPIES_TO_SHARED = RUN > 0 || M::CODEBOOK_BYTES > 0;

    DEVICE SplitProduct(Memory& memory, Place matrix, u32 block, float* sums, u8* room)
        : first_tile(block * TILES), tiles(TILES == 1 ? 1 : smaller(TILES, TILES_OF<M> - first_tile)),
          weights(start_weights<M, STEPS, RUN, THREADS>(memory, matrix, first_tile, tiles, columns(), room)),
          factor(factor_of<M>(memory, matrix)), sums(sums) {}

    template <class Source> DEVICE auto strip(Source activations) const { return Strip<M, STEPS, TOKENS>(columns(), activations); }
    template <class Own> DEVICE void multiply(Own strip) { strip.multiply(weights, tiles, sums + warp() * TILES * TILE_VALUES); }

    // After a barrier: the results, by tile, token and row.
    DEVICE u32 values() const { return tiles * TILE_VALUES; }
    DEVICE u32 token_of(u32 index) const { return index / 16 % TOKENS; }
    DEVICE u32 row_of(u32 index) const { return 16 * (first_tile + index / TILE_VALUES) + index % 16; }
    DEVICE float result(u32 index) const { return factor * sum_strided<WARPS>(sums + index, TILES * TILE_VALUES); }

  private:
    static constexpr u32 STEPS = divide_up(STEPS_OF<M>, WARPS);
    static DEVICE Columns<M> columns() { return {warp() * STEPS * 4}; }

    const u32 first_tile, tiles;
    Either<(RUN > 0), StagedWeights<M, THREADS>, HeldWeights<M, STEPS>> weights;
    const float factor;
    float* const sums;
};

// The whole block takes its products through all their tiles.
template <class Source, class... Products> DEVICE void multiply_all(Source activations, Products&... products) {
    const auto with = [&](auto... strips) {
        if constexpr ((Products::COPIES_TO_SHARED || ...)) {
            wait_for_copies<0>();
            sync_block();
        }
        (products.multiply(strips), ...);
    };
    with(products.strip(activations)...);
    sync_block();
}
