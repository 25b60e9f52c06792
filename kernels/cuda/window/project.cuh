// Several products of one input in one launch. PARTS lists them, and each takes a range of blocks.
// Rows of tokens past the window's last are computed too, from whatever is there, and never used.
#include "window/strip.cuh"

// With COPIES inputs for each token, block_y() chooses one.
DEVICE u32 input_row(u32 token) { return token * COPIES + block_y(); }

template <class M> DEVICE auto input_of(Memory& memory) {
    return [&](u32 token, u32 column) { return memory.load_halves(INPUT, input_row(token) * M::COLUMNS + column); };
}

// Each part returns whether this block was its own, and otherwise counts its blocks off.
template <class M, u32 TILES> DEVICE bool plain(Memory& memory, u32& block, u32 matrix, u32 output) {
    using Product = SplitProduct<M, TILES, TOKENS>;
    constexpr u32 BLOCKS = divide_up(TILES_OF<M>, TILES);
    if (block >= BLOCKS) return block -= BLOCKS, false;
    Product product(memory, {matrix}, block * TILES, shared_at<float>(SUMS_AT));
    stage_codebooks<M>();
    memory.wait();
    product.multiply(input_of<M>(memory));
    sync_block();
    for (u32 i = thread_index(); i < Product::VALUES; i += THREADS) {
        const u32 row = block * Product::ROWS + i % Product::ROWS;
        if (row < M::ROWS) memory.store<float>(output, input_row(i / Product::ROWS) * M::ROWS + row, SCALE * product.result(i));
    }
    return true;
}

template <class Gate, class Up> DEVICE bool gated(Memory& memory, u32& block, u32 gate_matrix, u32 up_matrix, u32 output) {
    if (block >= TILES_OF<Gate>) return block -= TILES_OF<Gate>, false;
    SplitProduct<Gate, 1, TOKENS> gate(memory, {gate_matrix}, block, shared_at<float>(SUMS_AT));
    SplitProduct<Up, 1, TOKENS> up(memory, {up_matrix}, block, shared_at<float>(SUMS_AT) + gate.ROOM);
    stage_codebooks<Gate, Up>();
    memory.wait();
    gate.multiply(input_of<Gate>(memory));
    up.multiply(input_of<Up>(memory));
    sync_block();
    for (u32 i = thread_index(); i < gate.VALUES; i += THREADS)
        memory.store_half(output, i / 16 * Gate::ROWS + 16 * block + i % 16, silu(gate.result(i)) * up.result(i));
    return true;
}

ENTRY {
    Memory memory(parameters);
    u32 block = block_x();
    (void)(PARTS);
}
