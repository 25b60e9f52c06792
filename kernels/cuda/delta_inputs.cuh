// What a delta net's queries, keys and values go through first, in a window and a chunk alike.
#pragma once
#include "math.cuh"

constexpr u32 CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_WIDTH, RECENT_LENGTH = TAPS - 1 + MAX_WINDOW;

// One channel's convolution over time.
class Convolution {
  public:
    DEVICE void load_taps(Memory& memory, u32 channel) {
        UNROLL for (u32 i = 0; i < TAPS; ++i) taps[i] = memory.load<float>(CONVOLUTION, channel * TAPS + i);
    }

    // Gets ready for the run's token `first`. The ring holds zeros for the positions before the start.
    DEVICE void load_past(Memory& memory, u32 channel, u32 first) {
        UNROLL for (u32 i = 1; i < TAPS; ++i) {
            const u32 back = TAPS - i, row = (memory.control.position + first + RECENT_LENGTH - back) % RECENT_LENGTH;
            past[i] = first >= back ? memory.load<float>(MIXED, (first - back) * CHANNELS + channel)
                                    : memory.load<float>(RECENT, row * CHANNELS + channel);
        }
    }

    DEVICE float next(float value) {
        float sum = 0;
        UNROLL for (u32 i = 0; i < TAPS; ++i) sum += taps[i] * (past[i] = i + 1 < TAPS ? past[i + 1] : value);
        return silu(sum);
    }

  private:
    float taps[TAPS], past[TAPS];
};

DEVICE float to_unit_length(float square) { return inverse_root(square + 1e-6f); }
