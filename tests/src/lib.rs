//! End-to-end tests and the GPU emulator.
