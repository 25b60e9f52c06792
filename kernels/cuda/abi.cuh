// The C++ twin of plans/src/abi.rs.
#pragma once
#include "primitives.cuh"

constexpr u32 MAX_WINDOW = 8, SHORTLIST_LENGTH = 64, MAX_ARGUMENTS = 24;
constexpr u32 FAULT_INDEX = 1, FAULT_BOUNDS = 2, FAULT_READ_ONLY = 3, FAULT_HOST_LATE = 4;

struct alignas(16) Control {
    u32 position, tokens, first_row, row_stride;
};

struct Fault {
    u32 kind, step, argument, steps_begun;
    u64 index, limit;
};

struct Shortlist {
    u32 tokens[SHORTLIST_LENGTH];
    float logits[SHORTLIST_LENGTH];
    float log_sum_exp;
    u32 reserved[3];
};

struct Bound {
    u64 fixed;
    u32 per_token, per_span, span, writable;
};

struct Parameters {
    Fault* fault;
    u32 step, argument_count;
    u32 scalars[4];
    u8* addresses[MAX_ARGUMENTS];
    Bound bounds[MAX_ARGUMENTS];
};
