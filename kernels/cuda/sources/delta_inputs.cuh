// The causal convolution and SiLU that a delta net's queries, keys and values go through first.
//
// Arguments  QKV          f32 [T][CHANNELS]: query heads, key heads, then value heads
//            CONV_STATE   f32 [sequence][RING_LENGTH][CHANNELS]: a ring of its earlier rows
//            CONVOLUTION  f32 [CHANNELS][TAPS]; the last tap meets the present token
// Constants  KEY_HEADS, VALUE_HEADS, HEAD_WIDTH, TAPS. Value head h uses query and key head h % KEY_HEADS.
#pragma once
#include "math.cuh"

constexpr u32 CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_WIDTH, RING_LENGTH = TAPS - 1 + MAX_ROLLBACK;

// Where a position of the row's sequence starts in CONV_STATE.
DEVICE u32 in_conv_state(const Row& row, u32 position) {
    return (row.sequence * RING_LENGTH + position % RING_LENGTH) * CHANNELS;
}

// One channel's convolution over time.
class Convolution {
  public:
    DEVICE void load_taps(Memory& memory, u32 channel) {
        UNROLL for (u32 i = 0; i < TAPS; ++i) taps[i] = memory.load<float>(CONVOLUTION, channel * TAPS + i);
    }

    // Gets ready for the run's `token`, whose row is `row`. The ring holds zeros for the positions before the start.
    DEVICE void load_past(Memory& memory, u32 channel, u32 token, const Row& row) {
        UNROLL for (u32 i = 1; i < TAPS; ++i) {
            const u32 back = TAPS - i, kept = in_conv_state(row, row.position + RING_LENGTH - back);
            past[i] = token >= row.first + back ? memory.load<float>(QKV, (token - back) * CHANNELS + channel)
                                                : memory.load<float>(CONV_STATE, kept + channel);
        }
    }

    DEVICE float next(float value) {
        float sum = 0;
        UNROLL for (u32 i = 0; i < TAPS; ++i) {
            past[i] = i + 1 < TAPS ? past[i + 1] : value;
            sum += taps[i] * past[i];
        }
        return silu(sum);
    }

  private:
    float taps[TAPS], past[TAPS];
};

// The factor that L2-normalises a query or key, from its sum of squares.
DEVICE float to_unit_length(float square) { return inverse_root(square + 1e-6f); }
