// The journal in which a delta net keeps a window's tokens, as op.rs lays it out.
#pragma once
#include "math.cuh"

constexpr u32 JOURNAL_ENTRY = 2 * HEAD_WIDTH + 4, JOURNAL_WORDS = 4 + MAX_WINDOW * JOURNAL_ENTRY;

// How many entries were not taken back, given the journal's first two words.
DEVICE u32 accepted_entries(const Memory& memory, u32 start, u32 count) { return smaller(smaller(memory.control.position - start, count), MAX_WINDOW); }
