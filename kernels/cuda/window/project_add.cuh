// A product that joins the residual. A block for each tile.
#include "window/split.cuh"
#include "window/update.cuh"

ENTRY {
    Memory memory(parameters);
    SplitProduct<Weights, TOKENS, STAGED> product(memory, {WEIGHTS}, block_x(), shared_at<float>(SUMS_AT), shared_at<u8>(STAGED_AT));
    start_codebooks<Weights>();
    memory.wait();
    TileUpdate<TOKENS> update(memory, 0, block_x());
    update.load();
    multiply_all([&](u32 token, u32 column) { return memory.load_halves(INPUT, token * Weights::COLUMNS + column); }, product);
    update.add([&](u32 index) { return product.result(index); });
}
