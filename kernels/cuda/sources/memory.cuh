// The only way from a kernel to global memory: arguments by index, guards, and the tests of a checked build.
// Argument 0 is always the Control record, followed by the table of rows. Needs THREADS and CHECKED.
#pragma once
#include "prelude.cuh"

template <class Element, u32 COUNT> struct alignas(sizeof(Element) * COUNT) Vector {
    Element at[COUNT];
    DEVICE Element& operator[](u32 index) { return at[index]; }
    DEVICE const Element& operator[](u32 index) const { return at[index]; }
};
using Floats = Vector<float, 4>;
// Eight f16.
using Pairs = Vector<u32, 4>;

// Indices count elements of the named type, also where several are moved at once.
class Memory {
  public:
    // Valid after wait().
    Control control{};

    DEVICE explicit Memory(const Parameters& parameters) : parameters(parameters) { let_later_kernels_start(); }

    DEVICE ~Memory() {
        if (CHECKED && overrun.kind) report(overrun.kind, overrun.argument, overrun.index, overrun.limit);
    }

    // Waits for the kernels before this one, and reads the control record. Until then only weights may be read.
    DEVICE void wait() {
        wait_for_earlier_kernels();
        control = *(const Control*)parameters.addresses[0];
        if (thread_index() == 0 && (block_x() | block_y() | block_z()) == 0) {
            parameters.fault->steps_begun = parameters.step + 1;
        }
    }

    // After wait(). Past the run's last token it gives some row of an earlier run, so that a kernel can ask for its row
    // before it has the count.
    DEVICE Row row(u32 token) const {
        const u32 offset = sizeof(Control) + token * sizeof(Row), last = (u32)fixed_bytes(0) - sizeof(Row);
        return *(const Row*)(parameters.addresses[0] + (offset < last ? offset : last));
    }

    // The whole block asks L2 for a range, whose ends are multiples of 16.
    DEVICE void prefetch_together(u32 argument, u64 offset, u32 bytes) {
        const u8* start = parameters.addresses[argument] + offset;
        for (u32 at = thread_index() * 128; at < bytes; at += THREADS * 128) prefetch_to_l2(start + at);
    }

    // The same for one of several equal shares of a range.
    DEVICE void prefetch_share(u32 argument, u64 offset, u32 bytes, u32 share, u32 shares) {
        const u32 size = ((bytes - 1) / shares / 512 + 1) * 512, begin = share * size;
        if (begin + 16 <= bytes) {
            prefetch_together(argument, offset + begin, (bytes - begin < size ? bytes - begin : size) / 16 * 16);
        }
    }

    DEVICE u32 scalar(u32 index) const { return parameters.scalars[index]; }

    DEVICE u64 fixed_bytes(u32 argument) const { return parameters.bounds[argument].fixed; }

    DEVICE void signal_host(u32 argument, u64 offset) {
        if (allows(argument, offset, 4, true)) set_flag((u32*)(parameters.addresses[argument] + offset));
    }

    // The word, once the host has made it other than 0. Gives 0 if the host is late, or if the run has already failed.
    DEVICE u32 await_host(u32 argument, u64 offset) {
        // A quarter of what a display's watchdog allows.
        constexpr u64 LIMIT_MILLISECONDS = 500;
        constexpr u64 MILLISECOND = 1000000;
        if (!allows(argument, offset, 4, false)) return 0;
        for (u64 start = 0;;) {
            if (const u32 word = load_flag((const u32*)(parameters.addresses[argument] + offset))) return word;
            const u64 now = waiting_nanoseconds();
            // The clock may be set back.
            if (start == 0 || now < start) start = now;
            if (now - start > MILLISECOND && *(const volatile u32*)&parameters.fault->kind) return 0;
            if (now - start > LIMIT_MILLISECONDS * MILLISECOND) {
                report(FAULT_HOST_LATE, argument, offset, LIMIT_MILLISECONDS);
                return 0;
            }
        }
    }

    // For every index that comes from data, in every build. The caller skips the access if this is false.
    DEVICE bool guard(u32 argument, u64 index, u64 limit) {
        if (index >= limit) report(FAULT_INDEX, argument, index, limit);
        return index < limit;
    }

    template <class Element> DEVICE Element load(u32 argument, u64 index) {
        return load<Element, 1>(argument, index)[0];
    }

    template <class Element, u32 COUNT> DEVICE Vector<Element, COUNT> load(u32 argument, u64 index) {
        return load_as<Vector<Element, COUNT>>(argument, index * sizeof(Element));
    }

    DEVICE Pairs load_halves(u32 argument, u64 index) { return load_as<Pairs>(argument, 2 * index); }

    template <class Value> DEVICE Value load_as(u32 argument, u64 offset) {
        if (!allows(argument, offset, sizeof(Value), false)) return {};
        return *(const Value*)(parameters.addresses[argument] + offset);
    }

    template <class Element, class Value> DEVICE void store(u32 argument, u64 index, Value value) {
        const u64 offset = index * sizeof(Element);
        if (allows(argument, offset, sizeof(Value), true)) *(Value*)(parameters.addresses[argument] + offset) = value;
    }

    DEVICE void store_half(u32 argument, u64 index, float value) {
        store<u16>(argument, index, (u16)pack_half2(value, 0));
    }

    template <u32 COUNT> DEVICE void load_weights(u32 (&words)[COUNT], u32 argument, u64 offset) {
        load_weight_words(words, weight_address(argument, offset, 4 * COUNT));
    }

    DEVICE u32 load_weight_bytes(u32 argument, u64 offset) {
        return load_weight_u16(weight_address(argument, offset, 2));
    }

    // 16 bytes to shared memory, or zeros if they are not `wanted`.
    DEVICE void copy_to_shared(void* destination, u32 argument, u64 offset, bool wanted = true) {
        const u8* base = parameters.addresses[argument];
        wanted = wanted && allows(argument, offset, 16, false);
        start_copy(destination, base + (CHECKED && !wanted ? 0 : offset), wanted);
    }

  private:
    const Parameters& parameters;
    Fault overrun{};

    DEVICE const u8* weight_address(u32 argument, u64 offset, u32 bytes) {
        return parameters.addresses[argument] + (allows(argument, offset, bytes, false) ? offset : 0);
    }

    DEVICE bool allows(u32 argument, u64 offset, u32 bytes, bool write) {
        if (!CHECKED) return true;
        const Bound& bound = parameters.bounds[argument];
        const u64 limit = bound.fixed + (u64)bound.per_token * control.tokens +
                          (u64)bound.per_span * ((control.start + control.tokens) / bound.span);
        const bool outside = offset > limit || offset + bytes > limit;
        if (!outside && (!write || bound.writable)) return true;
        overrun = {outside ? FAULT_BOUNDS : FAULT_READ_ONLY, 0, argument, 0, outside ? offset + bytes : offset, limit};
        return false;
    }

    DEVICE void report(u32 kind, u32 argument, u64 index, u64 limit) const {
        Fault* fault = parameters.fault;
        if (atomic_exchange_if_zero(&fault->kind, kind) != 0) return;
        fault->step = parameters.step;
        fault->argument = argument;
        fault->index = index;
        fault->limit = limit;
    }
};
