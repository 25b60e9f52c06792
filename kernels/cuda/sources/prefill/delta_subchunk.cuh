// The chunked form of the gated delta rule, which runs on tensor cores. A prefill chunk is cut into subchunks of 16
// tokens. With S the state before one, G the running sum of log decays in it, and F[t][s] = exp(G[t] - G[s]):
//   e = SOLVE (v - exp(G) k S), where SOLVE = (I + beta F k k' below the diagonal)^-1 beta is the UT transform
//   o = exp(G) q S + READ e,    where READ = F q k' on and below the diagonal
//   S = exp(G[15]) S + k' F[15] e
// Only these three lines depend on earlier subchunks. Tokens that fill up the last one are zero, and do not decay.
//
// delta_prepare.cuh makes q, k and v, delta_transform.cuh makes SOLVE and READ, delta_scan.cuh runs the three lines,
// and delta_finish.cuh normalises o. They pass on
//   SUBCHUNK_KEYS    f16 [subchunk][KEY_HEADS][SUBCHUNK_HALVES]
//   SUBCHUNK_VALUES  f16 [subchunk][VALUE_HEADS][SUBCHUNK][HEAD_WIDTH]
//   TRANSFORMS       UtTransform [subchunk][VALUE_HEADS]
// Needs HEAD_WIDTH.
#pragma once
#include "math.cuh"

constexpr u32 SUBCHUNK = 16, PIECES = HEAD_WIDTH / 32;

// A subchunk of one key head in SUBCHUNK_KEYS, in f16: queries and keys as [piece][token][32], then the keys by
// component.
constexpr u32 QUERIES_START = 0;
constexpr u32 KEYS_START = SUBCHUNK * HEAD_WIDTH;
constexpr u32 TRANSPOSED_KEYS_START = 2 * KEYS_START;
constexpr u32 SUBCHUNK_HALVES = 3 * KEYS_START;

// A subchunk of one value head in TRANSFORMS. Rows of the two matrices hold the tokens in the order of place_in_row.
struct alignas(16) UtTransform {
    u16 solve[SUBCHUNK][SUBCHUNK], read[SUBCHUNK][SUBCHUNK];
    // exp(G[t]), and F[15][t].
    float since_start[SUBCHUNK], until_end[SUBCHUNK];
};

// Puts the four tokens that one lane of a matmul needs side by side.
constexpr u32 place_in_row(u32 token) { return token % 8 / 2 * 4 + token / 8 * 2 + token % 2; }

// For i below 8: the column of sum i % 4 of tile i / 4 in a matrix of 16 by 16, in the lanes with this t.
constexpr u32 sum_column(u32 t, u32 i) { return i / 4 * 8 + 2 * t + i % 2; }

// The scan's lane t holds key components 8 t to 8 t + 7 of every 32, which are columns 2 t and 2 t + 1 of four tiles.
constexpr u32 column_of_component(u32 component) {
    return component / 32 * 32 + component % 8 / 2 * 8 + component % 32 / 8 * 2 + component % 2;
}
