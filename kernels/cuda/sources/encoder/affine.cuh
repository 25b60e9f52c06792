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
    // All loads go ahead of the first store, or each would wait for the store before it.
    if constexpr (EPILOGUE == Add) {
        UNROLL for (u32 i = 0; i < 4 * BUNDLES; ++i) {
            const u32 bundle = i / 4, token = min_u32(token_in(bundle, i % 2), batch.count - 1);
            const u32 row = min_u32(row_in(tile + i / 2 % 2), STRIDE - 2);
            const auto before = memory.load<float, 2>(OUTPUT, (batch.first + token) * STRIDE + row);
            Floats& own = sums[i / 2 % 2][bundle];
            UNROLL for (u32 j = 0; j < 2; ++j) own[2 * j + i % 2] = own[2 * j + i % 2] * factor + before[j];
        }
    }
    each_token(sums, batch.count, [&](u32 token, auto first, auto second) {
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const u32 row = row_in(tile + i), index = (batch.first + token) * STRIDE + row;
            if (row >= STRIDE) continue;
            auto values = i ? second : first;
            UNROLL for (u32 j = 0; j < 2; ++j) {
                const float sum = EPILOGUE == Add ? values[j] : values[j] * factor;
                values[j] = row < Weights::ROWS ? activate(sum + biases[i][j]) : 0;
            }
            if constexpr (EPILOGUE == Add || EPILOGUE == Store) {
                memory.store<float>(OUTPUT, index, values);
            } else {
                memory.store<u16>(OUTPUT, index, pack_half2(values[0], values[1]));
            }
        }
    });
}
