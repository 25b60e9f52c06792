//! Decodes images, resizes them for an image encoder, and gives their rows token ids that stand for their content.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

mod decode;
mod pixels;
mod reader;
mod sizes;
mod tokens;

pub use pixels::Pixels;
pub use reader::{Image, ImageReader, Tile};
pub use tokens::{ImageRow, Positions, is_image_row};

/// Of one file.
pub const MAX_FILE_BYTES: usize = 32 << 20;
/// Of one image, before it is resized.
pub const MAX_PIXELS: u64 = 64_000_000;
/// In one prompt.
pub const MAX_IMAGES: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the image is {0}; send PNG, JPEG, WebP or GIF")]
    Unsupported(&'static str),
    #[error("the image is a damaged {format} file: {cause}")]
    Damaged { format: &'static str, cause: String },
    #[error("the image is too large: {0}")]
    TooLarge(String),
    #[error("there have been too many different images to tell another from them; restart strata-run")]
    OutOfIds,
}

#[cfg(test)]
mod tests;
