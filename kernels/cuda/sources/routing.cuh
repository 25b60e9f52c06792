// Top-k routing: one warp chooses one token's USED experts, and weights them by a softmax.
//
// Arguments  ROUTER_LOGITS   f32 [T][EXPERTS]
//            CHOSEN          u32 [T][USED], written, best first
//            EXPERT_WEIGHTS  f32 [T][USED], written
// Constants  EXPERTS, USED, and ROUTING_WARPS, the number of the block's first warps that may route
// Shared     ROUTING         u64 [ROUTING_WARPS][ROUTING_WORDS]
#pragma once
#include "math.cuh"

// A warp's shared memory, in u64 words: 32 winners, 32 f32 bests, a count with padding, and the candidates.
// The ranking reads candidates eight at a time, and so past the last.
constexpr u32 CANDIDATES_START = 32 + 16 + 2, CANDIDATES_SLACK = 16;
constexpr u32 ROUTING_WORDS = divide_up(CANDIDATES_START + EXPERTS + CANDIDATES_SLACK, 2) * 2;
static_assert(ROUTING_BYTES >= ROUTING_WARPS * ROUTING_WORDS * sizeof(u64));

struct Choice {
    u32 expert;
    float logit;
};

// Lane `rank` gets the expert of that rank, for the first USED ranks.
// Only logits that reach the USED-th best of the lanes' own best can win, and those are usually a dozen.
DEVICE Choice choose_experts(Memory& memory, u32 token, u32 argument = ROUTER_LOGITS) {
    constexpr u32 HELD = divide_up(EXPERTS, 32);
    u64* winners = shared_at<u64>(ROUTING_AT) + warp() * ROUTING_WORDS;
    float* bests = (float*)(winners + 32);
    u32* count = (u32*)(bests + 32);
    u64* candidates = winners + CANDIDATES_START;
    const auto logit_of = [&](u32 expert) { return memory.load<float>(argument, token * EXPERTS + expert); };
    float logits[HELD], largest[2] = {LOWEST, LOWEST};
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        logits[i] = 32 * i + lane() < EXPERTS ? logit_of(32 * i + lane()) : LOWEST;
        largest[i % 2] = max_f32(largest[i % 2], logits[i]);
    }
    const float best = max_f32(largest[0], largest[1]);
    bests[lane()] = best;
    if (lane() == 0) *count = 0;
    sync_warp();
    // Counted in floats, which the compiler may not turn into one long chain.
    Floats reaching{};
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const Floats four = ((const Floats*)bests)[i];
        UNROLL for (u32 j = 0; j < 4; ++j) reaching[j] += four[j] >= best ? 1.0f : 0.0f;
    }
    const u32 bar_key =
        warp_max_unsigned(reaching[0] + reaching[1] + (reaching[2] + reaching[3]) >= USED ? sort_key(best) : 0);
    const float bar = from_sort_key(bar_key > sort_key(LOWEST) ? bar_key : 0);
    // A logit that is not a number stays in, and the key 0 is a bar that is not one, so there are always enough.
    Either<(HELD > 32), u64, u32> own = 0;
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        if (32 * i + lane() < EXPERTS && !(logits[i] < bar)) own |= decltype(own)(1) << i;
    }
    for (; own; own &= own - 1) {
        const u64 below = (own & -own) - 1;
        const u32 expert = 32 * (count_ones((u32)below) + (HELD > 32 ? count_ones(below >> 32) : 0)) + lane();
        // Among equal logits, the lower expert sorts higher.
        candidates[shared_atomic_add(count, 1)] = ((u64)sort_key(logit_of(expert)) << 32) | ~expert;
    }
    sync_warp();
    const u32 total = *count;
    NO_UNROLL for (u32 i = lane(); i < total; i += 32) {
        const u64 candidate = candidates[i];
        u32 rank = 0;
        NO_UNROLL for (u32 first = 0; first < total; first += 8) {
            UNROLL for (u32 other = first; other < first + 8; ++other) {
                rank += (other < total) & (candidates[other] > candidate);
            }
        }
        if (rank < USED) winners[rank] = candidate;
    }
    sync_warp();
    const u64 winner = winners[min_u32(lane(), USED - 1)];
    return {~(u32)winner, from_sort_key(winner >> 32)};
}

// The warp's softmax over the chosen logits, into CHOSEN and EXPERT_WEIGHTS.
DEVICE void store_choices(Memory& memory, u32 token, Choice choice) {
    const float weight = exponential(choice.logit - as_float(shuffle(as_bits(choice.logit), 0)));
    const float total = sum_lanes(lane() < USED ? weight : 0);
    if (lane() >= USED) return;
    memory.store<u32>(CHOSEN, token * USED + lane(), choice.expert);
    memory.store<float>(EXPERT_WEIGHTS, token * USED + lane(), weight / total);
}
