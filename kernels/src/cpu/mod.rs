//! Every operation on the CPU.
