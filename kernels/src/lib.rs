//! Weight layouts, and each operation's CUDA source, CPU code and declared accesses.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![deny(unsafe_code)]

mod accesses;
#[allow(unsafe_code, reason = "threads share the buffers of one operation")]
pub mod cpu;
pub mod cuda;
#[allow(unsafe_code, reason = "intrinsics")]
mod simd;
#[allow(unsafe_code, reason = "a tile is read without bounds tests")]
pub mod weights;

pub use accesses::accesses;
