// The first half of a hyper-connection for a decode step: the Down and Inject matrices times the RMSNorm of the
// residual. They have too few rows to fill a GPU, so a block takes one tile against one slice of one stream. A stream's
// norm is a factor of its share of the sum, so it can wait for hyper_up.cuh.
//
// Arguments  RESIDUAL     f32 [TOKENS][STREAMS][WIDTH]
//            NORM_WEIGHT  f32 [STREAMS][WIDTH]
//            DOWN         a matrix of type Down, with STREAMS * WIDTH columns
//            INJECT       optional: one of type Inject, with a row for each stream
//            PARTIAL      f32 [STREAMS][SLICES][TOKENS][PARTIAL_ROWS], written: Down's rows, then Inject's
//            SQUARES      f32 [TOKENS][STREAMS][SLICES], written: the residual's sums of squares
// Constants  The sizes above, and WEIGHT_REGISTERS. TOKENS is the most in a step.
// Grid       x: a tile of 16 rows, y: stream and slice. Up to 10 warps, with 128 columns each.
// Shared     SUMS         f32 [WARPS][TOKENS][16]
//            STAGED       f16 [WARPS][TOKENS][STAGED_ROW]: the activations
//            SQUARES      f32 [WARPS][TOKENS][sum of squares, its root]
#include "decode/gemv.cuh"

// Padded against bank conflicts.
constexpr u32 STAGED_ROW = 128 + 8;
// A warp's 128 values are scaled to this L2 norm, which makes each about 1.
constexpr float STAGED_NORM = 8;

template <class M> DEVICE void slice_product(Memory& memory, u32 matrix, u32 tile) {
    const u32 stream = block_y() / SLICES, first = (block_y() % SLICES * WARPS + warp()) * 128;
    const u32 own = stream * WIDTH + first + 4 * lane();
    const Columns<M> columns{(stream * WIDTH + first) / 32, (stream + 1) * WIDTH / 32, SLICES * WARPS * 128 > WIDTH};
    const bool inside = columns.has(own / 32);
    HeldWeights<M, 1> held(memory, {matrix}, tile, columns);
    const Floats norm_weight = inside ? memory.load<float, 4>(NORM_WEIGHT, own) : Floats{};
    const float factor = factor_of<M>(memory, {matrix});
    stage_codebooks<M>();
    auto weights = dequantise_early(held);
    memory.wait();

    u16* staged = shared_at<u16>(STAGED_AT) + warp() * TOKENS * STAGED_ROW;
    float* sums = shared_at<float>(SUMS_AT);
    auto* squares = shared_at<Vector<float, 2>>(SQUARES_AT);
    Floats x[TOKENS];
    UNROLL for (u32 token = 0; token < TOKENS; ++token) {
        x[token] = inside ? memory.load<float, 4>(RESIDUAL, token * STREAMS * WIDTH + own) : Floats{};
    }
    UNROLL for (u32 token = 0; token < TOKENS; ++token) {
        const float square = sum_lanes(dot(x[token], x[token]));
        // Brings a warp's values near 1 before they are rounded to f16, whatever the residual's size.
        const float size = square + 1e-30f, inverse = inverse_root(size);
        *(FourHalves*)(staged + token * STAGED_ROW + 4 * lane()) =
            to_halves(x[token] * norm_weight * (STAGED_NORM * inverse));
        if (lane() == 0) squares[warp() * TOKENS + token] = {square, size * inverse};
    }
    sync_warp();
    const auto gemv = start_gemv<M, 1, TOKENS>(columns, [&](u32 token, u32 column, u32 piece) {
        return ((Pairs*)(staged + token * STAGED_ROW + (column - stream * WIDTH - first)))[piece];
    });
    gemv.multiply(weights, sums + warp() * TOKENS * 16);
    sync_block();

    for (u32 i = thread_index(); i < 16 * TOKENS; i += THREADS) {
        float sum = 0, square = 0;
        UNROLL for (u32 part = 0; part < WARPS; ++part) {
            const auto own = squares[part * TOKENS + i / 16];
            sum += sums[part * TOKENS * 16 + i] * own[1];
            square += own[0];
        }
        memory.store<float>(PARTIAL, (block_y() * TOKENS + i / 16) * PARTIAL_ROWS + 16 * block_x() + i % 16,
                            sum * factor / STAGED_NORM);
        if (block_x() == 0 && i % 16 == 0) memory.store<float>(SQUARES, i / 16 * STREAMS * SLICES + block_y(), square);
    }
}

static_assert(SUMS_BYTES >= WARPS * TOKENS * 16 * sizeof(float));
static_assert(STAGED_BYTES >= WARPS * TOKENS * STAGED_ROW * sizeof(u16));
static_assert(SQUARES_BYTES >= WARPS * TOKENS * 2 * sizeof(float));

ENTRY {
    Memory memory(parameters);
    if (block_x() < TILES_OF<Down>) {
        slice_product<Down>(memory, DOWN, block_x());
    } else if constexpr (present(INJECT)) {
        slice_product<Inject>(memory, INJECT, block_x() - TILES_OF<Down>);
    }
}
