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
// The ranking reads CANDIDATES_SLACK candidates at a time, and so past the last.
constexpr u32 CANDIDATES_START = 32 + 16 + 2, CANDIDATES_SLACK = 16;
constexpr u32 ROUTING_WORDS = divide_up(CANDIDATES_START + EXPERTS + CANDIDATES_SLACK, 2) * 2;
static_assert(ROUTING_BYTES >= ROUTING_WARPS * ROUTING_WORDS * sizeof(u64));

struct alignas(8) Choice {
    u32 expert;
    float logit;

    DEVICE bool beats(Choice other) const {
        return (logit > other.logit) | ((logit == other.logit) & (expert < other.expert));
    }
};

// Lane `rank` gets the expert of that rank, for the first USED ranks.
// Only logits that reach the USED-th best of the lanes' own best can win, and those are usually a dozen.
DEVICE Choice choose_experts(Memory& memory, u32 token, u32 argument = ROUTER_LOGITS) {
    constexpr u32 HELD = divide_up(EXPERTS, 32);
    const float infinity = as_float(0x7f800000);
    Choice* winners = shared_at<Choice>(ROUTING_AT) + warp() * ROUTING_WORDS;
    float* bests = (float*)(winners + 32);
    u32* count = (u32*)(bests + 32);
    Choice* candidates = winners + CANDIDATES_START;
    const auto exists = [](u32 i) { return 32 * i + lane() < EXPERTS; };
    float logits[HELD], largest[2] = {-infinity, -infinity};
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        logits[i] = exists(i) ? memory.load<float>(argument, (u64)token * EXPERTS + lane() + 32 * i) : -infinity;
        largest[i % 2] = max_f32(largest[i % 2], logits[i]);
    }
    const float best = max_f32(largest[0], largest[1]);
    bests[lane()] = best;
    if (lane() == 0) *count = 0;
    sync_warp();
    // Counted in floats, which the compiler may not turn into one long chain.
    const auto total_of = [](Floats counts) { return counts[0] + counts[1] + (counts[2] + counts[3]); };
    Floats reaching{};
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const Floats four = ((const Floats*)bests)[i];
        UNROLL for (u32 j = 0; j < 4; ++j) reaching[j] += four[j] >= best ? 1.0f : 0.0f;
    }
    const float bar = from_sort_key(warp_max_unsigned(total_of(reaching) >= USED ? sort_key(best) : 0));

    const auto passes = [&](u32 i) { return exists(i) && !(logits[i] < bar); };
    Floats passing{};
    UNROLL for (u32 i = 0; i < HELD; ++i) passing[i % 4] += passes(i) ? 1.0f : 0.0f;
    u32 at = shared_atomic_add(count, (u32)total_of(passing));
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        // A logit that is not a number becomes infinite. So it has a rank, and the weights are still not numbers.
        if (passes(i)) candidates[at] = {32 * i + lane(), logits[i] < infinity ? logits[i] : infinity};
        at += passes(i);
    }
    sync_warp();
    const u32 total = *count;
    if (lane() < CANDIDATES_SLACK) candidates[total + lane()] = {~0u, -infinity};
    sync_warp();
    NO_UNROLL for (u32 i = lane(); i < total; i += 32) {
        const Choice candidate = candidates[i];
        Floats ahead{};
        NO_UNROLL for (u32 first = 0; first < total; first += CANDIDATES_SLACK) {
            UNROLL for (u32 j = 0; j < CANDIDATES_SLACK; ++j) {
                ahead[j % 4] += candidates[first + j].beats(candidate) ? 1.0f : 0.0f;
            }
        }
        if (total_of(ahead) < USED) winners[(u32)total_of(ahead)] = candidate;
    }
    sync_warp();
    return winners[min_u32(lane(), USED - 1)];
}

// The warp's softmax over the chosen logits, into CHOSEN and EXPERT_WEIGHTS.
DEVICE void store_choices(Memory& memory, u32 token, Choice choice) {
    const float weight = exponential(choice.logit - as_float(shuffle(as_bits(choice.logit), 0)));
    const float total = sum_lanes(lane() < USED ? weight : 0);
    if (lane() >= USED) return;
    memory.store<u32>(CHOSEN, token * USED + lane(), choice.expert);
    memory.store<float>(EXPERT_WEIGHTS, token * USED + lane(), weight / total);
}
