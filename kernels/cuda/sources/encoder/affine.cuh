// A linear layer with a bias, for every patch. Its epilogue stores, adds to a residual, or applies a GELU.
//
// Arguments  INPUT    f16 [T][COPIES][columns]
//            WEIGHTS  a matrix of type Weights, with an even number of rows
//            BIAS     f32 [rows], optional
//            OUTPUT   [T][COPIES][STRIDE]: f32 for Store and Add, and else f16 with zeros past the rows
// Constants  EPILOGUE, STRIDE, and those of batch.cuh and gemm.cuh
// Grid       x: 2 WARPS tiles of 16 rows, y: batch
// Shared     STAGES   see gemm.cuh
#include "prefill/batch.cuh"
#include "prefill/gemm.cuh"

// The normal distribution's function, within 1e-7 (Abramowitz and Stegun, 7.1.26).
DEVICE float normal_cdf(float x) {
    const float t = divide_roughly(1, 1 + 0.2316419f * magnitude(x));
    const float series = 0.2548296f + t * (-0.28449672f + t * (1.4214138f + t * (-1.4531521f + t * 1.0614054f)));
    const float tail = 0.5f * t * series * exponential(-0.5f * x * x);
    return x < 0 ? tail : 1 - tail;
}

DEVICE float activate(float x) {
    if (EPILOGUE == Gelu) return x * normal_cdf(x);
    return EPILOGUE == GeluTanh ? x * sigmoid(1.5957692f * (x + 0.044715f * x * x * x)) : x;
}

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const Batch batch = Batch::of_block(memory);
    start_codebooks<Weights>();
    const u32 tile = 2 * (block_x() * WARPS + warp());
    const Place matrix{WEIGHTS, 0};
    const float factor = factor_of<Weights>(memory, matrix);
    auto activations = start_activations<Weights::COLUMNS>(memory, INPUT, batch.count, InOrder{batch.first});
    Sums sums;
    gemm<Weights, Weights>(sums, activations, {memory, matrix, tile}, {memory, matrix, tile + 1},
                           tile >= TILES_OF<Weights>);
    Vector<float, 2> biases[2] = {};
    UNROLL for (u32 i = 0; i < 2; ++i) {
        if (present(BIAS) && row_in(tile + i) < Weights::ROWS)
            biases[i] = memory.load<float, 2>(BIAS, row_in(tile + i));
    }
    each_token(sums, batch.count, [&](u32 token, auto first, auto second) {
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const u32 row = row_in(tile + i), index = (batch.first + token) * STRIDE + row;
            if (row >= STRIDE) continue;
            auto values = i ? second : first;
            UNROLL for (u32 j = 0; j < 2; ++j) {
                values[j] = row < Weights::ROWS ? activate(values[j] * factor + biases[i][j]) : 0;
            }
            if constexpr (EPILOGUE == Add) {
                const auto before = memory.load<float, 2>(OUTPUT, index);
                memory.store<float>(OUTPUT, index, Vector<float, 2>{before[0] + values[0], before[1] + values[1]});
            } else if constexpr (EPILOGUE == Store) {
                memory.store<float>(OUTPUT, index, values);
            } else {
                memory.store<u16>(OUTPUT, index, pack_half2(values[0], values[1]));
            }
        }
    });
}
