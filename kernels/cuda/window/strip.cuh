// The core of every product of a decode window: one warp's share of a matrix, against at most 8 tokens.
//
// A tensor-core product has 8 columns. With fewer tokens than that, the spare columns carry the activations of the
// following steps, so that one load serves several; each step then keeps only its own columns.
#pragma once
#include "matrix.cuh"

// STEPS times 128 columns of TILES neighbouring tiles.
template <class M, u32 STEPS, u32 TILES, u32 TOKENS> class Strip {
  public:
    // Starts the first loads. They touch only weights, so this may come before the wait.
    DEVICE Strip(Memory& memory, Place matrix, u32 first_tile, u32 first_group, u32 end_group = GROUPS_OF<M>)
        : memory(memory), matrix(matrix), first_tile(first_tile), first_group(first_group), end_group(end_group) {
        UNROLL for (u32 item = 0; item < DEPTH; ++item) load(item);
    }

    // `activations(token, column)` gives eight f16. Leaves `sums[token * stride + row]`, for the strip's rows.
    template <class Source> DEVICE void multiply(Source activations, float* sums, u32 stride) {
        constexpr u32 SHARING = 8 / TOKENS;
        const u32 g = lane() / 4, t = lane() % 4;
        float totals[TILES][4] = {};
        Pairs b[4];
        UNROLL for (u32 step = 0; step < STEPS; ++step) {
            if (step % SHARING == 0) {
                const u32 own_step = step + g / TOKENS, group = first_group + 4 * own_step + t;
                UNROLL for (u32 piece = 0; piece < 4; ++piece) b[piece] = {};
                if (own_step < STEPS && group < end_group)
                    UNROLL for (u32 piece = 0; piece < 4; ++piece) b[piece] = activations(g % TOKENS, 32 * group + 8 * piece);
            }
            UNROLL for (u32 tile = 0; tile < TILES; ++tile) {
                const u32 item = step * TILES + tile;
                float c[2][4] = {};
                UNROLL for (u32 piece = 0; piece < 4; ++piece) {
                    u32 a[2][4];
                    slots[item % DEPTH].fragments(a, group_at(step), piece);
                    UNROLL for (u32 i = 0; i < 2; ++i) multiply_accumulate(c[i], a[i], b[piece][2 * i], b[piece][2 * i + 1]);
                }
                if (item + DEPTH < ITEMS) load(item + DEPTH);
                UNROLL for (u32 i = 0; i < 4; ++i)
                    if ((2 * t + i % 2) / TOKENS == step % SHARING) totals[tile][i] += c[0][i] + c[1][i];
            }
        }
        UNROLL for (u32 tile = 0; tile < TILES; ++tile) {
            UNROLL for (u32 column = 0; column < smaller(TOKENS, 2); ++column) {
                Vector<float, 2> rows;
                UNROLL for (u32 row = 0; row < 2; ++row) {
                    rows[row] = totals[tile][2 * row + column] + (TOKENS == 1 ? totals[tile][2 * row + 1] : 0);
                    UNROLL for (u32 mask = 2; 2 * mask >= TOKENS && mask; mask /= 2) rows[row] += exchange(rows[row], mask);
                }
                if (2 * t < TOKENS) *(Vector<float, 2>*)(sums + (2 * t + column) * stride + 16 * tile + 2 * g) = rows;
            }
        }
    }

  private:
    static constexpr u32 ITEMS = STEPS * TILES;
    static constexpr u32 DEPTH = larger(1, smaller(ITEMS, WEIGHT_REGISTERS / Slot<M>::REGISTERS));

    Memory& memory;
    const Place matrix;
    const u32 first_tile, first_group, end_group;
    Slot<M> slots[DEPTH];

    // Past the end, any weights will do: the activations there are zero.
    DEVICE u32 group_at(u32 step) const { return smaller(first_group + 4 * step + lane() % 4, GROUPS_OF<M> - 1); }

    DEVICE void load(u32 item) {
        slots[item % DEPTH].load(memory, tile_of<M>(matrix, first_tile + item % TILES), group_at(item / TILES));
    }
};

template <u32 COUNT> DEVICE float sum_strided(const float* values, u32 stride) {
    float sum = 0;
    UNROLL for (u32 i = 0; i < COUNT; ++i) sum += values[i * stride];
    return sum;
}

// A block's TILES tiles, with their columns divided among its warps.
template <class M, u32 TILES, u32 TOKENS> class SplitProduct {
  public:
    static constexpr u32 ROWS = 16 * TILES, VALUES = ROWS * TOKENS, ROOM = WARPS * VALUES;

    DEVICE SplitProduct(Memory& memory, Place matrix, u32 first_tile, float* room)
        : strip(memory, matrix, first_tile, warp() * STEPS * 4), factor(factor_of<M>(memory, matrix)), room(room) {}

    template <class Source> DEVICE void multiply(Source activations) { strip.multiply(activations, room + warp() * VALUES, ROWS); }

    // After a barrier: the result for token `index / ROWS` and row `index % ROWS`.
    DEVICE float result(u32 index) const { return factor * sum_strided<WARPS>(room + index, VALUES); }

  private:
    static constexpr u32 STEPS = divide_up(STEPS_OF<M>, WARPS);
    Strip<M, STEPS, TILES, TOKENS> strip;
    const float factor;
    float* const room;
};
