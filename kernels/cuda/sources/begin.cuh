// Copies the control record and the table of rows from the host, so that no later kernel has to cross the bus for them.
//
// Arguments  DEVICE_CONTROL  Control, then Row [T]; written. Argument 0 is the host's here.
// Grid       x: 64 pieces of 16 bytes. 64 threads.
// Shared     None.
#include "memory.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    const u32 offset = sizeof(Pairs) * (block_x() * THREADS + thread_index());
    if (offset < memory.fixed_bytes(0)) memory.store<u8>(DEVICE_CONTROL, offset, memory.load_as<Pairs>(0, offset));
}
