// A row of WIDTH f32 values, spread over a block's registers.
//
// Constants  WIDTH
// Shared     ROOM  f32 [WARPS], for sums over the block
#pragma once
#include "math.cuh"

static_assert(ROOM_BYTES >= WARPS * sizeof(float));

class ResidualRow {
  public:
    // Calls `action(values, column)` for each four values that this thread holds.
    template <class Action> DEVICE void each(Action action) {
        UNROLL for (u32 i = 0; i < QUADS; ++i) {
            const u32 column = 4 * (i * THREADS + thread_index());
            if (column < WIDTH) action(quads[i], column);
        }
    }

    static DEVICE ResidualRow of(Memory& memory, u32 argument, u32 row) {
        ResidualRow loaded;
        loaded.each(
            [&](Floats& values, u32 column) { values = memory.load<float, 4>(argument, row * WIDTH + column); });
        return loaded;
    }

    static DEVICE ResidualRow of_halves(Memory& memory, u32 argument, u32 row) {
        ResidualRow loaded;
        loaded.each([&](Floats& values, u32 column) {
            const auto halves = memory.load_as<FourHalves>(argument, 2 * (row * WIDTH + column));
            values = to_floats(halves[0], halves[1]);
        });
        return loaded;
    }

    DEVICE float dot_with(const ResidualRow& other) const {
        float sum = 0;
        UNROLL for (u32 i = 0; i < QUADS; ++i) sum += dot(quads[i], other.quads[i]);
        return sum_block(sum, shared_at<float>(ROOM_AT));
    }

    DEVICE ResidualRow rms_norm(const ResidualRow& norm_weight, float epsilon) const {
        const float norm = inverse_root(dot_with(*this) * (1.0f / WIDTH) + epsilon);
        ResidualRow result;
        UNROLL for (u32 i = 0; i < QUADS; ++i) result.quads[i] = quads[i] * norm_weight.quads[i] * norm;
        return result;
    }

    DEVICE void add(const ResidualRow& other, float factor = 1) {
        UNROLL for (u32 i = 0; i < QUADS; ++i) quads[i] = quads[i] + other.quads[i] * factor;
    }

    DEVICE void store(Memory& memory, u32 argument, u32 row) {
        each([&](Floats& values, u32 column) { memory.store<float>(argument, row * WIDTH + column, values); });
    }

    DEVICE void store_halves(Memory& memory, u32 argument, u32 row) {
        each([&](Floats& values, u32 column) { memory.store<u16>(argument, row * WIDTH + column, to_halves(values)); });
    }

  private:
    static constexpr u32 QUADS = divide_up(WIDTH, 4 * THREADS);
    Floats quads[QUADS] = {};
};
