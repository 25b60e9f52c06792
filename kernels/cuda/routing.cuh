// One warp chooses one token's experts.
#pragma once
#include "math.cuh"

struct Choice {
    u32 expert;
    float logit;
};

// Lane `rank` gets the expert of that rank, for the first `ranks` ranks.
DEVICE Choice choose_experts(Memory& memory, u32 token, u32 ranks) {
    constexpr u32 HELD = divide_up(EXPERTS, 32);
    u32 keys[HELD];
    UNROLL for (u32 i = 0; i < HELD; ++i) {
        const u32 expert = 32 * i + lane();
        keys[i] = expert < EXPERTS ? sort_key(memory.load<float>(ROUTER_LOGITS, token * EXPERTS + expert)) : 0;
    }
    Choice choice{0, LOWEST};
    NO_UNROLL for (u32 rank = 0; rank < ranks; ++rank) {
        u32 best[HELD], where[HELD];
        UNROLL for (u32 i = 0; i < HELD; ++i) best[i] = keys[i], where[i] = i;
        UNROLL for (u32 distance = 1; distance < HELD; distance *= 2)
            UNROLL for (u32 i = 0; i + distance < HELD; i += 2 * distance)
                if (best[i + distance] > best[i]) best[i] = best[i + distance], where[i] = where[i + distance];
        const u32 key = warp_max_unsigned(best[0]);
        const u32 expert = ~warp_max_unsigned(best[0] == key ? ~(32 * where[0] + lane()) : 0);
        UNROLL for (u32 i = 0; i < HELD; ++i) keys[i] = 32 * i + lane() == expert ? 0 : keys[i];
        if (lane() == rank) choice = {expert, from_sort_key(key)};
    }
    return choice;
}

// The warp's softmax over the chosen logits, into CHOSEN and EXPERT_WEIGHTS.
DEVICE void store_choices(Memory& memory, u32 token, Choice choice) {
    const float weight = exponential(choice.logit - as_float(shuffle(as_bits(choice.logit), 0)));
    const float total = sum_lanes(lane() < USED ? weight : 0);
    if (lane() >= USED) return;
    memory.store<u32>(CHOSEN, token * USED + lane(), choice.expert);
    memory.store<float>(EXPERT_WEIGHTS, token * USED + lane(), weight / total);
}
