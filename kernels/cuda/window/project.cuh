// Several products of one input in one launch. EACH_PART lists them, and each takes a block for each of its tiles.
// Rows of tokens past the window's last are computed too, from whatever is there, and never used.
#include "window/split.cuh"

// With COPIES inputs for each token, block_y() chooses one.
DEVICE u32 input_row(u32 token) { return token * COPIES + block_y(); }

template <class M> DEVICE auto input_of(Memory& memory) {
    return [&](u32 token, u32 column) { return memory.load_halves(INPUT, input_row(token) * M::COLUMNS + column); };
}

// Each part returns whether this block was its own, and otherwise counts its blocks off.
template <class M> DEVICE bool plain(Memory& memory, u32& block, u32 matrix, u32 output) {
    if (block >= TILES_OF<M>) return block -= TILES_OF<M>, false;
    SplitProduct<M, TOKENS> product(memory, {matrix}, block, shared_at<float>(SUMS_AT));
    start_codebooks<M>();
    memory.wait();
    multiply_all(input_of<M>(memory), product);
    NO_UNROLL for (u32 i = thread_index(); i < product.VALUES; i += THREADS)
        if (product.row_of(i) < M::ROWS) memory.store<float>(output, input_row(i / 16) * M::ROWS + product.row_of(i), SCALE * product.result(i));
    return true;
}

template <class Gate, class Up> DEVICE bool gated(Memory& memory, u32& block, u32 gate_matrix, u32 up_matrix, u32 output) {
    if (block >= TILES_OF<Gate>) return block -= TILES_OF<Gate>, false;
    SplitProduct<Gate, TOKENS> gate(memory, {gate_matrix}, block, shared_at<float>(SUMS_AT));
    SplitProduct<Up, TOKENS> up(memory, {up_matrix}, block, shared_at<float>(SUMS_AT) + gate.SUMS);
    start_codebooks<Gate, Up>();
    memory.wait();
    multiply_all(input_of<Gate>(memory), gate, up);
    NO_UNROLL for (u32 i = thread_index(); i < gate.VALUES; i += THREADS)
        memory.store_half(output, i / 16 * Gate::ROWS + gate.row_of(i), silu(gate.result(i)) * up.result(i));
    return true;
}

ENTRY {
    Memory memory(parameters);
    u32 block = block_x();
    (void)(EACH_PART);
}
