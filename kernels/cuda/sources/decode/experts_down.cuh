// The down projections of a token's routed experts and of the dense network, weighted and added to the residual.
//
// Arguments  HIDDEN          f16 [T][USED][columns]
//            EXPERT_BLOBS    u8 [slot][EXPERT_BYTES], with a matrix of type Down at byte DOWN_AT
//            SLOTS           u32 [T][USED]; see expert_slots.cuh
//            EXPERT_WEIGHTS  f32 [T][USED]
//            RESIDUAL, STREAM_WEIGHTS: see update.cuh
//   optional DENSE_DOWN      a matrix of type DenseDown
//            DENSE_HIDDEN    f16 [T][its columns]
//            DENSE_GATE      f32 [T], whose sigmoid weights the dense network
// Constants  USED, EXPERT_BYTES, DOWN_AT, SLOT_COUNT, WEIGHT_REGISTERS, STAGED (weights go through shared memory), and
//            those of update.cuh
// Grid       x: token, y: a tile of 16 rows. A warp for each expert, then one for the dense network.
//            The tile changes slowest, so tokens that share a network read it at the same time, and share it in L2.
// Shared     STAGED          each warp's tile, if STAGED
//            SUMS            f32 [WARPS][16]
//            WEIGHTS         f32 [WARPS]: each network's factor
#include "decode/expert_slots.cuh"
#include "decode/gemv.cuh"
#include "decode/update.cuh"

DEVICE float* own_sums() { return shared_at<float>(SUMS_AT) + 16 * warp(); }

template <class M> DEVICE auto start(Memory& memory, Place matrix) {
    u8* room = shared_at<u8>(STAGED_AT) + warp() * StagedWeights<Down, 32>::BYTES;
    return start_weights<M, STEPS_OF<M>, STAGED, 32>(memory, matrix, block_y(), Columns<M>::part(0, 1), room);
}

template <class M, class Weights> DEVICE void multiply(Memory& memory, Weights& weights, u32 hidden, u32 row) {
    const auto gemv = start_gemv<M, STEPS_OF<M>, 1>(Columns<M>::part(0, 1), rows_of<M>(memory, hidden, row));
    wait_for_copies<0>();
    sync_warp();
    gemv.multiply(weights, own_sums());
}

static_assert(!STAGED || STAGED_BYTES >= USED * StagedWeights<Down, 32>::BYTES +
                                             (present(DENSE_DOWN) ? StagedWeights<DenseDown, 32>::BYTES : 0));
static_assert(SUMS_BYTES >= WARPS * 16 * sizeof(float));
static_assert(WEIGHTS_BYTES >= WARPS * sizeof(float));

ENTRY {
    Memory memory(parameters);
    const u32 token = block_x(), rank = warp();
    float* weights = shared_at<float>(WEIGHTS_AT);
    TileUpdate<1> update(memory, token, block_y());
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
        UNROLL for (u32 network = 0; network < WARPS; ++network) {
            sum += weights[network] * shared_at<float>(SUMS_AT)[16 * network + index];
        }
        return sum;
    });
}
