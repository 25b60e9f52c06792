//! Weight types: their GGUF blocks, their repacked layouts, and the way from one to the other.

mod codebook_entries;
mod codebooks;
pub(crate) mod decoders;
mod finite;
mod gguf;
pub mod layout;
mod quantise;
mod repack;
#[cfg(test)]
mod tests;
pub(crate) mod tile;

pub use codebooks::codebook;
pub use finite::first_non_finite;
pub use gguf::decode_gguf;
pub use quantise::quantise_q2_0;
pub use repack::repack;
pub use tile::decode_row;
