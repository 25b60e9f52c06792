// How fast a gated delta net's heads forget and learn.
//
// Arguments  ALPHA, BETA             f32 [T][VALUE_HEADS], before their softplus and sigmoid
//            DECAY_RATE, DECAY_BIAS  f32 [VALUE_HEADS]: decay = exp(rate * softplus(alpha + bias))
// Constants  VALUE_HEADS
#pragma once
#include "math.cuh"

// One head's alpha and beta for one token, as projected.
DEVICE Vector<float, 2> load_gates(Memory& memory, u32 token, u32 head) {
    return {memory.load<float>(ALPHA, token * VALUE_HEADS + head),
            memory.load<float>(BETA, token * VALUE_HEADS + head)};
}

class DecayWeights {
  public:
    DEVICE DecayWeights(Memory& memory, u32 head)
        : rate(memory.load<float>(DECAY_RATE, head)), bias(memory.load<float>(DECAY_BIAS, head)) {}

    DEVICE float log_decay(float alpha) const { return rate * softplus(alpha + bias); }

  private:
    const float rate, bias;
};
