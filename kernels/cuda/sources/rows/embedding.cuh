// The embedding table's row for one of the run's tokens.
//
// Arguments  HISTORY    u32 [cache index]: token ids
//            TABLE      a matrix of type Table, with a row of WIDTH for each id
//            IMAGES     f16 [T][WIDTH], optional: the embeddings of the rows whose id is marked IMAGE_ROW
// Shared     TABLE_ROW  f32 [WIDTH], and the ROOM of row.cuh
#pragma once
#include "matrix.cuh"
#include "rows/row.cuh"

static_assert(TABLE_ROW_BYTES >= Table::COLUMNS * sizeof(float));

constexpr u32 IMAGE_ROW = 1u << 31;

DEVICE ResidualRow embedding_of(Memory& memory, u32 token, u32 cache_index, float scale) {
    const u32 id = memory.load<u32>(HISTORY, cache_index);
    float* dequantised = shared_at<float>(TABLE_ROW_AT);
    ResidualRow row;
    if (present(IMAGES) && (id & IMAGE_ROW)) {
        row.each([&](Floats& values, u32 column) {
            const auto halves = memory.load<u32, 2>(IMAGES, (token * WIDTH + column) / 2);
            values = to_floats(halves[0], halves[1]);
        });
        return row;
    }
    if (!memory.guard(TABLE, id, Table::ROWS)) return row;
    stage_codebooks<Table>();
    dequantise_row<Table>(memory, {TABLE}, id, dequantised);
    sync_block();
    row.each([&](Floats& values, u32 column) { values = *(const Floats*)(dequantised + column) * scale; });
    return row;
}
