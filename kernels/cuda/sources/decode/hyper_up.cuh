// The second half of a hyper-connection for a decode step. With z the RMSNorm of the residual, and d the finished sums
// of hyper_down.cuh over STREAMS, the output is the mean over the streams of z * sigmoid(Up silu(d)).
//
// Arguments  RESIDUAL          f32 [TOKENS][STREAMS][WIDTH]
//            NORM_WEIGHT       f32 [STREAMS][WIDTH]
//            PARTIAL, SQUARES  see hyper_down.cuh
//            UP                a matrix of type Up, with STREAMS * WIDTH rows and RANK columns
//            OUTPUT            f16 [TOKENS][WIDTH], written
//            STREAM_WEIGHTS    f32 [TOKENS][STREAMS], optional, written: 2 sigmoid(d) of Inject's rows
// Constants  STREAMS, WIDTH, SLICES, PARTIAL_ROWS, EPSILON, WEIGHT_REGISTERS, TOKENS (the most in a step)
// Grid       x: 16 values of the output. PARTS warps for each stream, which divide the columns.
// Shared     SUMS              f32 [WARPS][TOKENS][16]
//            STAGED            f16 [TOKENS][STAGED_ROW]: silu(d), padded against bank conflicts
//            NORMS             f32 [TOKENS][STREAMS]: 1 over each root mean square
#include "decode/gemv.cuh"

constexpr u32 RANK = Up::COLUMNS;
constexpr u32 PARTS = WARPS / STREAMS;
constexpr u32 STEPS = divide_up(STEPS_OF<Up>, PARTS);
constexpr u32 STAGED_ROW = RANK + 8;
constexpr u32 OUTPUTS = 16 * TOKENS;
static_assert(OUTPUTS <= THREADS);

static_assert(SUMS_BYTES >= WARPS * OUTPUTS * sizeof(float));
static_assert(STAGED_BYTES >= TOKENS * STAGED_ROW * sizeof(u16));
static_assert(NORMS_BYTES >= TOKENS * STREAMS * sizeof(float));

// A thread takes several rows of d only if there are too many to go round.
constexpr u32 ITEM_ROWS = min_u32(TOKENS, 4), ITEMS = TOKENS * PARTIAL_ROWS / ITEM_ROWS;

// `first` counts over all tokens' rows.
DEVICE void finish_rows(Memory& memory, u32 first, u16* staged, float* norms) {
    const u32 token = TOKENS > 1 ? first / PARTIAL_ROWS : 0, row = first - token * PARTIAL_ROWS;
    float totals[ITEM_ROWS] = {}, norm[STREAMS];
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        float sums[ITEM_ROWS] = {}, square = 0;
        UNROLL for (u32 slice = stream * SLICES; slice < (stream + 1) * SLICES; ++slice) {
            const auto partial = memory.load<float, ITEM_ROWS>(PARTIAL, (u64)first + slice * TOKENS * PARTIAL_ROWS);
            UNROLL for (u32 i = 0; i < ITEM_ROWS; ++i) sums[i] += partial[i];
            square += memory.load<float>(SQUARES, (u64)token * STREAMS * SLICES + slice);
        }
        norm[stream] = inverse_root(square * (1.0f / WIDTH) + EPSILON);
        UNROLL for (u32 i = 0; i < ITEM_ROWS; ++i) totals[i] += sums[i] * (norm[stream] / STREAMS);
    }
    if (row == 0) {
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) norms[token * STREAMS + stream] = norm[stream];
    }
    if (row < RANK) {
        Vector<u16, ITEM_ROWS> halves;
        UNROLL for (u32 i = 0; i < ITEM_ROWS; ++i) halves[i] = (u16)pack_half2(silu(totals[i]), 0);
        *(Vector<u16, ITEM_ROWS>*)(staged + token * STAGED_ROW + row) = halves;
    } else if (present(STREAM_WEIGHTS) && block_x() == 0) {
        UNROLL for (u32 i = 0; i < ITEM_ROWS; ++i) {
            if (row + i < RANK + STREAMS) {
                memory.store<float>(STREAM_WEIGHTS, token * STREAMS + row + i - RANK, 2 * sigmoid(totals[i]));
            }
        }
    }
}

ENTRY {
    Memory memory(parameters);
    const u32 own_token = thread_index() / 16, own_column = 16 * block_x() + thread_index() % 16;
    const bool writes = thread_index() < OUTPUTS;
    const Columns<Up> columns = Columns<Up>::part(warp() % PARTS, PARTS);
    HeldWeights<Up, STEPS> held(memory, {UP}, warp() / PARTS * (WIDTH / 16) + block_x(), columns);
    const float factor = factor_of<Up>(memory, {UP});
    float norm_weight[STREAMS], x[STREAMS];
    if (writes) {
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
            norm_weight[stream] = memory.load<float>(NORM_WEIGHT, stream * WIDTH + own_column);
        }
    }
    stage_codebooks<Up>();
    auto weights = dequantise_early(held);
    memory.wait();
    if (writes) {
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
            x[stream] = memory.load<float>(RESIDUAL, (own_token * STREAMS + stream) * WIDTH + own_column);
        }
    }

    u16* staged = shared_at<u16>(STAGED_AT);
    float* norms = shared_at<float>(NORMS_AT);
    float* sums = shared_at<float>(SUMS_AT);
    UNROLL for (u32 first = 0; first < ITEMS; first += THREADS) {
        if (first + thread_index() < ITEMS) finish_rows(memory, ITEM_ROWS * (first + thread_index()), staged, norms);
    }
    sync_block();
    const auto gemv = start_gemv<Up, STEPS, TOKENS>(columns, [&](u32 token, u32 column, u32 piece) {
        return ((Pairs*)(staged + token * STAGED_ROW + column))[piece];
    });
    gemv.multiply(weights, sums + warp() * OUTPUTS);
    sync_block();
    if (!writes) return;
    float mean = 0;
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        const float gate =
            sigmoid(factor * sum_strided<PARTS>(sums + stream * PARTS * OUTPUTS + thread_index(), OUTPUTS));
        mean += gate * x[stream] * norm_weight[stream] * norms[own_token * STREAMS + stream];
    }
    memory.store_half(OUTPUT, own_token * WIDTH + own_column, mean / STREAMS);
}
