// Down of the routed experts and of the dense network, summed into the residual. A block takes one tile for one token,
// and PARTS warps each network.
#include "window/strip.cuh"
#include "window/update.cuh"

template <class M> using Share = Strip<M, divide_up(STEPS_OF<M>, PARTS), 1, 1>;
template <class M> DEVICE u32 first_group() { return warp() % PARTS * divide_up(STEPS_OF<M>, PARTS) * 4; }

template <class M> DEVICE void finish(Memory& memory, Share<M>& strip, u32 hidden, u32 row, float weight) {
    float* sums = shared_at<float>(SUMS_AT);
    float* weights = shared_at<float>(WEIGHTS_AT);
    TileUpdate<1> update(memory, block_y(), block_x());
    strip.multiply([&](u32, u32 column) { return memory.load_halves(hidden, row * M::COLUMNS + column); }, sums + 16 * warp(), 16);
    if (lane() == 0) weights[warp()] = weight;
    sync_block();
    update.add([&](u32 index) {
        float sum = 0;
        UNROLL for (u32 part = 0; part < WARPS; ++part) sum += weights[part] * sums[16 * part + index];
        return sum;
    });
}

ENTRY {
    Memory memory(parameters);
    const u32 token = block_y(), rank = warp() / PARTS;
    stage_codebooks<Down, DenseDown>();
    if (present(DENSE_DOWN) && rank == USED) {
        Share<DenseDown> strip(memory, {DENSE_DOWN}, block_x(), first_group<DenseDown>());
        memory.wait();
        if (token > 0 && token >= memory.control.tokens) return;
        const float gate = present(DENSE_GATE) ? sigmoid(memory.load<float>(DENSE_GATE, token)) : 1;
        finish<DenseDown>(memory, strip, DENSE_HIDDEN, token, gate * factor_of<DenseDown>(memory, {DENSE_DOWN}));
    } else {
        memory.wait();
        const u32 expert = memory.load<u32>(CHOSEN, token * USED + rank);
        const float weight = memory.load<float>(EXPERT_WEIGHTS, token * USED + rank);
        if (token > 0 && token >= memory.control.tokens) return;
        const Place down{EXPERT_BLOBS, (memory.guard(EXPERT_BLOBS, expert, EXPERTS) ? (u64)expert * EXPERT_BYTES : 0) + DOWN_AT};
        Share<Down> strip(memory, down, block_x(), first_group<Down>());
        finish<Down>(memory, strip, HIDDEN, token * USED + rank, weight * factor_of<Down>(memory, down));
    }
}
