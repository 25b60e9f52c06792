//! How a plan takes images: their preprocessing, and the buffers through which they pass.

use crate::BufferId;

/// Host memory for decoding one image. It is part of the overhead of a plan with an encoder, as are the next two.
pub const IMAGE_DECODING_BYTES: u64 = 512 << 20;
/// For the resized images of recent requests, which a client sends again with every turn.
pub const IMAGE_CACHE_BYTES: u64 = 64 << 20;
/// The encoder's last results are kept, since a prefill chunk may end within an image.
pub const KEPT_ENCODINGS: usize = 4;

/// The largest side of an image in pixels, before and after resizing.
pub const MAX_IMAGE_SIDE: u32 = 1 << 16;
/// Of one run of the encoder.
pub const MAX_IMAGE_TOKENS: u32 = 16_384;

#[derive(Clone, Debug, PartialEq)]
pub struct Vision {
    /// The chat template writes it for an image, and each of the image's rows counts as it in n-grams.
    pub token: u32,
    pub resizing: Resizing,
    /// The side of a patch, in pixels.
    pub patch: u32,
    /// The side of a token, in patches.
    pub merge: u32,
    /// Red, green and blue become `(value / 255 - mean) / deviation`.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    /// An image's rows have rope positions of height and width, and together advance time by its longer side.
    pub grid_positions: bool,
    /// Of an embedding.
    pub width: u32,
    pub ports: VisionPorts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resizing {
    /// Bicubic, to a whole number of tokens within these bounds. The image is one tile.
    Area { least: u32, most: u32 },
    /// Lanczos, until its longer side is `longest` pixels. It is then cut into squares of `side`, and one more shows it all.
    Tiles { side: u32, longest: u32 },
}

/// All are on the host, and hold f16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VisionPorts {
    /// The encoder's input: `[T][merge][merge][patch_values]`, each patch by channel, row and column.
    pub pixels: BufferId,
    /// The encoder's output: `[T][width]`.
    pub encoded: BufferId,
    /// `[T][width]`: before any other run, the runtime puts here the embeddings of its rows that belong to images.
    pub embeddings: BufferId,
}

impl Vision {
    /// The side of a token, in pixels.
    pub fn token_side(&self) -> u32 {
        self.patch * self.merge
    }

    /// With the zeros that fill it up for a matmul.
    pub fn patch_values(&self) -> u32 {
        crate::op::padded(3 * self.patch * self.patch)
    }

    /// Of one run of the encoder.
    pub fn tile_tokens(&self) -> u32 {
        match self.resizing {
            Resizing::Area { most, .. } => most,
            Resizing::Tiles { side, .. } => (side / self.token_side()).pow(2),
        }
    }

    /// Of one image.
    pub fn most_tokens(&self) -> u32 {
        match self.resizing {
            Resizing::Area { most, .. } => most,
            Resizing::Tiles { side, longest } => (longest.div_ceil(side).pow(2) + 1) * self.tile_tokens(),
        }
    }

    /// What the runtime takes beside the plan's buffers: for decoding, for its caches, and for one tile's patches.
    pub fn host_overhead_bytes(&self) -> u64 {
        let token_values =
            KEPT_ENCODINGS as u64 * u64::from(self.width) + u64::from(self.merge.pow(2) * self.patch_values());
        IMAGE_DECODING_BYTES + IMAGE_CACHE_BYTES + 2 * u64::from(self.tile_tokens()) * token_values
    }
}
