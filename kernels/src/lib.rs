//! Weight layouts, and each operation's CUDA source, CPU code and declared accesses.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

mod accesses;
pub mod cpu;
pub mod cuda;
mod simd;
pub mod weights;

pub use accesses::accesses;
