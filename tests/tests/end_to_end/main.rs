//! The end-to-end tests, in one program so that they link once. Slow ones are ignored, and `scripts/test` runs them.

mod emulator;
