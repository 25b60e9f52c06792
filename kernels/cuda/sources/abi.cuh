// The records that kernels share with the runtime. plans/src/abi.rs has the same ones, and says what each field means.
#pragma once
#include "primitives.cuh"

constexpr u32 MAX_ROLLBACK = 8, TOP_K = 64, MAX_ARGUMENTS = 24;
constexpr u32 FAULT_INDEX = 1, FAULT_BOUNDS = 2, FAULT_READ_ONLY = 3, FAULT_HOST_LATE = 4;

struct alignas(16) Control {
    u32 start, tokens, first_row, row_stride;
};

struct alignas(16) Row {
    u32 sequence, position, cache_index, first, count, rope[3];

    // The cache index of its sequence's position 0.
    DEVICE u32 base() const { return cache_index - position; }
};

struct Fault {
    u32 kind, step, argument, steps_begun;
    u64 index, limit;
};

struct TopK {
    u32 tokens[TOP_K];
    float logits[TOP_K];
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

static_assert(sizeof(Control) == 16 && OFFSET_OF(Control, start) == 0 && OFFSET_OF(Control, tokens) == 4 &&
              OFFSET_OF(Control, first_row) == 8 && OFFSET_OF(Control, row_stride) == 12);
static_assert(sizeof(Row) == 32 && OFFSET_OF(Row, sequence) == 0 && OFFSET_OF(Row, position) == 4 &&
              OFFSET_OF(Row, cache_index) == 8 && OFFSET_OF(Row, first) == 12 && OFFSET_OF(Row, count) == 16 &&
              OFFSET_OF(Row, rope) == 20);
static_assert(sizeof(Fault) == 32 && OFFSET_OF(Fault, kind) == 0 && OFFSET_OF(Fault, step) == 4 &&
              OFFSET_OF(Fault, argument) == 8 && OFFSET_OF(Fault, steps_begun) == 12 && OFFSET_OF(Fault, index) == 16 &&
              OFFSET_OF(Fault, limit) == 24);
static_assert(sizeof(TopK) == 528 && OFFSET_OF(TopK, tokens) == 0 && OFFSET_OF(TopK, logits) == 256 &&
              OFFSET_OF(TopK, log_sum_exp) == 512);
static_assert(sizeof(Bound) == 24 && OFFSET_OF(Bound, fixed) == 0 && OFFSET_OF(Bound, per_token) == 8 &&
              OFFSET_OF(Bound, per_span) == 12 && OFFSET_OF(Bound, span) == 16 && OFFSET_OF(Bound, writable) == 20);
static_assert(sizeof(Parameters) == 800 && OFFSET_OF(Parameters, fault) == 0 && OFFSET_OF(Parameters, step) == 8 &&
              OFFSET_OF(Parameters, argument_count) == 12 && OFFSET_OF(Parameters, scalars) == 16 &&
              OFFSET_OF(Parameters, addresses) == 32 && OFFSET_OF(Parameters, bounds) == 224);
