// Where a patch lies in its image. A row of the run is one token: a square of MERGE by MERGE patches.
//
// Constants  MERGE
#pragma once
#include "math.cuh"

constexpr u32 PATCHES = MERGE * MERGE;

// Its row and its column.
DEVICE Vector<u32, 2> place_of(Memory& memory, u32 patch) {
    const Row token = memory.row(patch / PATCHES);
    return {token.rope[1] * MERGE + patch % PATCHES / MERGE, token.rope[2] * MERGE + patch % MERGE};
}
