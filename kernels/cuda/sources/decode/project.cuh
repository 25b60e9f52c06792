// Several linear layers on one input in one launch, for a decode step. The last part may be the SwiGLU of two matrices.
// Rows of tokens past the step's last are computed too, from whatever is there, and never used.
//
// Arguments  INPUT     f16 [TOKENS][COPIES][columns]
//   linear   MATRIX_i  a matrix of type Matrix<i>, for i = 0, 1, ...
//            OUTPUT_i  f32 [TOKENS][COPIES][rows], written: SCALE times the product
//   SwiGLU   GATE, UP  matrices of types Gate and Up
//            HIDDEN    f16 [TOKENS][rows], written: silu(gate input) * (up input)
// Constants  TOKENS (the most in a step), COPIES, SCALE, WEIGHT_REGISTERS, and the macro EACH_PART, such as
//            linear<Matrix0, 4>(memory, block, MATRIX_0, OUTPUT_0) || swiglu<Gate, Up, 2>(memory, block, GATE, ...)
//            where the number is the TILES of split_k.cuh
// Grid       x: TILES tiles of 16 rows, part after part, y: copy. Up to 20 warps divide the columns.
// Shared     SUMS      f32 [1, or 2 for SwiGLU][TILES][WARPS][TOKENS][16]
#include "decode/split_k.cuh"

// With COPIES inputs for each token, block_y() chooses one.
DEVICE u32 input_row(u32 token) { return token * COPIES + block_y(); }

template <class M> DEVICE auto input_of(Memory& memory) { return rows_of<M>(memory, INPUT, input_row(0), COPIES); }

// Each part returns whether this block was its own, and otherwise counts its blocks off.
template <class M, u32 TILES> DEVICE bool linear(Memory& memory, u32& block, u32 matrix, u32 output) {
    using Product = SplitKGemv<M, TOKENS, TILES>;
    static_assert(SUMS_BYTES >= Product::SUMS * sizeof(float));
    if (block >= Product::BLOCKS) {
        block -= Product::BLOCKS;
        return false;
    }
    Product product(memory, {matrix}, block, shared_at<float>(SUMS_AT));
    start_codebooks<M>();
    memory.wait();
    multiply_all(input_of<M>(memory), product);
    product.each_result([&](u32 i) {
        memory.store<float>(output, input_row(product.token_of(i)) * M::ROWS + product.row_of(i),
                            SCALE * product.result(i));
    });
    return true;
}

template <class Gate, class Up, u32 TILES>
DEVICE bool swiglu(Memory& memory, u32& block, u32 gate_matrix, u32 up_matrix, u32 output) {
    using Product = SplitKGemv<Gate, TOKENS, TILES>;
    static_assert(SUMS_BYTES >= 2 * Product::SUMS * sizeof(float));
    if (block >= Product::BLOCKS) {
        block -= Product::BLOCKS;
        return false;
    }
    Product gate(memory, {gate_matrix}, block, shared_at<float>(SUMS_AT));
    SplitKGemv<Up, TOKENS, TILES> up(memory, {up_matrix}, block, shared_at<float>(SUMS_AT) + gate.SUMS);
    start_codebooks<Gate, Up>();
    memory.wait();
    multiply_all(input_of<Gate>(memory), gate, up);
    gate.each_result([&](u32 i) {
        memory.store_half(output, gate.token_of(i) * Gate::ROWS + gate.row_of(i), silu(gate.result(i)) * up.result(i));
    });
    return true;
}

ENTRY {
    Memory memory(parameters);
    u32 block = block_x();
    (void)(EACH_PART);
}
