//! Weight types: their GGUF blocks, their repacked layouts, and the way from one to the other.

mod codebook_entries;
mod codebooks;
pub(crate) mod decoders;
mod gguf;
pub mod layout;
mod repack;
#[cfg(test)]
mod tests;
pub(crate) mod tile;

pub use codebooks::codebook;
pub use gguf::decode_gguf;
pub use repack::repack;
pub use tile::decode_row;
