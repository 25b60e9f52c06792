// The table's row for one of the run's tokens.
#pragma once
#include "matrix.cuh"
#include "rows/row.cuh"

DEVICE Row embedding_of(Memory& memory, u32 token, float scale) {
    const u32 id = memory.load<u32>(HISTORY, memory.control.position + token);
    float* decoded = shared_at<float>(DECODED_AT);
    Row row;
    if (!memory.guard(TABLE, id, Table::ROWS)) return row;
    stage_codebooks<Table>();
    decode_row<Table>(memory, {TABLE}, id, decoded);
    sync_block();
    row.each([&](Floats& values, u32 column) { values = *(const Floats*)(decoded + column) * scale; });
    return row;
}
