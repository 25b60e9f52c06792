//! From GGUF's blocks to tiles, a word at a time.

use super::gguf::Block;
use super::layout::{GROUP_VALUES, Layout, Planes, TILE_ROWS};
use strata_plan::WeightType;

const ROWS: usize = TILE_ROWS as usize;

/// Repacks any number of whole rows into the start of `tiles`, and fills up the last tile with zero bytes.
///
/// # Panics
/// If `columns` is not a positive number of groups and of blocks, or `tiles` is too short.
pub fn repack(format: WeightType, columns: u32, gguf_rows: &[u8], tiles: &mut [u8]) {
    assert!(columns.is_multiple_of(GROUP_VALUES.max(format.block().0)), "{columns} columns of {format:?}");
    macro_rules! moves {
        ($b:ident, $s:ident, $to:ident; $($($name:ident)|+ => $body:expr,)*) => {
            match format {
                $($(WeightType::$name => each_group(WeightType::$name, columns, gguf_rows, tiles, |$b, $s, $to| {
                    let _ = $s;
                    $body;
                }),)+)*
            }
        };
    }
    moves! { b, s, to;
        F32 => (0..16).fold(to, |to, line| to.code(line, b.u64(128 * s + 8 * line))),
        F16 | BF16 => (0..8).fold(to, |to, line| to.code(line, b.u64(64 * s + 8 * line))),
        Q2_0 => to.code(0, crumbs_from_packed(b.u64(2 + 8 * s))).scale(b.u16(0)),
        Q4_0 => to.codes(nibbles(b, (2, 0), (2, 4))).scale(b.u16(0)),
        Q4_1 => to.codes(nibbles(b, (4, 0), (4, 4))).scale(b.u32(0)),
        Q5_0 => to.codes(nibbles(b, (6, 0), (6, 4))).extra(bits_from_packed(b.u32(2))).scale(b.u16(0)),
        Q5_1 => to.codes(nibbles(b, (8, 0), (8, 4))).extra(bits_from_packed(b.u32(4))).scale(b.u32(0)),
        Q8_0 => (0..4).fold(to, |to, line| to.code(line, into_lanes(b.u64(2 + 8 * line)))).scale(b.u16(0)),
        IQ4_NL => to.codes(indices(b, 2)).scale(b.u16(0)),
        MXFP4 => to.codes(indices(b, 1)).sub(b.u8(0)),
        NVFP4 => {
            let half = |bytes: u64| join(low_nibbles(bytes), low_nibbles(bytes >> 4));
            to.codes([half(b.u64(4 + 16 * s)), half(b.u64(12 + 16 * s))]).sub(b.u16(2 * s))
        },
        Q2_K => to.code(0, crumbs(b, 16, s)).sub(b.u16(2 * s)).scale(b.u32(80)),
        Q3_K => {
            let low = b.plane(96, 4, 8, 2 * s) | (b.plane(96, 4, 8, 2 * s + 1) << 4);
            let top = || (0..16).map(|half| b.plane(104, 2, 4, half) << (2 * half)).sum();
            to.code(0, crumbs(b, 32, s)).extra(bits(b, 0, s)).sub(low).block_extra(top).scale(b.u16(108))
        },
        Q4_K => to.codes(k_nibbles(b, 16, s)).sub(scale_then_minimum(b, s)).scale(b.u32(0)),
        Q5_K => to.codes(k_nibbles(b, 48, s)).extra(bits(b, 16, s)).sub(scale_then_minimum(b, s)).scale(b.u32(0)),
        Q6_K => {
            let (offset, shift) = (64 * (s / 4) + 32 * (s % 2), 4 * (s / 2 % 2));
            let low = nibbles(b, (offset, shift), (offset + 16, shift));
            to.codes(low).code(2, crumbs(b, 128, s)).sub(b.u16(192 + 2 * s)).scale(b.u16(208))
        },
        IQ1_S => to.extra(b.u32(2 + 4 * s)).sub(b.u16(34 + 2 * s)).scale(b.u16(0)),
        IQ1_M => to.extra(b.u32(4 * s)).sub(b.u16(32 + 2 * s)).scale(b.u64(48)),
        IQ2_XXS => to.code(0, b.u64(2 + 8 * s)).scale(b.u16(0)),
        IQ2_XS => to.code(0, b.u64(2 + 8 * s)).sub(b.u8(66 + s)).scale(b.u16(0)),
        IQ2_S => {
            let codes = join(b.u32(2 + 4 * s), b.u32(34 + 4 * s));
            to.code(0, codes).sub(b.u8(66 + s) | (b.u8(74 + s) << 8)).scale(b.u16(0))
        },
        IQ3_XXS => to.code(0, b.u64(2 + 8 * s)).extra(b.u32(66 + 4 * s)).scale(b.u16(0)),
        IQ3_S => {
            let to = to.code(0, b.u64(2 + 8 * s)).extra(b.u32(74 + 4 * s)).sub(b.u8(66 + s));
            to.block_extra(|| b.u32(106)).scale(b.u16(0))
        },
        IQ4_XS => to.codes(indices(b, 8 + 16 * s)).sub(b.iq4_xs_scale(s) as u32).scale(b.u16(0)),
    }
}

/// Calls `place` with each block, the index of each of its groups, and where that group goes.
#[inline(always)]
fn each_group(format: WeightType, columns: u32, rows: &[u8], tiles: &mut [u8], place: impl Fn(Block, usize, Target)) {
    let layout = Layout::of(format);
    let planes = layout.planes(columns);
    let block_values = GROUP_VALUES.max(format.block().0);
    let (block_bytes, groups) = (format.row_bytes(block_values) as usize, (block_values / GROUP_VALUES) as usize);
    let row_bytes = format.row_bytes(columns) as usize;
    for (index, rows) in rows.chunks(ROWS * row_bytes).enumerate() {
        let tile = &mut tiles[index * planes.tile_bytes..][..planes.tile_bytes];
        if rows.len() < ROWS * row_bytes {
            tile.fill(0);
        }
        for (row, blocks) in rows.chunks_exact(row_bytes).enumerate() {
            for (index, block) in blocks.chunks_exact(block_bytes).enumerate() {
                for s in 0..groups {
                    place(Block(block), s, Target { tile, layout, planes, row, group: index * groups + s });
                }
            }
        }
    }
}

/// One group of one row of a tile.
struct Target<'a> {
    tile: &'a mut [u8],
    layout: Layout,
    planes: Planes,
    row: usize,
    group: usize,
}

impl Target<'_> {
    #[inline(always)]
    fn put(self, plane: usize, line: usize, bytes: u32, element: u64) -> Self {
        let bytes = bytes as usize;
        self.tile[plane + (line * ROWS + self.row) * bytes..][..bytes].copy_from_slice(&element.to_le_bytes()[..bytes]);
        self
    }

    #[inline(always)]
    fn put_per_block(self, plane: usize, bytes: u32, element: impl Fn() -> u64) -> Self {
        let (group, groups) = (self.group, (self.layout.block_values / GROUP_VALUES) as usize);
        if group.is_multiple_of(groups) { self.put(plane, group / groups, bytes, element()) } else { self }
    }

    #[inline(always)]
    fn code(self, line: usize, element: u64) -> Self {
        let line = self.group * self.layout.code_lines as usize + line;
        self.put(0, line, 8, element)
    }

    #[inline(always)]
    fn codes(self, [first, second]: [u64; 2]) -> Self {
        self.code(0, first).code(1, second)
    }

    #[inline(always)]
    fn extra(self, element: u32) -> Self {
        let Self { planes, layout, group, .. } = self;
        self.put(planes.extra, group, layout.extra, element.into())
    }

    #[inline(always)]
    fn sub(self, element: u32) -> Self {
        let Self { planes, layout, group, .. } = self;
        self.put(planes.sub, group, layout.sub, element.into())
    }

    #[inline(always)]
    fn block_extra(self, element: impl Fn() -> u32) -> Self {
        let Self { planes, layout, .. } = self;
        self.put_per_block(planes.block_extra, layout.block_extra, || element().into())
    }

    #[inline(always)]
    fn scale(self, element: impl Into<u64> + Copy) -> Self {
        let Self { planes, layout, .. } = self;
        self.put_per_block(planes.scale, layout.scale, || element.into())
    }
}

#[inline(always)]
fn join(first: u32, second: u32) -> u64 {
    u64::from(first) | (u64::from(second) << 32)
}

/// Moves every bit to the position whose number has its bits `high` and `low` exchanged.
#[inline(always)]
fn swap_address_bits(word: u64, high: u32, low: u32) -> u64 {
    let where_clear = |bit: u32| u64::MAX / ((1 << (1 << bit)) + 1);
    let distance = (1 << high) - (1 << low);
    let moved = (word ^ (word >> distance)) & where_clear(high) & !where_clear(low);
    word ^ moved ^ (moved << distance)
}

/// Exchanges the middle bytes of both 32-bit words.
#[inline(always)]
fn into_lanes(words: u64) -> u64 {
    swap_address_bits(words, 4, 3)
}

#[inline(always)]
fn crumbs_from_packed(words: u64) -> u64 {
    swap_address_bits(swap_address_bits(swap_address_bits(words, 4, 1), 3, 2), 2, 1)
}

#[inline(always)]
fn bits_from_packed(word: u32) -> u32 {
    swap_address_bits(swap_address_bits(swap_address_bits(word.into(), 4, 0), 3, 1), 2, 0) as u32
}

/// Takes `width` bits at `shift` from each of `32 / width` bytes, and lays the quads over one another.
#[inline(always)]
fn overlay(block: Block, offset: usize, shift: usize, width: usize) -> u32 {
    let mask = 0x0101_0101 * ((1 << width) - 1);
    (0..8 / width).fold(0, |word, quad| word | (((block.u32(offset + 4 * quad) >> shift) & mask) << (width * quad)))
}

/// Each half is given as the offset of its 16 bytes and the shift of its bits in them.
#[inline(always)]
fn nibbles(block: Block, first: (usize, usize), second: (usize, usize)) -> [u64; 2] {
    let half =
        |(offset, shift)| into_lanes(join(overlay(block, offset, shift, 4), overlay(block, offset + 8, shift, 4)));
    [half(first), half(second)]
}

#[inline(always)]
fn k_nibbles(block: Block, plane: usize, group: usize) -> [u64; 2] {
    let (offset, shift) = (plane + 32 * (group / 2), 4 * (group % 2));
    nibbles(block, (offset, shift), (offset + 16, shift))
}

#[inline(always)]
fn crumbs(block: Block, plane: usize, group: usize) -> u64 {
    let (offset, shift) = (plane + 32 * (group / 4), 2 * (group % 4));
    into_lanes(join(overlay(block, offset, shift, 2), overlay(block, offset + 16, shift, 2)))
}

#[inline(always)]
fn bits(block: Block, plane: usize, group: usize) -> u32 {
    into_lanes(overlay(block, plane, group, 1).into()) as u32
}

#[inline(always)]
fn low_nibbles(bytes: u64) -> u32 {
    let nibbles = bytes & 0x0f0f_0f0f_0f0f_0f0f;
    let pairs = (nibbles | (nibbles >> 4)) & 0x00ff_00ff_00ff_00ff;
    let quads = (pairs | (pairs >> 8)) & 0x0000_ffff_0000_ffff;
    (quads | (quads >> 16)) as u32
}

/// From 16 bytes whose low nibbles are the first half of a group.
#[inline(always)]
fn indices(block: Block, offset: usize) -> [u64; 2] {
    let (first, second) = (block.u64(offset), block.u64(offset + 8));
    [join(low_nibbles(first), low_nibbles(second)), join(low_nibbles(first >> 4), low_nibbles(second >> 4))]
}

#[inline(always)]
fn scale_then_minimum(block: Block, group: usize) -> u32 {
    let (scale, minimum) = block.scale_and_minimum(group);
    scale | (minimum << 8)
}
