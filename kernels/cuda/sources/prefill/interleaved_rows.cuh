// Activations for warpgroup_gemm.cuh: f16 rows, whose columns are interleaved within each step of 128.
//
// In each matmul, the weights of lane t come from the step's group t, which is 16 pairs of columns. wgmma reads the
// activations by itself, and wants the four lanes' pairs side by side. So pair q of group t is stored at 4 q + t.
#pragma once
#include "math.cuh"

// Pairs 4 q to 4 q + 3 of the result, where `pair(i)` gives the step's pair i.
template <class Pair> DEVICE Pairs interleaved(u32 q, Pair pair) {
    return {pair(q), pair(16 + q), pair(32 + q), pair(48 + q)};
}
