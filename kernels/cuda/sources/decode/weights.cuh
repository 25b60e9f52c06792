// The ways in which a warp of a GEMV gets its weights. They start loading when they are made, and touch only weights,
// so they may be made before Memory::wait. Each has `fragment(step)`, to be called with rising steps.
//
// Needs WEIGHT_REGISTERS: how many registers a thread may fill with one matrix's weights ahead of their use.
#pragma once
#include "matrix.cuh"

// A warp's groups of 32 columns: four for each step.
template <class M> struct Columns {
    u32 first_group, end_group = GROUPS_OF<M>;
    // A constant: whether any warp's steps go past the end.
    bool is_ragged = true;

    // For one of `parts` equal runs of steps.
    static DEVICE Columns part(u32 part, u32 parts) {
        const u32 groups = 4 * divide_up(STEPS_OF<M>, parts);
        return {part * groups, GROUPS_OF<M>, parts * groups > GROUPS_OF<M>};
    }

    DEVICE bool has(u32 group) const { return !is_ragged || group < end_group; }

    // Past the end, any weights will do: the activations there are zero.
    DEVICE u32 group_at(u32 step) const {
        const u32 group = first_group + 4 * step + OPERAND_THREAD;
        return is_ragged ? min_u32(group, GROUPS_OF<M> - 1) : group;
    }

    template <class Tile> DEVICE void load(PackedFragment<M>& fragment, const Tile& tile, u32 step) const {
        fragment.load(tile, group_at(is_ragged ? step : 0), is_ragged ? 0 : step);
    }
};

// Tiles of any size, straight into registers.
template <class M, u32 STEPS> class HeldWeights {
  public:
    DEVICE HeldWeights(Memory& memory, Place matrix, u32 tile, Columns<M> columns)
        : tile(tile_of<M>(memory, matrix, tile)), columns(columns) {
        start();
    }

    DEVICE void next_tile() {
        tile.place.offset += M::TILE_BYTES;
        start();
    }

    DEVICE const PackedFragment<M>& fragment(u32 step) {
        if (step > 0 && step - 1 + DEPTH < STEPS) {
            columns.load(held[(step - 1) % DEPTH], tile, step - 1 + DEPTH);
        }
        return held[step % DEPTH];
    }

  private:
    static constexpr u32 DEPTH = max_u32(1, min_u32(STEPS, WEIGHT_REGISTERS / PackedFragment<M>::REGISTERS));
    StoredTile tile;
    const Columns<M> columns;
    PackedFragment<M> held[DEPTH];

    DEVICE void start() { UNROLL for (u32 step = 0; step < DEPTH; ++step) columns.load(held[step], tile, step); }
};

// One step of one tile, dequantised while the kernel waits. For floats, that takes no more registers than holding it.
struct DequantisedWeights {
    DequantisedFragment step;

    DEVICE const DequantisedFragment& fragment(u32) const { return step; }
};

template <class M, u32 STEPS> DEVICE auto dequantise_early(HeldWeights<M, STEPS> held) {
    if constexpr (HAS_DEPENDENT_LAUNCH && PackedFragment<M>::IS_FLOAT && STEPS == 1) {
        DequantisedWeights dequantised;
        dequantised.step.dequantise(held.fragment(0), 0);
        return dequantised;
    } else {
        return held;
    }
}

// One tile through shared memory, which has all its bytes under way at once and costs no registers.
// COPIERS neighbouring threads share it; they all wait for their copies and pass a barrier before using it.
template <class M, u32 COPIERS> class StagedWeights {
  public:
    static constexpr u32 BYTES = divide_up(M::TILE_BYTES, 128) * 128;

    DEVICE StagedWeights(Memory& memory, Place matrix, u32 tile, Columns<M> columns, u8* room)
        : room(room), columns(columns) {
        constexpr u32 PIECES = M::TILE_BYTES / 16;
        constexpr u32 CODE_PIECES = M::EXTRA_AT / 16;
        constexpr u32 GROUP_PIECES = 8 * max_u32(M::CODE_LINES, 1);
        const u32 copier = thread_index() % COPIERS;
        const u64 source = matrix.offset + (u64)tile * M::TILE_BYTES + 16 * copier;
        UNROLL for (u32 first = 0; first < PIECES; first += COPIERS) {
            const u32 piece = first + copier, group = (first % (4 * GROUP_PIECES) + copier) / GROUP_PIECES;
            const u32 place = first + (piece < CODE_PIECES ? swizzle(copier, group) : copier);
            if (piece < PIECES) memory.copy_to_shared(room + 16 * place, matrix.argument, source + 16 * first);
        }
        close_copy_batch();
    }

    DEVICE PackedFragment<M> fragment(u32 step) const {
        PackedFragment<M> loaded;
        columns.load(loaded, *this, step);
        return loaded;
    }

    // Code lines are swizzled by their group, so that a quarter of a warp meets no bank twice.
    static constexpr u32 swizzle(u32 pair, u32 group) { return pair ^ (group % 4 * 2); }
    template <u32 COUNT> DEVICE void load(u32 (&words)[COUNT], u32 offset, u32 further) const {
        const auto loaded = *(const Vector<u32, COUNT>*)(room + offset + further);
        UNROLL for (u32 i = 0; i < COUNT; ++i) words[i] = loaded[i];
    }
    DEVICE u32 two_bytes(u32 offset, u32 further) const { return *(const u16*)(room + offset + further); }

  private:
    const u8* const room;
    const Columns<M> columns;
};

template <class M, u32 STEPS, bool STAGED, u32 COPIERS>
DEVICE auto start_weights(Memory& memory, Place matrix, u32 tile, Columns<M> columns, u8* room) {
    if constexpr (STAGED) {
        return StagedWeights<M, COPIERS>(memory, matrix, tile, columns, room);
    } else {
        return HeldWeights<M, STEPS>(memory, matrix, tile, columns);
    }
}
