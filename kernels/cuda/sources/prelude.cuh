// How to read a kernel, and what the definitions that the compiler puts ahead of it may name.
//
// A kernel is one file with an ENTRY block, compiled for one shape, weight type and GPU. Its opening comment lists the
// names that the compiler defines for it:
//   Arguments  Indices into Parameters::addresses, for use with Memory (memory.cuh). An optional one may be ABSENT.
//   Constants  constexpr values, and a type for each matrix (matrix.cuh).
//   Shared     Regions of shared memory. Region NAME starts at NAME_AT, and the kernel asserts that NAME_BYTES suffice.
//              A matrix's codebook, if it has one, is a further region.
// Every kernel also gets THREADS, the size of its one-dimensional block, and CHECKED.
//
// Shapes are row-major, and T is the run's token count, `control.tokens`. In a decode step, grids and buffers are sized
// for the most tokens that its program takes, and the tokens may be of several sequences. `memory.row(token)` says
// whose a token is, and where it stands. Caches go by a row's cache index, and state and rings by its sequence. A ring
// of length n keeps the row of position p at p % n. An assignment is one token with one of its USED experts, and has
// the index token * USED + rank.
#pragma once
#include "abi.cuh"

// Stands for an optional argument that this variant lacks.
constexpr u32 ABSENT = MAX_ARGUMENTS - 1;
constexpr bool present(u32 argument) { return argument != ABSENT; }

// clang-format off
enum Format {
    F32, F16, BF16, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4, NVFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS,
};
// clang-format on
