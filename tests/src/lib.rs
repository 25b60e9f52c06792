//! What the end-to-end tests share. None of it ships.

pub mod emulator;
