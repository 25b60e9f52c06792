// A chunk goes through a delta net in spans of 16 tokens, on tensor cores. With S the state before a span, G the running
// sum of log decays in it, and F[t][s] = exp(G[t] - G[s]):
//   e = SOLVE (v - exp(G) k S), where SOLVE = (I + beta F k k' below the diagonal)^-1 beta
//   o = exp(G) q S + READ e,    where READ = F q k' on and below the diagonal
//   S = exp(G[15]) S + k' F[15] e
// Only the three lines with S depend on earlier spans. Tokens that fill up the last span are zero, and do not decay.
#pragma once
#include "math.cuh"

constexpr u32 SPAN = 16, PIECES = HEAD_WIDTH / 32;

// A span of one key head in SPAN_KEYS, in f16: queries and keys as [piece][token][32], then the keys by component.
constexpr u32 QUERIES_IN_SPAN = 0, KEYS_IN_SPAN = SPAN * HEAD_WIDTH, TURNED_KEYS_IN_SPAN = 2 * KEYS_IN_SPAN, KEY_SPAN_HALVES = 3 * KEYS_IN_SPAN;

// A span of one value head in COUPLINGS. Rows of the two matrices hold the tokens in the order of place_in_row.
struct alignas(16) Coupling {
    u16 solve[SPAN][SPAN], read[SPAN][SPAN];
    float since_start[SPAN], until_end[SPAN];
};

// Puts the four tokens that one lane of a product needs side by side.
constexpr u32 place_in_row(u32 token) { return token % 8 / 2 * 4 + token / 8 * 2 + token % 2; }

// The scan's lane t holds key components 8 t to 8 t + 7 of every 32, which are columns 2 t and 2 t + 1 of four tiles.
constexpr u32 column_of_component(u32 component) { return component / 32 * 32 + component % 8 / 2 * 8 + component % 32 / 8 * 2 + component % 2; }
