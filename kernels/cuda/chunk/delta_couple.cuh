// Works out how the tokens of one span act on one another in one value head, a warp for each.
#include "chunk/delta_span.cuh"
#include "delta_gates.cuh"
#include "tensor_cores.cuh"

// Nothing survives such a decay in f32, and the bound keeps differences of running sums exact enough.
constexpr float STEEPEST = -30;

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 head = block_x() * WARPS + warp(), own = lane() % SPAN, token = block_y() * SPAN + own, g = lane() / 4, t = lane() % 4;
    if (head >= VALUE_HEADS) return;
    Coupling* coupling = shared_at<Coupling>(COUPLINGS_AT) + warp();
    float* lower = shared_at<float>(LOWER_AT) + warp() * SPAN * SPAN;
    const Vector<float, 2> gates = load_gates(memory, smaller(token, memory.control.tokens - 1), head);

    const u32 start = (block_y() * KEY_HEADS + head % KEY_HEADS) * KEY_SPAN_HALVES + 8 * lane();
    float overlaps[2][2][4] = {};  // [of queries, of keys][with the first 8 keys, the rest]
    UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
        Pairs rows[2][2];
        UNROLL for (u32 i = 0; i < 4; ++i) rows[i / 2][i % 2] = memory.load_halves(SPAN_KEYS, start + i / 2 * KEYS_IN_SPAN + (piece * SPAN + i % 2 * 8) * 32);
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 kind = i / 2 % 2, pair = i / 4 * 2;
            const Pairs &upper = rows[kind][0], &under = rows[kind][1], &keys = rows[1][i % 2];
            multiply_accumulate(overlaps[kind][i % 2], {upper[pair], under[pair], upper[pair + 1], under[pair + 1]}, keys[pair], keys[pair + 1]);
        }
    }

    const bool real = token < memory.control.tokens;
    const float beta = real ? sigmoid(gates[1]) : 0;
    float sum = real ? maximum(DecayWeights(memory, head).log_decay(gates[0]), STEEPEST) : 0;
    const auto of_token = [](float value, u32 which) { return as_float(shuffle(as_bits(value), which)); };
    UNROLL for (u32 distance = 1; distance < SPAN; distance *= 2) {
        const float earlier = of_token(sum, (own - distance) % SPAN);
        if (own >= distance) sum += earlier;
    }
    const float last = of_token(sum, SPAN - 1);
    if (lane() < SPAN) coupling->since_start[own] = exponential(sum), coupling->until_end[own] = exponential(last - sum);
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const u32 row = g + i % 4 / 2 * 8, column = i / 4 * 8 + 2 * t + i % 2;
        const float distance = of_token(sum, row) - of_token(sum, column), fade = column <= row ? exponential(distance) : 0;
        coupling->read[row][place_in_row(column)] = (u16)make_pair(fade * overlaps[0][i / 4][i % 4], 0);
        lower[row * SPAN + column] = of_token(beta, row) * fade * overlaps[1][i / 4][i % 4];
    }
    sync_warp();
    if (lane() < SPAN) {
        float column[SPAN];
        UNROLL for (u32 row = 0; row < SPAN; ++row) {
            column[row] = row == own ? beta : 0;
            UNROLL for (u32 earlier = 0; earlier < row; ++earlier) column[row] -= lower[row * SPAN + earlier] * column[earlier];
            coupling->solve[row][place_in_row(own)] = (u16)make_pair(column[row], 0);
        }
    }
    sync_warp();
    constexpr u32 COUNT = sizeof(Coupling) / 16;
    for (u32 i = lane(); i < COUNT; i += 32) memory.store<Pairs>(COUPLINGS, (block_y() * VALUE_HEADS + head) * COUNT + i, ((const Pairs*)coupling)[i]);
}
