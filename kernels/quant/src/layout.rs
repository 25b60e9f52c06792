//! The repacked form of a matrix, the same on disk, in RAM and in VRAM. `docs/weight-layouts.md` gives each type's bits.
//!
//! A matrix is a run of tiles of 16 rows, the last filled up with zero bytes. A row is cut into groups of 32 values,
//! and groups form blocks. A tile is up to five planes, one after another; a plane is a run of lines, in column order;
//! and a line holds one element for each of the tile's rows. So a GPU thread gets two rows with one load, and a CPU
//! register holds several rows side by side.

use strata_plan::WeightType;
use strata_plan::op::{Routed, Shape};

pub const TILE_ROWS: u32 = 16;
pub const GROUP_VALUES: u32 = 32;
/// A matrix's size is rounded up to this, and a scaled matrix's factor starts a further run of this size.
pub const MATRIX_ALIGNMENT: u64 = 32;

/// The planes of a type, in the order in which a tile holds them. Sizes are bytes per row, and 0 for no such plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Per group: this many lines of 8-byte elements.
    pub code_lines: u32,
    /// Per group: one line, of 4 bytes.
    pub extra: u32,
    /// Per group: one line, of 1 or 2 bytes.
    pub sub: u32,
    /// Per block: one line, of 4 bytes.
    pub block_extra: u32,
    /// Per block: one line, of 2, 4 or 8 bytes.
    pub scale: u32,
    pub block_values: u32,
}

/// Where each plane after the codes starts in a tile, and where the tile ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Planes {
    pub extra: usize,
    pub sub: usize,
    pub block_extra: usize,
    pub scale: usize,
    pub tile_bytes: usize,
}

impl Layout {
    #[inline]
    pub const fn of(format: WeightType) -> Self {
        use WeightType::*;
        let (code_lines, extra, sub, block_extra, scale, block_values) = match format {
            F32 => (16, 0, 0, 0, 0, 32),
            F16 | BF16 => (8, 0, 0, 0, 0, 32),
            Q2_0 => (1, 0, 0, 0, 2, 64),
            Q4_0 | IQ4_NL => (2, 0, 0, 0, 2, 32),
            Q4_1 => (2, 0, 0, 0, 4, 32),
            Q5_0 => (2, 4, 0, 0, 2, 32),
            Q5_1 => (2, 4, 0, 0, 4, 32),
            Q8_0 => (4, 0, 0, 0, 2, 32),
            MXFP4 => (2, 0, 1, 0, 0, 32),
            NVFP4 => (2, 0, 2, 0, 0, 32),
            Q2_K => (1, 0, 2, 0, 4, 256),
            Q3_K | IQ3_S => (1, 4, 1, 4, 2, 256),
            Q4_K => (2, 0, 2, 0, 4, 256),
            Q5_K => (2, 4, 2, 0, 4, 256),
            Q6_K => (3, 0, 2, 0, 2, 256),
            IQ1_S => (0, 4, 2, 0, 2, 256),
            IQ1_M => (0, 4, 2, 0, 8, 256),
            IQ2_XXS => (1, 0, 0, 0, 2, 256),
            IQ2_XS => (1, 0, 1, 0, 2, 256),
            IQ2_S => (1, 0, 2, 0, 2, 256),
            IQ3_XXS => (1, 4, 0, 0, 2, 256),
            IQ4_XS => (2, 0, 1, 0, 2, 256),
        };
        Self { code_lines, extra, sub, block_extra, scale, block_values }
    }

    #[inline]
    pub const fn planes(self, columns: u32) -> Planes {
        let groups = (columns / GROUP_VALUES * TILE_ROWS) as usize;
        let blocks = (columns / self.block_values * TILE_ROWS) as usize;
        let extra = groups * 8 * self.code_lines as usize;
        let sub = extra + groups * self.extra as usize;
        let block_extra = sub + groups * self.sub as usize;
        let scale = block_extra + blocks * self.block_extra as usize;
        Planes { extra, sub, block_extra, scale, tile_bytes: scale + blocks * self.scale as usize }
    }
}

/// The byte of its quad that holds value `i`. It is its own inverse.
#[inline]
pub const fn lane(i: usize) -> usize {
    ((i & 1) << 1) | ((i >> 1) & 1)
}

pub fn tiles(shape: Shape) -> u32 {
    shape.rows.div_ceil(TILE_ROWS)
}

/// Where a scaled matrix's factor is.
pub fn factor_offset(shape: Shape) -> u64 {
    let tile_bytes = Layout::of(shape.format).planes(shape.columns).tile_bytes as u64;
    (u64::from(tiles(shape)) * tile_bytes).next_multiple_of(MATRIX_ALIGNMENT)
}

pub fn matrix_bytes(shape: Shape) -> u64 {
    factor_offset(shape) + if shape.scaled { MATRIX_ALIGNMENT } else { 0 }
}

/// The size of one expert's blob: its gate, up and down matrices, in that order.
pub fn expert_bytes(routed: &Routed) -> u64 {
    [routed.gate, routed.up, routed.down].into_iter().map(matrix_bytes).sum()
}
