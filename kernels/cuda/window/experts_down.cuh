// Down of the routed experts and of the dense network, summed into the residual. A block takes a tile for one
// token, and a warp each network.
#include "window/slots.cuh"
#include "window/strip.cuh"
#include "window/update.cuh"

DEVICE float* own_sums() { return shared_at<float>(SUMS_AT) + 16 * warp(); }

template <class M> DEVICE auto start(Memory& memory, Place matrix) {
    u8* room = shared_at<u8>(STAGED_AT) + warp() * StagedWeights<Down, 32>::BYTES;
    return start_weights<M, STEPS_OF<M>, STAGED, 32>(memory, matrix, block_x(), {0}, room);
}

template <class M, class Weights> DEVICE void multiply(Memory& memory, Weights& weights, u32 hidden, u32 row) {
    Strip<M, STEPS_OF<M>, 1> strip({0}, [&](u32, u32 column) { return memory.load_halves(hidden, row * M::COLUMNS + column); });
    wait_for_copies<0>();
    sync_warp();
    strip.multiply(weights, own_sums());
}

ENTRY {
    Memory memory(parameters);
    const u32 token = block_y(), rank = warp();
    float* weights = shared_at<float>(WEIGHTS_AT);
    TileUpdate<1> update(memory, token, block_x());
    float weight = 0;
    stage_codebooks<Down, DenseDown>();
    if (present(DENSE_DOWN) && rank == USED) {
        auto dense = start<DenseDown>(memory, {DENSE_DOWN});
        memory.wait();
        update.load();
        const float gate = present(DENSE_GATE) ? memory.load<float>(DENSE_GATE, token) : 0;
        multiply<DenseDown>(memory, dense, DENSE_HIDDEN, token);
        weight = (present(DENSE_GATE) ? sigmoid(gate) : 1) * factor_of<DenseDown>(memory, {DENSE_DOWN});
    } else {
        memory.wait();
        const u32 slot = memory.load<u32>(SLOTS, token * USED + rank);
        const float routed_weight = memory.load<float>(EXPERT_WEIGHTS, token * USED + rank);
        update.load();
        if (token < memory.control.tokens && is_here(memory, slot)) {
            const Place matrix{EXPERT_BLOBS, (u64)slot * EXPERT_BYTES + DOWN_AT};
            auto expert = start<Down>(memory, matrix);
            multiply<Down>(memory, expert, HIDDEN, token * USED + rank);
            weight = routed_weight * factor_of<Down>(memory, matrix);
        } else if (lane() < 16) {
            own_sums()[lane()] = 0;
        }
    }
    if (lane() == 0) weights[warp()] = weight;
    sync_block();
    update.add([&](u32 index) {
        float sum = 0;
        UNROLL for (u32 network = 0; network < WARPS; ++network) sum += weights[network] * shared_at<float>(SUMS_AT)[16 * network + index];
        return sum;
    });
}
