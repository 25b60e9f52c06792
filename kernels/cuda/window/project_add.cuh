// A product that joins the residual. A block for each tile.
#include "window/strip.cuh"
#include "window/update.cuh"

ENTRY {
    Memory memory(parameters);
    SplitProduct<Weights, 1, TOKENS> product(memory, {WEIGHTS}, block_x(), shared_at<float>(SUMS_AT));
    stage_codebooks<Weights>();
    memory.wait();
    TileUpdate<TOKENS> update(memory, 0, block_x());
    product.multiply([&](u32 token, u32 column) { return memory.load_halves(INPUT, token * Weights::COLUMNS + column); });
    sync_block();
    update.add([&](u32 index) { return product.result(index); });
}
