//! The two cores that every matmul goes through: bytes by bytes, and floats by floats.
//!
//! Both keep a tile's rows in the lanes and broadcast the activations, so nothing is ever summed across lanes, and a
//! group of weights is decoded once for however many tokens there are.

use super::Arithmetic;
use super::activations::{Activations, Quantised};
use super::scratch::Scratch;
use crate::decoders::{BlockDecoder, Group, with_decoder};
use crate::simd::{Floats, Simd, Words, vectorised};
use crate::tile::{GROUP, Line, ROWS, Tile};
use strata_plan::Precision;

/// The most input rows that meet a tile at once.
pub(super) const BATCH: usize = 32;
/// Columns that are decoded to floats at a time.
const SLAB: usize = 128;

/// 0, 1, 2 and so on, for [`Strided::rows`].
pub(super) static IN_ORDER: [u32; super::limits::MAX_HEAD_WIDTH] = {
    let (mut indices, mut i) = ([0; super::limits::MAX_HEAD_WIDTH], 0);
    while i < indices.len() {
        indices[i] = i as u32;
        i += 1;
    }
    indices
};

pub(super) struct Multiplier<'a> {
    arithmetic: Arithmetic,
    slab: &'a mut [Line],
    sums: &'a mut [Line],
}

impl<'a> Multiplier<'a> {
    pub fn new(arithmetic: Arithmetic, local: &mut Scratch<'a>) -> Self {
        Self { arithmetic, slab: local.take(SLAB), sums: local.take(BATCH) }
    }

    /// The tile's product with each of up to [`BATCH`] rows of `input`, without the matrix's factor.
    pub fn multiply(&mut self, tile: &Tile, input: &Activations, rows: &[u32]) -> &[Line] {
        let (Arithmetic { set, precision, rows_apart, .. }, sums) = (self.arithmetic, &mut self.sums[..rows.len()]);
        sums.fill(Line::ZERO);
        if precision == Precision::Fast {
            with_decoder!(tile.format(), D => {
                accumulate_bytes::<D>(set, tile, input.groups, rows, sums);
                return sums;
            }, floats => ());
        }
        for first in (0..input.columns).step_by(SLAB) {
            let slab = &mut self.slab[..SLAB.min(input.columns - first)];
            tile.expand(set, first / GROUP, slab);
            let input = Strided { values: &input.floats[first..], rows, row_stride: input.columns, column_stride: 1 };
            let together = if rows_apart { 1 } else { BATCH };
            for (rows, sums) in rows.chunks(together).zip(sums.chunks_mut(together)) {
                accumulate(set, slab, Strided { rows, ..input }, sums);
            }
        }
        sums
    }
}

/// The matrix whose element `(i, k)` is `values[rows[i] * row_stride + k * column_stride]`.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    pub values: &'a [f32],
    pub rows: &'a [u32],
    pub row_stride: usize,
    pub column_stride: usize,
}

vectorised! {
    fn accumulate_bytes<S, D: BlockDecoder>(tile: &Tile, input: &[Quantised], rows: &[u32], sums: &mut [Line])
    where (vnni: true, vbmi: D::PERMUTES_BYTES) {
        let groups = tile.groups();
        let Some(last_group) = groups.checked_sub(1) else { return };
        // Indices are put together a group ahead, or its look-ups would wait for all arithmetic of the one before.
        let mut indices = [D::indices(tile.at::<S, D>(0, 0)); ROWS / 4];
        for (part, indices) in (1..ROWS / S::LANES).zip(&mut indices[1..]) {
            *indices = D::indices(tile.at::<S, D>(0, part * S::LANES));
        }
        macro_rules! each_part {
            ($weights:ident, $group:ident, $lane:ident => $body:expr) => {
                for $group in 0..groups {
                    tile.prefetch::<S, D>($group);
                    for part in 0..ROWS / S::LANES {
                        let $lane = part * S::LANES;
                        let $weights = D::group(tile.at::<S, D>($group, $lane), &indices[part]);
                        indices[part] = D::indices(tile.at::<S, D>(($group + 1).min(last_group), $lane));
                        let $weights = with_zero_as_offset::<S, D>($weights);
                        $body
                    }
                }
            };
        }
        // Decoding overlaps with multiplying only where no loop over tokens comes between them. Sets with four lanes
        // do without this second copy of each decoder, which would take long to compile.
        if const { S::LANES > 4 } && let ([row], [sums]) = (rows, &mut *sums) {
            let input = &input[*row as usize * groups..][..groups];
            each_part!(weights, group, lane => add_group::<S, D>(&weights, &input[group], &mut sums.0[lane..]));
            return;
        }
        assert!(!rows.is_empty() && rows.len() == sums.len());
        each_part!(weights, group, lane => for (&row, sums) in rows.iter().zip(sums.iter_mut()) {
            let input = &input[(row as usize).wrapping_mul(groups).wrapping_add(group)];
            add_group::<S, D>(&weights, input, &mut sums.0[lane..]);
        });
    }

    /// `sums[i] += panel[k] * input(i, k)`, over all `k`.
    pub(super) fn accumulate<S>(panel: &[Line], input: Strided, sums: &mut [Line]) {
        let reach = panel.len().saturating_sub(1) * input.column_stride;
        let Some(last_row) = input.rows.iter().copied().max() else { return };
        assert!(reach < input.values[last_row as usize * input.row_stride..].len());
        // Eight registers of sums hide the latency of the additions.
        let height = S::LANES / 2;
        let whole = input.rows.len() / height * height;
        for (rows, sums) in input.rows.chunks_exact(height).zip(sums.chunks_exact_mut(height)) {
            // SAFETY: every row was checked to reach the panel's last column.
            unsafe { accumulate_rows::<S>(panel, Strided { rows, ..input }, sums, height) };
        }
        for i in whole..input.rows.len() {
            // SAFETY: as above.
            unsafe { accumulate_rows::<S>(panel, Strided { rows: &input.rows[i..], ..input }, &mut sums[i..], 1) };
        }
    }
}

#[inline(always)]
fn with_zero_as_offset<S: Simd, D: BlockDecoder>(weights: Group<S>) -> Group<S> {
    if D::ZERO == 0 || (S::CENTRES_BYTES && D::LARGEST == u8::MAX) {
        return weights;
    }
    let zero = -f32::from(D::ZERO);
    Group { offsets: Some([weights.scales[0] * zero, weights.scales[1] * zero]), ..weights }
}

#[inline(always)]
fn add_group<S: Simd, D: BlockDecoder>(weights: &Group<S>, input: &Quantised, sums: &mut [f32]) {
    let sum = Floats::load(sums);
    let [a, b, c, d, e, f, g, h] = weights.quads;
    let product = if D::HALVES {
        let first = Words(S::dot([a.0, b.0, c.0, d.0], &input.quads[0], D::LARGEST)).to_floats();
        let second = Words(S::dot([e.0, f.0, g.0, h.0], &input.quads[1], D::LARGEST)).to_floats();
        first.mul_add(weights.scales[0], second * weights.scales[1])
    } else {
        let quads = [a.0, b.0, c.0, d.0, e.0, f.0, g.0, h.0];
        Words(S::dot(quads, bytemuck::cast_ref(&input.quads), D::LARGEST)).to_floats() * weights.scales[0]
    };
    let sum = match weights.offsets {
        None => sum,
        Some([first, second]) if D::HALVES => {
            sum + first.mul_add(Floats::splat(input.half_totals[0]), second * input.half_totals[1])
        }
        Some([offset, _]) => offset.mul_add(Floats::splat(input.total), sum),
    };
    product.mul_add(Floats::splat(input.scale), sum).store(sums);
}

/// `height` is a constant that divides `S::LANES / 2`. Registers that rows leave free take turns along the columns.
///
/// # Safety
/// Every row must reach the panel's last column.
#[inline(always)]
unsafe fn accumulate_rows<S: Simd>(panel: &[Line], input: Strided, sums: &mut [Line], height: usize) {
    let (parts, turns) = (ROWS / S::LANES, S::LANES / 2 / height);
    let mut starts = [input.values.as_ptr(); 8];
    for (start, &row) in starts.iter_mut().zip(&input.rows[..height]) {
        *start = start.wrapping_add((row as usize).wrapping_mul(input.row_stride));
    }
    let mut registers = [Floats::<S>::splat(0.0); 8];
    let mut offset = 0usize;
    macro_rules! add_column {
        ($line:expr, $rotate:expr) => {{
            for i in 0..height {
                // SAFETY: the caller's promise.
                let value = Floats::splat(unsafe { *starts[i].wrapping_add(offset) });
                for part in 0..parts {
                    let register = &mut registers[($rotate * height + i) * parts + part];
                    *register = Floats::load(&$line.0[part * S::LANES..]).mul_add(value, *register);
                }
            }
            offset = offset.wrapping_add(input.column_stride);
        }};
    }
    let rounds = panel.chunks_exact(turns);
    let rest = rounds.remainder();
    for lines in rounds {
        for rotate in 0..turns {
            add_column!(lines[rotate], rotate);
        }
    }
    for line in rest {
        add_column!(line, 0);
    }
    for (i, sums) in sums[..height].iter_mut().enumerate() {
        for part in 0..parts {
            let lanes = &mut sums.0[part * S::LANES..];
            let mut sum = Floats::load(lanes);
            for rotate in 0..turns {
                sum = sum + registers[(rotate * height + i) * parts + part];
            }
            sum.store(lanes);
        }
    }
}
