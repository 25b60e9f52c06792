// What the constants that the compiler puts ahead of a kernel may name.
#pragma once
#include "abi.cuh"

// Stands for an optional argument that this variant lacks.
constexpr u32 ABSENT = MAX_ARGUMENTS - 1;
constexpr bool present(u32 argument) { return argument != ABSENT; }

enum Format {
    F32, F16, BF16, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4, NVFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS,
};
