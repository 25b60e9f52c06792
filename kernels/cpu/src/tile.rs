//! Reading a repacked matrix: several rows of a tile at a time, one in each lane.

use super::decoders::{Decoder, with_decoder};
use crate::simd::{Floats, Simd, Supported, Words, vectorised};
use std::marker::PhantomData;
use strata_plan::WeightType;
use strata_plan::op::Shape;
use strata_quant::layout::{GROUP_VALUES, Layout, Planes, TILE_ROWS, factor_offset, lane};

pub(crate) const ROWS: usize = TILE_ROWS as usize;
pub(crate) const GROUP: usize = GROUP_VALUES as usize;

/// One value for each row of a tile.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [f32; ROWS]);

impl Line {
    pub const ZERO: Self = Self([0.0; ROWS]);
}

/// A repacked matrix.
#[derive(Clone, Copy)]
pub(crate) struct Repacked<'a> {
    pub shape: Shape,
    /// What multiplies every value.
    pub factor: f32,
    pub bytes: &'a [u8],
    planes: Planes,
}

impl<'a> Repacked<'a> {
    pub fn new(shape: Shape, bytes: &'a [u8]) -> Self {
        let layout = Layout::of(shape.format);
        assert!(shape.columns.is_multiple_of(layout.block_values), "{shape:?} is not whole blocks");
        let stored_factor = || bytemuck::pod_read_unaligned(&bytes[factor_offset(shape) as usize..][..4]);
        Self {
            shape,
            factor: if shape.scaled { stored_factor() } else { 1.0 },
            bytes,
            planes: layout.planes(shape.columns),
        }
    }

    pub fn decode_row(&self, set: Supported, row: usize, out: &mut [f32]) {
        let (tile, mut lines) = (self.tile(row / ROWS), [Line::ZERO; GROUP]);
        for (group, out) in out.chunks_mut(GROUP).enumerate() {
            tile.expand(set, group, &mut lines);
            out.iter_mut().zip(&lines).for_each(|(out, line)| *out = self.factor * line.0[row % ROWS]);
        }
    }

    pub fn tile(&self, index: usize) -> Tile<'a> {
        let Self { shape, planes, .. } = *self;
        let bytes = &self.bytes[index * planes.tile_bytes..][..planes.tile_bytes];
        let ahead = bytes.as_ptr().wrapping_add(PREFETCH_DISTANCE);
        Tile { bytes, ahead, format: shape.format, planes, groups: shape.columns as usize / GROUP }
    }
}

/// How far a tile is fetched ahead of its reading, in bytes, unless another is known to follow.
const PREFETCH_DISTANCE: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) struct Tile<'a> {
    bytes: &'a [u8],
    /// As many bytes as the tile has are fetched from here while it is read.
    ahead: *const u8,
    format: WeightType,
    planes: Planes,
    groups: usize,
}

impl<'a> Tile<'a> {
    /// Has `next` fetched while this is read. Its planes are too short for the hardware to catch on by itself.
    pub fn followed_by(self, next: Option<Tile>) -> Self {
        Self { ahead: next.map_or(self.ahead, |next| next.bytes.as_ptr()), ..self }
    }

    #[inline(always)]
    pub fn prefetch<S: Simd, D: Decoder>(&self, group: usize) {
        let group_bytes = const { Layout::of(D::FORMAT).planes(256).tile_bytes / 8 };
        for line in 0..group_bytes.div_ceil(64) {
            S::prefetch(self.ahead.wrapping_add(group.wrapping_mul(group_bytes)).wrapping_add(64 * line));
        }
    }

    pub fn format(&self) -> WeightType {
        self.format
    }

    pub fn groups(&self) -> usize {
        self.groups
    }

    /// A group of the rows from `row` on.
    #[inline(always)]
    pub fn at<S: Simd, D: Decoder>(&self, group: usize, row: usize) -> Cursor<'a, S> {
        assert!(self.format == D::FORMAT && group < self.groups && row <= ROWS - S::LANES);
        let layout = const { Layout::of(D::FORMAT) };
        Cursor { tile: self.bytes.as_ptr(), layout, planes: self.planes, group, row, lifetime: PhantomData }
    }

    /// Decodes whole groups from `first_group` on, a line for each column.
    pub fn expand(&self, set: Supported, first_group: usize, lines: &mut [Line]) {
        with_decoder!(self.format, D => expand::<D>(set, self, first_group, lines))
    }
}

vectorised! {
    fn expand<S, D: Decoder>(tile: &Tile, first_group: usize, lines: &mut [Line])
    where (vnni: false, vbmi: D::PERMUTES_BYTES) {
        let (groups, parts) = (lines.as_chunks_mut::<GROUP>().0, ROWS / S::LANES);
        for step in 0..groups.len() * parts {
            let (index, row) = (step / parts, step % parts * S::LANES);
            if row == 0 {
                tile.prefetch::<S, D>(first_group + index);
            }
            D::expand::<S>(tile.at::<S, D>(first_group + index, row), &mut groups[index], row);
        }
    }
}

/// Writes the values `scale * (code - zero) + offset` of one quad's codes.
#[inline(always)]
pub(super) fn expand_quad<S: Simd>(
    codes: Words<S>,
    zero: u8,
    [scale, offset]: [Floats<S>; 2],
    to: &mut [Line; 4],
    row: usize,
) {
    for (i, line) in to.iter_mut().enumerate() {
        let code = codes.field(8 * lane(i) as u32, 8).to_floats() + -f32::from(zero);
        code.mul_add(scale, offset).store(&mut line.0[row..]);
    }
}

/// The elements of one group of as many rows as there are lanes. [`Tile::at`] has checked the group and the rows, and
/// each method's check of the element's size is settled at compile time, so every load lies within the tile.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a, S> {
    tile: *const u8,
    layout: Layout,
    planes: Planes,
    group: usize,
    row: usize,
    lifetime: PhantomData<(&'a [u8], S)>,
}

impl<S: Simd> Cursor<'_, S> {
    #[inline(always)]
    fn address(self, plane: usize, line: usize, bytes: u32) -> *const u8 {
        let element = line.wrapping_mul(ROWS).wrapping_add(self.row);
        self.tile.wrapping_add(plane).wrapping_add(element.wrapping_mul(bytes as usize))
    }

    #[inline(always)]
    fn load(self, plane: usize, line: usize, bytes: u32) -> [Words<S>; 2] {
        let from = self.address(plane, line, bytes);
        // SAFETY: see the type.
        let [low, high] = unsafe {
            match bytes {
                1 => [S::load_u8(from); 2],
                2 => [S::load_u16(from); 2],
                4 => [S::load_u32(from); 2],
                8 => S::load_u64(from),
                _ => unreachable!("the type has no such plane"),
            }
        };
        [Words(low), Words(high)]
    }

    #[inline(always)]
    fn block(self) -> usize {
        self.group / (self.layout.block_values as usize / GROUP)
    }

    /// The group's index in its block.
    #[inline(always)]
    pub fn index(self) -> u32 {
        self.group as u32 % (self.layout.block_values / GROUP_VALUES)
    }

    #[inline(always)]
    pub fn codes(self, line: usize) -> [Words<S>; 2] {
        let lines = self.layout.code_lines as usize;
        assert!(line < lines);
        self.load(0, self.group.wrapping_mul(lines).wrapping_add(line), 8)
    }

    /// The entries of `table` for four indices from one of the group's two code words on: bytes for a table of 256, and
    /// halves of words for one of 512.
    #[inline(always)]
    pub fn entries<const N: usize>(self, word: u32, table: &[u32; N]) -> [Words<S>; 4] {
        assert!(self.layout.code_lines == 1 && matches!((N, word), (256, 0 | 1) | (512, 0)));
        // SAFETY: see the type.
        let [a, b, c, d] = unsafe { S::load_entries(table, self.address(0, self.group, 8), 4 * word) };
        [Words(a), Words(b), Words(c), Words(d)]
    }

    #[inline(always)]
    pub fn extra(self) -> Words<S> {
        self.load(self.planes.extra, self.group, self.layout.extra)[0]
    }

    #[inline(always)]
    pub fn sub(self) -> Words<S> {
        self.load(self.planes.sub, self.group, self.layout.sub)[0]
    }

    #[inline(always)]
    pub fn block_extra(self) -> Words<S> {
        self.load(self.planes.block_extra, self.block(), self.layout.block_extra)[0]
    }

    #[inline(always)]
    pub fn scale_words(self) -> [Words<S>; 2] {
        self.load(self.planes.scale, self.block(), self.layout.scale)
    }

    /// The block's `d`, where it stands alone.
    #[inline(always)]
    pub fn scale(self) -> Floats<S> {
        assert!(self.layout.scale == 2);
        // SAFETY: see the type.
        Floats(unsafe { S::load_f16(self.address(self.planes.scale, self.block(), 2)) })
    }
}

/// Decodes the first `out.len()` values of a row of a repacked matrix, times the matrix's factor if it has one.
pub fn decode_row(shape: Shape, matrix: &[u8], row: u32, out: &mut [f32]) {
    Repacked::new(shape, matrix).decode_row(Supported::best(), row as usize, out);
}
