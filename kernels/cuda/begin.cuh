// Brings the control record from the host, so that no later kernel has to cross the bus for it.
#include "memory.cuh"

ENTRY {
    Memory memory(parameters);
    memory.wait();
    if (thread_index() == 0) memory.store<u32>(DEVICE_CONTROL, 0, memory.control);
}
