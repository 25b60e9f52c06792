// A delta net's state in registers: eight neighbouring lanes share two value components, each an eighth of the keys.
//
// Arguments  STATE    f32 [sequence][VALUE_HEADS][value component][key component], updated
//            PENDING  see delta_pending.cuh
// Constants  VALUE_HEADS, HEAD_WIDTH. A `head` here is a state_head().
#pragma once
#include "delta_pending.cuh"

using Two = Vector<float, 2>;

// This lane's share of a query or key.
struct KeyShare {
    static constexpr u32 QUADS = HEAD_WIDTH / 32;
    Floats at[QUADS];

    static DEVICE u32 component(u32 quad) { return 32 * quad + 4 * (lane() % 8); }

    static DEVICE KeyShare of(const float* head) {
        KeyShare share;
        UNROLL for (u32 quad = 0; quad < QUADS; ++quad) share.at[quad] = *(const Floats*)(head + component(quad));
        return share;
    }

    DEVICE float dot_with(const KeyShare& other) const { return sum_lanes<8>(own_part_of_dot(other)); }

    DEVICE float own_part_of_dot(const KeyShare& other) const {
        float sums[2] = {};
        UNROLL for (u32 quad = 0; quad < QUADS; ++quad) {
            UNROLL for (u32 i = 0; i < 4; ++i) sums[i % 2] += at[quad][i] * other.at[quad][i];
        }
        return sums[0] + sums[1];
    }
};

class DeltaState {
  public:
    DEVICE DeltaState(Memory& memory, u32 head, u32 column)
        : memory(memory), start((head * HEAD_WIDTH + column) * HEAD_WIDTH) {
        each([&](Floats& quad, u32 index) { quad = memory.load<float, 4>(STATE, index); });
    }

    DEVICE void store() {
        each([&](Floats& quad, u32 index) { memory.store<float>(STATE, index, quad); });
    }

    // Four products in four shuffles. Of the eight lanes, bit 2 says which vector a lane gets, and bit 1 which
    // component.
    DEVICE float read_both(const KeyShare& first, const KeyShare& second) const {
        const auto halve = [](float low, float high, u32 mask) {
            return ((lane() & mask) ? high : low) + shuffle_xor((lane() & mask) ? low : high, mask);
        };
        const float left = halve(columns[0].own_part_of_dot(first), columns[0].own_part_of_dot(second), 4);
        const float right = halve(columns[1].own_part_of_dot(first), columns[1].own_part_of_dot(second), 4);
        return sum_lanes<2>(halve(left, right, 2));
    }

    DEVICE void apply(const KeyShare& key, Two error, float decay) {
        UNROLL for (u32 j = 0; j < 2; ++j) {
            UNROLL for (u32 quad = 0; quad < KeyShare::QUADS; ++quad) {
                columns[j].at[quad] = columns[j].at[quad] * decay + key.at[quad] * error[j];
            }
        }
    }

    // Applies the pending updates that were not rolled back, and returns how many.
    DEVICE u32 commit(const float* pending, u32 column, u32 position) {
        const u32 count = accepted_entries(position, as_bits(pending[0]), as_bits(pending[1]));
        NO_UNROLL for (u32 i = 0; i < count; ++i) {
            const float* entry = pending + PENDING_HEADER + i * PENDING_ENTRY;
            apply(KeyShare::of(entry), *(const Two*)(entry + HEAD_WIDTH + column), entry[2 * HEAD_WIDTH]);
        }
        return count;
    }

  private:
    Memory& memory;
    const u32 start;
    KeyShare columns[2];

    template <class Action> DEVICE void each(Action action) {
        UNROLL for (u32 j = 0; j < 2; ++j) {
            UNROLL for (u32 quad = 0; quad < KeyShare::QUADS; ++quad) {
                action(columns[j].at[quad], start + j * HEAD_WIDTH + KeyShare::component(quad));
            }
        }
    }
};

// Starts copying a head's pending updates to shared memory. The block then waits for them, and passes a barrier.
DEVICE void stage_pending(Memory& memory, u32 head, float* pending) {
    for (u32 i = 4 * thread_index(); i < PENDING_WORDS; i += 4 * THREADS) {
        memory.copy_to_shared(pending + i, PENDING, 4 * (head * PENDING_WORDS + i));
    }
    close_copy_batch();
}
