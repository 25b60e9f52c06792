// The GEMM of gemm.cuh on the int8 tensor cores, which a GeForce runs four times as fast. The weights' codes go in
// exactly, and the activations as int8_rows.cuh describes them.
//
// A product has 32 columns, or 16 if a group has two scales. Its sums start from the bits of the float BIAS, so they
// end as the float BIAS + sum, and one fused multiply-add both converts and scales each. What the BIASes add up to is
// taken off once for a step.
//
// Constants  Those of gemm_block.cuh, and RAGGED_TOKENS: a block computes its tokens in multiples of this
// Shared     STAGES     see gemm_block.cuh
//            TRANSPOSE  for each warp, Pairs [5][32]: four planes of codes and one of scales
#pragma once
#include "prefill/staged_int8_rows.cuh"

#include "prefill/gemm_block.cuh"

static_assert(TRANSPOSE_BYTES >= WARPS * 5 * 32 * sizeof(Pairs));

// No sum of 32 products reaches 2^19, nor one of 64 with the smaller codes of Q2_0.
constexpr float BIAS = 0x1p23f + 0x1p19f;

// This lane's part of a bundle of 8 tokens: operands of token g, and the scales of tokens 2 t and 2 t + 1.
struct Bundle {
    Pairs codes[2];
    u32 sum;
    float scales[2];

    DEVICE void load(u32 stage, u32 bundle) {
        const u8* own = shared_at<u8>(stage + MMA_GROUP * STEP_BYTES) + 8 * bundle * STEP_BYTES;
        const u8* pair = shared_at<u8>(stage + token_in(0, 0) * STEP_BYTES) + 8 * bundle * STEP_BYTES;
        UNROLL for (u32 i = 0; i < 2; ++i) {
            codes[i] = ((const Pairs*)own + 2 * MMA_THREAD)[i];
            scales[i] = *(const float*)(pair + i * STEP_BYTES + INT8_SCALE_AT);
        }
        sum = ((const u16*)own + MMA_THREAD)[INT8_SUMS_AT / 2];
    }
};

// Up to four products that are under way.
struct Products {
    u32 c[4][4];
};

// One step of one tile, as A operands.
template <class M> class Int8Fragments {
  public:
    // A lane loads a whole group, and a product needs each lane to hold a quarter of the same group. So the four lanes
    // of a pair of rows transpose their codes, through planes in which neither side meets a bank twice.
    DEVICE Int8Fragments(const PackedFragment<M>& packed, u32 group) {
        Pairs* room = shared_at<Pairs>(TRANSPOSE_AT) + warp() * 5 * 32;
        sync_warp();
        UNROLL for (u32 half = 0; half < 2; ++half) {
            u32 quads[2][2][2];
            UNROLL for (u32 i = 0; i < 4; ++i) packed.signed_bytes(quads[i / 2][i % 2], i % 2, i / 2 * 2 + half);
            UNROLL for (u32 i = 0; i < 2; ++i) {
                const u32 t = 2 * half + i;
                room[32 * t + (lane() ^ t)] = {quads[0][0][i], quads[0][1][i], quads[1][0][i], quads[1][1][i]};
            }
        }
        Scales own;
        UNROLL for (u32 i = 0; i < 2 * PARTS; ++i) {
            const Factors factors = packed.factors(i % 2, group % 8, i / 2);
            own[i] = factors.scale * (1.0f / (1 << PackedFragment<M>::BYTE_SHIFT));
            if (PackedFragment<M>::HAS_OFFSET) offsets[i % 2] = pack_half2_in_range(factors.offset, 0);
        }
        Scales* all_scales = (Scales*)(room + 4 * 32);
        all_scales[lane()] = own;
        sync_warp();
        UNROLL for (u32 each = 0; each < 4; ++each) {
            codes[each] = room[32 * MMA_THREAD + (lane() ^ each)];
            if (each % JOINED == 0) scales[each] = all_scales[4 * MMA_GROUP + each];
        }
        UNROLL for (u32 row = 0; row < 2; ++row) {
            float total = 0;
            UNROLL for (u32 i = 0; i < 4 * PARTS; i += JOINED) total += scales[i / PARTS][i % PARTS * 2 + row];
            start[row] = -BIAS * total;
        }
    }

    // Starts the products of two groups: the `half` of a step.
    DEVICE Products multiply(const Bundle& tokens, u32 half) const {
        Products products;
        UNROLL for (u32 i = 0; i < 2 * PARTS; ++i) {
            const u32 group = 2 * half + i / PARTS, part = i % PARTS;
            const u32* b = tokens.codes[half].at + i / PARTS * 2;
            auto& c = products.c[i / JOINED];
            if (i % JOINED == 0) {
                UNROLL for (u32 j = 0; j < 4; ++j) c[j] = as_bits(BIAS);
            }
            if constexpr (PARTS == 2) {
                multiply_bytes(c, codes[group][2 * part], codes[group][2 * part + 1], b[part]);
            } else {
                multiply_bytes(c, codes[group].at, b[0], b[1]);
            }
        }
        return products;
    }

    // Scales them into `step_sums`, which after the second half go into `sums`.
    DEVICE void add(Floats& sums, Floats& step_sums, const Products& products, const Bundle& tokens, u32 half) const {
        if (half == 0) step_sums = {start[0], start[0], start[1], start[1]};
        UNROLL for (u32 i = 0; i < 2 * PARTS / JOINED; ++i) {
            UNROLL for (u32 j = 0; j < 4; ++j) {
                step_sums[j] += as_float(products.c[i][j]) * scales[2 * half + i / PARTS][i % PARTS * 2 + j / 2];
            }
        }
        if (half == 0) return;
        if constexpr (PackedFragment<M>::HAS_OFFSET) {
            multiply_short_fragments(step_sums.at, offsets[0], offsets[1], tokens.sum);
        }
        sums = sums + step_sums * Floats{tokens.scales[0], tokens.scales[1], tokens.scales[0], tokens.scales[1]};
    }

  private:
    // Two groups of Q2_0 have one scale, and its codes are small enough for their sums to be joined.
    static constexpr u32 PARTS = PackedFragment<M>::PARTS, JOINED = M::FORMAT == Q2_0 ? 2 : 1;
    static_assert(PackedFragment<M>::HAS_CODES && !(PackedFragment<M>::HAS_OFFSET && PARTS == 2),
                  "this type has no int8 GEMM");
    // [part][row].
    using Scales = Vector<float, 2 * PARTS>;
    Pairs codes[4];
    Scales scales[4];
    float start[2];
    u32 offsets[2];
};

// One tile's weights, loaded a step ahead of their use.
template <class M> class TileStream {
  public:
    DEVICE TileStream(Memory& memory, Place matrix, u32 tile) : tile(tile_of<M>(memory, matrix, tile)) {
        next.load(this->tile, group_at<M>(0));
    }

    DEVICE Int8Fragments<M> fragments(u32 step) {
        const Int8Fragments<M> unpacked(next, group_at<M>(step));
        next.load(tile, group_at<M>(step + 1));
        return unpacked;
    }

  private:
    const StoredTile tile;
    PackedFragment<M> next;
};

// The whole block calls this, the warps without tiles (`idle`) too, since they share the copying.
template <class First, class Second, class Input>
DEVICE void gemm(Sums& sums, Input& activations, TileStream<First> first, TileStream<Second> second, bool idle) {
    UNROLL for (u32 i = 0; i < 2 * BUNDLES; ++i) sums[i % 2][i / 2] = {};
    const u32 count = idle ? 0 : activations.count;
    // The codebooks came with the first stage.
    if (First::CODEBOOK_BYTES + Second::CODEBOOK_BYTES > 0) activations.take();
    NO_UNROLL for (u32 step = 0; step < STEPS_OF<First>; ++step) {
        const auto lower = first.fragments(step);
        const auto upper = second.fragments(step);
        activations.take();
        activations.start(step + STAGES - 1);
        // A bundle is four turns: each tile with each half of the step. Products start AHEAD turns before their use.
        constexpr u32 AHEAD = 2;
        Bundle tokens[BUNDLES];
        Products products[4 * BUNDLES];
        Floats step_sums[2];
        const auto multiply = [&](u32 turn) {
            if (turn >= 4 * BUNDLES) return;
            if (turn % 4 == 2 && turn / 4 + 1 < BUNDLES) tokens[turn / 4 + 1].load(activations.stage(), turn / 4 + 1);
            products[turn] = turn % 2 ? upper.multiply(tokens[turn / 4], turn / 2 % 2)
                                      : lower.multiply(tokens[turn / 4], turn / 2 % 2);
        };
        tokens[0].load(activations.stage(), 0);
        UNROLL for (u32 turn = 0; turn < AHEAD; ++turn) multiply(turn);
        UNROLL for (u32 turn = 0; turn < 4 * BUNDLES; ++turn) {
            if (2 * turn % RAGGED_TOKENS == 0 && 2 * turn >= count) break;
            multiply(turn + AHEAD);
            if (turn % 2) {
                upper.add(sums[1][turn / 4], step_sums[1], products[turn], tokens[turn / 4], turn / 2 % 2);
            } else {
                lower.add(sums[0][turn / 4], step_sums[0], products[turn], tokens[turn / 4], turn / 2 % 2);
            }
        }
        activations.advance();
    }
}
