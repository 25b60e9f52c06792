// A delta net's pending updates. A decode step may be rolled back, so it leaves its tokens here and not in the state.
// The next run commits those that were kept, each as S[j][i] = decay S[j][i] + k[i] e[j].
//
// The argument PENDING has PENDING_WORDS 32-bit words for each sequence and value head:
//   a header              u32 position of the first entry, u32 count, and two unused words
//   MAX_ROLLBACK entries  f32 k[HEAD_WIDTH], e[HEAD_WIDTH], decay, and three unused words
// Needs VALUE_HEADS and HEAD_WIDTH.
#pragma once
#include "math.cuh"

constexpr u32 PENDING_HEADER = 4, PENDING_ENTRY = 2 * HEAD_WIDTH + 4;
constexpr u32 PENDING_WORDS = PENDING_HEADER + MAX_ROLLBACK * PENDING_ENTRY;

// A head's index in STATE and PENDING.
DEVICE u32 state_head(const Row& row, u32 head) { return row.sequence * VALUE_HEADS + head; }

// How many entries were not rolled back, given the position that the run goes on from and the header's two words.
DEVICE u32 accepted_entries(u32 position, u32 start, u32 count) {
    return min_u32(min_u32(position - start, count), MAX_ROLLBACK);
}
