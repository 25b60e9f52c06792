// The second half of a hyper-connection: finishes mix_down's sums, then gates and averages 16 values of every stream.
#include "window/strip.cuh"

constexpr u32 RANK = Up::COLUMNS, PARTS = WARPS / STREAMS, STEPS = divide_up(STEPS_OF<Up>, PARTS), STAGED_ROW = RANK + 8;
constexpr u32 OUTPUTS = 16 * TOKENS;
static_assert(OUTPUTS <= THREADS);

ENTRY {
    Memory memory(parameters);
    const u32 own_token = thread_index() / 16, own_column = 16 * block_x() + thread_index() % 16;
    const bool writes = thread_index() < OUTPUTS;
    const Columns<Up> columns{warp() % PARTS * STEPS * 4};
    HeldWeights<Up, STEPS> held(memory, {UP}, warp() / PARTS * (WIDTH / 16) + block_x(), columns);
    const float factor = factor_of<Up>(memory, {UP});
    float gain[STREAMS], x[STREAMS];
    if (writes) UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) gain[stream] = memory.load<float>(GAIN, stream * WIDTH + own_column);
    stage_codebooks<Up>();
    auto weights = decode_early(held);
    memory.wait();
    if (writes)
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream)
            x[stream] = memory.load<float>(RESIDUAL, (own_token * STREAMS + stream) * WIDTH + own_column);

    u16* staged = shared_at<u16>(STAGED_AT);
    float* norms = shared_at<float>(NORMS_AT);
    float* sums = shared_at<float>(SUMS_AT);
    for (u32 item = thread_index(); item < TOKENS * PARTIAL_ROWS / 4; item += THREADS) {
        const u32 token = item / (PARTIAL_ROWS / 4), row = item % (PARTIAL_ROWS / 4) * 4;
        Floats total{};
        float norm[STREAMS];
        UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
            Floats sum{};
            float square = 0;
            UNROLL for (u32 slice = stream * SLICES; slice < (stream + 1) * SLICES; ++slice) {
                sum = sum + memory.load<float, 4>(PARTIAL, (slice * TOKENS + token) * PARTIAL_ROWS + row);
                square += memory.load<float>(SQUARES, token * STREAMS * SLICES + slice);
            }
            norm[stream] = inverse_root(square * (1.0f / WIDTH) + EPSILON);
            total = total + sum * (norm[stream] / STREAMS);
        }
        if (row == 0) UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) norms[token * STREAMS + stream] = norm[stream];
        if (row < RANK)
            *(FourHalves*)(staged + token * STAGED_ROW + row) = to_halves({silu(total[0]), silu(total[1]), silu(total[2]), silu(total[3])});
        else if (present(STREAM_WEIGHTS) && block_x() == 0)
            UNROLL for (u32 i = 0; i < 4; ++i)
                if (row + i < RANK + STREAMS) memory.store<float>(STREAM_WEIGHTS, token * STREAMS + row + i - RANK, 2 * sigmoid(total[i]));
    }
    sync_block();
    Strip<Up, STEPS, TOKENS> strip(columns, [&](u32 token, u32 column) { return *(Pairs*)(staged + token * STAGED_ROW + column); });
    strip.multiply(weights, sums + warp() * OUTPUTS);
    sync_block();
    if (!writes) return;
    float mean = 0;
    UNROLL for (u32 stream = 0; stream < STREAMS; ++stream) {
        const float gate = sigmoid(factor * sum_strided<PARTS>(sums + stream * PARTS * OUTPUTS + thread_index(), OUTPUTS));
        mean += gate * x[stream] * gain[stream] * norms[own_token * STREAMS + stream];
    }
    memory.store_half(OUTPUT, own_token * WIDTH + own_column, mean / STREAMS);
}
