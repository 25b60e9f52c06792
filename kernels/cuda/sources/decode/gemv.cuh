// The core of every matmul in decode: one warp's share of the columns of a tile of 16 rows, against at most 16 tokens.
// The weights are the A operand of the tensor cores, and the activations are B. That has 8 columns, and the first two
// kinds of GEMV each have a use for those that no token needs. Needs WEIGHT_REGISTERS, for weights.cuh.
#pragma once
#include "decode/weights.cuh"

// The activations for STEPS times 128 columns, against dequantised weights. The spare columns carry the activations of
// the following steps, so that one load serves several; each step then keeps only its own columns.
template <class M, u32 STEPS, u32 TOKENS> class WeightGemv {
  public:
    // `activations(token, column, piece)` gives the eight f16 from column + 8 piece on.
    template <class Source> DEVICE WeightGemv(Columns<M> columns, Source activations) : columns(columns) {
        const u32 g = OPERAND_GROUP, t = OPERAND_THREAD;
        UNROLL for (u32 batch = 0; batch < BATCHES; ++batch) {
            const u32 step = batch * SHARING + g / TOKENS, group = columns.first_group + 4 * step + t;
            UNROLL for (u32 piece = 0; piece < 4; ++piece) b[batch][piece] = {};
            if (step < STEPS && columns.has(group)) {
                UNROLL for (u32 piece = 0; piece < 4; ++piece) {
                    b[batch][piece] = activations(g % TOKENS, 32 * group, piece);
                }
            }
        }
    }

    // Leaves `sums[token * 16 + row]`.
    template <class Weights> DEVICE void multiply(Weights& weights, float* sums) const {
        float totals[4] = {};
        UNROLL for (u32 step = 0; step < STEPS; ++step) add_step(totals, weights.fragment(step), step);
        store(totals, sums);
    }

  private:
    static constexpr u32 SHARING = 8 / TOKENS, BATCHES = divide_up(STEPS, SHARING);
    const Columns<M> columns;
    Pairs b[BATCHES][4];

    template <class Step> DEVICE void add_step(float (&totals)[4], const Step& fragment, u32 step) const {
        const u32 t = MMA_THREAD, share = step % SHARING;
        Accumulator<2> product;
        UNROLL for (u32 piece = 0; piece < 4; ++piece) {
            u32 a[2][4];
            fragment.fragments(a, columns.group_at(step), piece);
            const Pairs& own = b[step / SHARING][piece];
            UNROLL for (u32 i = 0; i < 2; ++i) product.add(a[i], own[2 * i], own[2 * i + 1], i);
        }
        const Floats c = product.sums();
        if constexpr (TOKENS > 1) {
            if (2 * t / TOKENS == share) {
                UNROLL for (u32 i = 0; i < 4; ++i) totals[i] += c[i];
            }
        } else if (t == share / 2) {
            UNROLL for (u32 row = 0; row < 2; ++row) totals[2 * row] += c[2 * row + step % 2];
        }
    }

    // Gathers each token's columns from the lanes that hold some.
    DEVICE void store(const float (&totals)[4], float* sums) const {
        const u32 g = MMA_GROUP, t = MMA_THREAD;
        UNROLL for (u32 column = 0; column < min_u32(TOKENS, 2); ++column) {
            Vector<float, 2> rows{totals[column], totals[2 + column]};
            UNROLL for (u32 mask = 2; 2 * mask >= TOKENS && mask; mask /= 2) {
                if (2 * mask < STEPS * TOKENS) {
                    UNROLL for (u32 row = 0; row < 2; ++row) rows[row] += shuffle_xor(rows[row], mask);
                }
            }
            if (2 * t < TOKENS) *(Vector<float, 2>*)(sums + (2 * t + column) * 16 + 2 * g) = rows;
        }
    }
};

// The same for one token, against bare codes, which takes about half the instructions. Columns 2 t and 2 t + 1 have
// only the t-th group's activations, of two steps. So a group's sum arrives in the very lane that holds its factors.
template <class M, u32 STEPS> class CodeGemv {
  public:
    template <class Source> DEVICE CodeGemv(Columns<M> columns, Source activations) : columns(columns) {
        const u32 g = OPERAND_GROUP, t = OPERAND_THREAD;
        UNROLL for (u32 batch = 0; batch < BATCHES; ++batch) {
            const u32 step = SHARING * batch + g % SHARING, group = columns.first_group + 4 * step + t;
            UNROLL for (u32 piece = 0; piece < 4; ++piece) b[batch][piece] = {};
            if (g / SHARING == t / JOINED && step < STEPS && columns.has(group)) {
                UNROLL for (u32 piece = 0; piece < 4; ++piece) { b[batch][piece] = activations(0, 32 * group, piece); }
            }
        }
        UNROLL for (u32 batch = 0; batch < BATCHES; ++batch) suit_codes(batch);
    }

    template <class Weights> DEVICE void multiply(Weights& weights, float* sums) const {
        float totals[2] = {};
        UNROLL for (u32 step = 0; step < STEPS; ++step) add_step(totals, weights.fragment(step), step);
        const u32 row = lane() % 2;
        const float half = (row ? totals[1] : totals[0]) + shuffle_xor(row ? totals[0] : totals[1], 1);
        const float sum = half + shuffle_xor(half, 2);
        if (MMA_THREAD < 2) sums[MMA_GROUP * 2 + row] = sum * (1 / CODE_UNIT);
    }

  private:
    // Two groups of Q2_0 have one scale, so they can share their columns, which then last for four steps.
    static constexpr u32 JOINED = M::FORMAT == Q2_0 ? 2 : 1, SHARING = 2 * JOINED;
    static constexpr u32 BATCHES = divide_up(STEPS, SHARING), PARTS = PackedFragment<M>::PARTS;
    static constexpr bool NEEDS_INPUT_SUMS = PackedFragment<M>::ZERO > 0 || PackedFragment<M>::HAS_OFFSET;
    // What a code of 1 is as a half. All sums are in this unit until the end.
    static constexpr float CODE_UNIT = 0x1p-24f;
    const Columns<M> columns;
    Pairs b[BATCHES][4];
    float input_sums[BATCHES][2][PARTS];

    // Sums each part's activations, for the zero or the offset, and undoes the factor that a code's place in its byte
    // gives it.
    DEVICE void suit_codes(u32 batch) {
        // The pair (1, 1), and the lowest bit of both its exponents.
        constexpr u32 ONE = 0x3c003c00, EXPONENT_UNIT = 0x04000400;
        Accumulator<2 / PARTS> products[PARTS];
        UNROLL for (u32 quad = 0; quad < 8; ++quad) {
            u32* pairs = &b[batch][quad / 2][quad % 2 * 2];
            if constexpr (NEEDS_INPUT_SUMS) {
                products[quad * PARTS / 8].add({ONE, ONE, ONE, ONE}, pairs[0], pairs[1], quad);
            }
            if (const u32 bit = PackedFragment<M>::bit_of(quad)) {
                UNROLL for (u32 i = 0; i < 2; ++i) pairs[i] = pair_multiply(pairs[i], ONE - bit * EXPONENT_UNIT);
            }
        }
        if constexpr (NEEDS_INPUT_SUMS) {
            UNROLL for (u32 part = 0; part < PARTS; ++part) {
                const Floats sums = products[part].sums();
                UNROLL for (u32 i = 0; i < 2; ++i) {
                    input_sums[batch][i][part] = sums[i] * (CODE_UNIT * max_u32(PackedFragment<M>::ZERO, 1));
                }
            }
        }
    }

    DEVICE void add_step(float (&totals)[2], const PackedFragment<M>& fragment, u32 step) const {
        Accumulator<> products[PARTS];
        UNROLL for (u32 piece = 0; piece < 4; ++piece) {
            u32 a[2][4];
            fragment.code_fragments(a, piece);
            const Pairs& own = b[step / SHARING][piece];
            UNROLL for (u32 i = 0; i < 2; ++i) products[piece * PARTS / 4].add(a[i], own[2 * i], own[2 * i + 1]);
        }
        const auto own_lane = [](float value) { return as_float(swap_with_operand_lane(as_bits(value))); };
        UNROLL for (u32 part = 0; part < PARTS; ++part) {
            const Floats sums = products[part].sums();
            UNROLL for (u32 row = 0; row < 2; ++row) {
                const auto [scale, offset] = fragment.factors(row, columns.group_at(step) % 8, part);
                const float sum = sums[2 * row + step % 2];
                const float input_sum = NEEDS_INPUT_SUMS ? input_sums[step / SHARING][step % 2][part] : 0;
                const float own_scale = own_lane(scale);
                if (lane() % JOINED == step % SHARING / 2) {
                    totals[row] += own_scale * (PackedFragment<M>::ZERO > 0 ? sum - input_sum : sum);
                }
                if constexpr (PackedFragment<M>::HAS_OFFSET) totals[row] += own_lane(offset) * input_sum;
            }
        }
    }
};

// For 16 tokens: each dequantised fragment meets two B operands. Their activations would fill the registers, so they
// are loaded step by step.
template <class M, u32 STEPS, class Source> class WideGemv {
  public:
    DEVICE WideGemv(Columns<M> columns, Source activations) : columns(columns), activations(activations) {}

    template <class Weights> DEVICE void multiply(Weights& weights, float* sums) const {
        Accumulator<> products[2];
        UNROLL for (u32 step = 0; step < STEPS; ++step) {
            const u32 group = columns.first_group + 4 * step + OPERAND_THREAD;
            const auto& fragment = weights.fragment(step);
            UNROLL for (u32 piece = 0; piece < 4; ++piece) {
                u32 a[2][4];
                fragment.fragments(a, columns.group_at(step), piece);
                UNROLL for (u32 half = 0; half < 2; ++half) {
                    const Pairs b =
                        columns.has(group) ? activations(8 * half + OPERAND_GROUP, 32 * group, piece) : Pairs{};
                    UNROLL for (u32 i = 0; i < 2; ++i) products[half].add(a[i], b[2 * i], b[2 * i + 1]);
                }
            }
        }
        UNROLL for (u32 half = 0; half < 2; ++half) {
            const Floats c = products[half].sums();
            UNROLL for (u32 column = 0; column < 2; ++column) {
                const u32 token = 8 * half + 2 * MMA_THREAD + column;
                *(Vector<float, 2>*)(sums + token * 16 + 2 * MMA_GROUP) = {c[column], c[2 + column]};
            }
        }
    }

  private:
    const Columns<M> columns;
    const Source activations;
};

// Activations in an argument, whose row for a token is `first_row + token * row_stride`.
template <class M> DEVICE auto rows_of(Memory& memory, u32 argument, u32 first_row = 0, u32 row_stride = 1) {
    return [=, &memory](u32 token, u32 column, u32 piece) {
        return memory.load_halves(argument, (u64)((first_row + token * row_stride) * M::COLUMNS + column) + 8 * piece);
    };
}

template <class M, u32 STEPS, u32 TOKENS, class Source> DEVICE auto start_gemv(Columns<M> columns, Source activations) {
    if constexpr (TOKENS == 16) {
        return WideGemv<M, STEPS, Source>(columns, activations);
    } else if constexpr (TOKENS == 1 && PackedFragment<M>::HAS_CODES) {
        return CodeGemv<M, STEPS>(columns, activations);
    } else {
        return WeightGemv<M, STEPS, TOKENS>(columns, activations);
    }
}
