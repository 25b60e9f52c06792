//! Weight types: their GGUF blocks, their repacked layouts, and the way from one to the other.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

mod accesses;
mod codebook_entries;
pub mod codebooks;
mod finite;
mod gguf;
pub mod layout;
mod quantise;
mod repack;

pub use accesses::{access, accesses};
pub use codebooks::codebook;
pub use finite::first_non_finite;
pub use gguf::{decode_gguf, e4m3};
pub use quantise::quantise_q2_0;
pub use repack::repack;

/// Converts the f16 in the low bits, without a branch, so that loops over it vectorise.
#[inline(always)]
pub fn half_to_float(half: u32) -> f32 {
    let magnitude = half & 0x7fff;
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    let rebias = if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let bits = if magnitude < 0x400 { subnormal } else { (magnitude << 13).wrapping_add(rebias) };
    f32::from_bits(bits | ((half & 0x8000) << 16))
}
