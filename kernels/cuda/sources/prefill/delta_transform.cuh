// The UT transform: how the tokens of one subchunk act on one another in one value head. See delta_subchunk.cuh.
//
// Arguments  SUBCHUNK_KEYS, TRANSFORMS (written): see delta_subchunk.cuh
//            ALPHA, BETA, DECAY_RATE, DECAY_BIAS: see delta_gates.cuh
// Constants  KEY_HEADS, VALUE_HEADS, HEAD_WIDTH
// Grid       x: four value heads, y: subchunk. 128 threads, a warp for each head.
// Shared     TRANSFORMS  UtTransform [WARPS]
//            LOWER       f32 [WARPS][SUBCHUNK][SUBCHUNK]: beta F k k'
#include "delta_gates.cuh"
#include "prefill/delta_subchunk.cuh"
#include "tensor_cores.cuh"

// Nothing survives such a decay in f32, and the bound keeps differences of running sums exact enough.
constexpr float STEEPEST = -30;

static_assert(TRANSFORMS_BYTES >= WARPS * sizeof(UtTransform));
static_assert(LOWER_BYTES >= WARPS * SUBCHUNK * SUBCHUNK * sizeof(float));

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_x() * WARPS + warp();
    const u32 own = lane() % SUBCHUNK;
    const u32 token = block_y() * SUBCHUNK + own;
    const u32 g = MMA_GROUP;
    const u32 t = MMA_THREAD;
    if (head >= VALUE_HEADS) return;
    UtTransform* transform = shared_at<UtTransform>(TRANSFORMS_AT) + warp();
    float* lower = shared_at<float>(LOWER_AT) + warp() * SUBCHUNK * SUBCHUNK;
    const Vector<float, 2> gates = load_gates(memory, min_u32(token, memory.control.tokens - 1), head);

    const u32 start = (block_y() * KEY_HEADS + head % KEY_HEADS) * SUBCHUNK_HALVES + 8 * lane();
    float overlaps[2][2][4] = {};  // [of queries, of keys][with the first 8 keys, the rest]
    UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
        Pairs rows[2][2];
        UNROLL for (u32 i = 0; i < 4; ++i) {
            rows[i / 2][i % 2] =
                memory.load_halves(SUBCHUNK_KEYS, start + i / 2 * KEYS_START + (piece * SUBCHUNK + i % 2 * 8) * 32);
        }
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 kind = i / 2 % 2, pair = i / 4 * 2;
            const Pairs &upper = rows[kind][0], &under = rows[kind][1], &keys = rows[1][i % 2];
            multiply_accumulate(overlaps[kind][i % 2], {upper[pair], under[pair], upper[pair + 1], under[pair + 1]},
                                keys[pair], keys[pair + 1]);
        }
    }

    const bool real = token < memory.control.tokens;
    const float beta = real ? sigmoid(gates[1]) : 0;
    float sum = real ? max_f32(DecayWeights(memory, head).log_decay(gates[0]), STEEPEST) : 0;
    const auto of_token = [](float value, u32 which) { return as_float(shuffle(as_bits(value), which)); };
    UNROLL for (u32 distance = 1; distance < SUBCHUNK; distance *= 2) {
        const float earlier = of_token(sum, (own - distance) % SUBCHUNK);
        if (own >= distance) sum += earlier;
    }
    const float last = of_token(sum, SUBCHUNK - 1);
    if (lane() < SUBCHUNK) {
        transform->since_start[own] = exponential(sum);
        transform->until_end[own] = exponential(last - sum);
    }
    UNROLL for (u32 i = 0; i < 8; ++i) {
        // Where sum i % 4 of tile i / 4 is in the matrix.
        const u32 row = g + i % 4 / 2 * 8, column = i / 4 * 8 + 2 * t + i % 2;
        const float distance = of_token(sum, row) - of_token(sum, column);
        const float decay = column <= row ? exponential(distance) : 0;
        transform->read[row][place_in_row(column)] = (u16)pack_half2(decay * overlaps[0][i / 4][i % 4], 0);
        lower[row * SUBCHUNK + column] = of_token(beta, row) * decay * overlaps[1][i / 4][i % 4];
    }
    sync_warp();
    // Forward substitution, a lane for each column of SOLVE.
    if (lane() < SUBCHUNK) {
        float column[SUBCHUNK];
        UNROLL for (u32 row = 0; row < SUBCHUNK; ++row) {
            column[row] = row == own ? beta : 0;
            UNROLL for (u32 earlier = 0; earlier < row; ++earlier) {
                column[row] -= lower[row * SUBCHUNK + earlier] * column[earlier];
            }
            transform->solve[row][place_in_row(own)] = (u16)pack_half2(column[row], 0);
        }
    }
    sync_warp();
    constexpr u32 COUNT = sizeof(UtTransform) / 16;
    for (u32 i = lane(); i < COUNT; i += 32) {
        memory.store<Pairs>(TRANSFORMS, (block_y() * VALUE_HEADS + head) * COUNT + i, ((const Pairs*)transform)[i]);
    }
}
