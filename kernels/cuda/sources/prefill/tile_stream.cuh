// One tile's weights for an f16 GEMM, loaded into registers a step ahead of their use. It follows gemm_block.cuh.
#pragma once

template <class M> class TileStream {
  public:
    DEVICE TileStream(Memory& memory, Place matrix, u32 tile) : tile(tile_of<M>(memory, matrix, tile)) {
        next.load(this->tile, group_at<M>(0));
    }

    // Comes before a step's barrier, which keeps the assembler from putting the loads off until the step's end.
    DEVICE void begin(u32 step) {
        if constexpr (!PackedFragment<M>::IS_FLOAT) {
            current = next;
            next.load(tile, group_at<M>(step + 1));
        }
    }

    DEVICE void fragments(u32 (&a)[2][4], u32 step, u32 piece) {
        if constexpr (PackedFragment<M>::IS_FLOAT) {
            // Too large to hold twice, so each piece is replaced as it is used.
            next.fragments(a, 0, piece);
            next.load_lines(tile, group_at<M>(step + 1), piece * M::CODE_LINES / 4, M::CODE_LINES / 4);
        } else {
            current.fragments(a, group_at<M>(step), piece);
        }
    }

  private:
    const StoredTile tile;
    PackedFragment<M> current, next;
};
