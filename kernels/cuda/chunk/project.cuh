// One matrix times a chunk. Dense results are f32. An expert's are f16, weighted, and in the row of their pick.
#include "chunk/batch.cuh"
#include "chunk/panel.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const Batch batch = Batch::of_block(memory);
    if (batch.count == 0) return;
    start_codebooks<Weights>();
    const u32 tile = 2 * (block_x() * WARPS + warp());
    const Place matrix{WEIGHTS, batch.blob + MATRIX_AT};
    const float factor = SCALE * factor_of<Weights>(memory, matrix);
    auto activations = start_activations<Weights::COLUMNS>(memory, INPUT, batch.count, InOrder{batch.first});
    u32* picks = shared_at<u32>(PICKS_AT);
    float* weights = shared_at<float>(PICKS_AT) + TOKENS;
    if constexpr (present(BATCHES))
        for (u32 token = thread_index(); token < batch.count; token += THREADS) {
            picks[token] = batch.pick(memory, token);
            weights[token] = factor * memory.load<float>(EXPERT_WEIGHTS, picks[token]);
        }
    Sums sums;
    multiply_panel<Weights, Weights>(sums, activations, {memory, matrix, tile}, {memory, matrix, tile + 1}, tile >= TILES_OF<Weights>);
    each_token(sums, batch.count, [&](u32 token, auto first, auto second) {
        UNROLL for (u32 i = 0; i < 2; ++i) {
            const auto values = i ? second : first;
            const u32 row = row_in(tile + i), index = (batch.first + token) * Weights::ROWS + row;
            if (row >= Weights::ROWS) continue;
            if constexpr (present(BATCHES)) {
                memory.store<u16>(OUTPUT, picks[token] * Weights::ROWS + row, make_pair(values[0] * weights[token], values[1] * weights[token]));
            } else if constexpr (Weights::ROWS % 2 == 0) {
                memory.store<float>(OUTPUT, index, Vector<float, 2>{values[0] * factor, values[1] * factor});
            } else {
                memory.store<float>(OUTPUT, index, values[0] * factor);
                if (row + 1 < Weights::ROWS) memory.store<float>(OUTPUT, index + 1, values[1] * factor);
            }
        }
    });
}
