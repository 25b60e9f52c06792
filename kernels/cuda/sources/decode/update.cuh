// Adds a tile of results to every stream of the residual. The old values are asked for early, to arrive meanwhile.
//
// Arguments  RESIDUAL        f32 [T][STREAMS][WIDTH], updated
//            STREAM_WEIGHTS  f32 [T][STREAMS], optional: with UPDATE_SCALE, the results' factor for each stream
// Constants  STREAMS, WIDTH, UPDATE_SCALE
#pragma once
#include "math.cuh"

template <u32 TOKENS> class TileUpdate {
  public:
    DEVICE TileUpdate(Memory& memory, u32 first_token, u32 tile)
        : memory(memory), first_token(first_token), tile(tile) {}

    DEVICE void load() {
        each([&](u32 round, u32 stream, u32 column) {
            before[round] = memory.load<float>(RESIDUAL, stream * WIDTH + 16 * tile + column);
            weight[round] = present(STREAM_WEIGHTS) ? memory.load<float>(STREAM_WEIGHTS, stream) : 1;
        });
    }

    // `result(index)`, by token and then column.
    template <class Result> DEVICE void add(Result result) {
        each([&](u32 round, u32 stream, u32 column) {
            const float value = result((stream / STREAMS - first_token) * 16 + column);
            memory.store<float>(RESIDUAL, stream * WIDTH + 16 * tile + column,
                                before[round] + UPDATE_SCALE * weight[round] * value);
        });
    }

  private:
    static constexpr u32 COUNT = 16 * STREAMS * TOKENS, ROUNDS = divide_up(COUNT, THREADS);
    Memory& memory;
    const u32 first_token, tile;
    float before[ROUNDS], weight[ROUNDS];

    template <class Action> DEVICE void each(Action action) {
        UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
            const u32 item = round * THREADS + thread_index();
            if (item < COUNT) action(round, first_token * STREAMS + item / 16, item % 16);
        }
    }
};
