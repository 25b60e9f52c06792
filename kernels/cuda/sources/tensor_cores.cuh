// Matmuls of 16 by 16 by 8, in the fragments of multiply_fragments (primitives.cuh), on every generation of tensor
// core.
//
// Volta's multiply four separate tiles of 8 by 8 by 4. A lane of each holds just what a lane of the later layout does,
// so the operands only have to be loaded by other lanes, and each tile takes a quarter of the depth. The quarters are
// added up once, at the end.
#pragma once
#include "math.cuh"

// A lane's place in a fragment: PTX's groupID and threadID_in_group, which kernels call g and t.
// It holds rows g and g + 8 of A and of the sums, column g of B, and columns 2 t and 2 t + 1 of the sums.
#define MMA_GROUP (lane() / 4)
#define MMA_THREAD (lane() % 4)

// The lane whose operands this one gives to an Accumulator. Sums come back to their own lanes.
// On Volta, that is the lane with bits 0 and 1 swapped for bits 2 and 3.
DEVICE u32 operand_lane() { return MMA_DEPTH ? lane() : (lane() & 16) | (lane() % 4 * 4) | (lane() / 4 % 4); }
// That lane's g and t.
#define OPERAND_GROUP (operand_lane() / 4)
#define OPERAND_THREAD (operand_lane() % 4)

// Swaps a value with the lane whose operands this one gives, which gives this one's.
DEVICE u32 swap_with_operand_lane(u32 value) { return MMA_DEPTH ? value : shuffle(value, operand_lane()); }

#if MMA_DEPTH

// Sums of one tile. Products in different chains need not wait for each other.
template <u32 CHAINS = 1> class Accumulator {
  public:
    DEVICE void add(const u32 (&a)[4], u32 b0, u32 b1, u32 chain = 0) {
        multiply_fragments(chains[chain % CHAINS], a, b0, b1);
    }

    DEVICE Floats sums() const {
        Floats total;
        UNROLL for (u32 i = 0; i < 4 * CHAINS; ++i) {
            total[i % 4] = i < 4 ? chains[0][i] : total[i % 4] + chains[i / 4][i % 4];
        }
        return total;
    }

  private:
    float chains[CHAINS][4] = {};
};

// One product, with operands from their own lanes.
DEVICE void multiply_accumulate(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { multiply_fragments(c, a, b0, b1); }

#else

template <u32 CHAINS = 1> class Accumulator {
  public:
    DEVICE void add(const u32 (&a)[4], u32 b0, u32 b1, u32 = 0) {
        UNROLL for (u32 half = 0; half < 2; ++half) multiply_quarters(halves[half], a[half], a[2 + half], b0, b1);
    }

    // The whole warp calls this.
    DEVICE Floats sums() const {
        const auto fold = [](u32 mask, float first, float second) {
            const bool keeps_second = lane() & mask;
            return (keeps_second ? second : first) + shuffle_xor(keeps_second ? first : second, mask);
        };
        Floats total;
        UNROLL for (u32 i = 0; i < 4; ++i) {
            const float* parts = halves[i / 2] + i % 2;
            const float sum = fold(4, fold(8, parts[0], parts[2]), fold(8, parts[4], parts[6]));
            total[i] = as_float(shuffle(as_bits(sum), (lane() & 24) | (lane() % 4 * 2) | (lane() / 4 % 2)));
        }
        return total;
    }

  private:
    float halves[2][8] = {};
};

DEVICE void multiply_accumulate(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const auto fetch = [](u32 pair) { return swap_with_operand_lane(pair); };
    Accumulator<> product;
    product.add({fetch(a[0]), fetch(a[1]), fetch(a[2]), fetch(a[3])}, fetch(b0), fetch(b1));
    const Floats sums = product.sums();
    UNROLL for (u32 i = 0; i < 4; ++i) c[i] += sums[i];
}

#endif
