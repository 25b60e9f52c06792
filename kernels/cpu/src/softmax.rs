//! A panel's running softmax, in two forms: a query in each lane, or for few queries the lanes along the head.

use super::matmul::{IN_ORDER, Strided, accumulate};
use super::scratch::Scratch;
use super::vector::{exp, row};
use crate::simd::{Floats, Simd, Supported, vectorised};
use crate::tile::{Line, ROWS};
use bytemuck::{Pod, Zeroable};
use strata_plan::op::KvFormat;

/// The most positions that are added at a time.
pub(super) const SLAB: usize = 32;
/// A partial result is a head's unnormalised output, then its largest score and its sum of weights.
pub(super) const TRAILER: usize = 2;

pub(super) struct Query<'a> {
    pub values: &'a [f32],
    pub last_position: usize,
}

/// One head's keys or values at some positions.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    /// Each is stored in `units` from its start on.
    pub units: &'a [u16],
    pub starts: &'a [usize],
    /// Whoever reads a stored row also fetches one that starts here in `cache`.
    pub ahead: &'a [usize; SLAB],
    pub cache: &'a [u16],
    /// The rows decoded, for a [`Softmax`] that takes floats.
    pub floats: &'a [f32],
}

/// Takes the keys of some positions and then their values, again and again.
pub(super) trait Softmax<'a> {
    const TAKES_FLOATS: bool;

    fn new<'q>(queries: impl Iterator<Item = Query<'q>> + Clone, width: usize, local: &mut Scratch<'a>) -> Self;
    fn add_keys(&mut self, set: Supported, keys: &Rows, positions: &[usize]);
    fn add_values(&mut self, set: Supported, values: &Rows);
    /// Writes each query's partial result.
    fn finish(self, partials: &mut [f32]);
}

/// Needs nothing across lanes, and costs the same for one query as for 16.
pub(super) struct Wide<'a> {
    queries: &'a mut [Line],
    last_positions: [u32; ROWS],
    outputs: &'a mut [Line],
    largest: Line,
    total: Line,
    scores: &'a mut [Line],
}

impl<'a> Softmax<'a> for Wide<'a> {
    const TAKES_FLOATS: bool = true;

    fn new<'q>(given: impl Iterator<Item = Query<'q>> + Clone, width: usize, local: &mut Scratch<'a>) -> Self {
        let (lines, mut last_positions) = (local.take(2 * width), [0; ROWS]);
        lines.fill(Line::ZERO);
        let (queries, outputs) = lines.split_at_mut(width);
        for (lane, query) in given.enumerate() {
            last_positions[lane] = query.last_position as u32;
            queries.iter_mut().zip(query.values).for_each(|(line, &value)| line.0[lane] = value);
        }
        let (largest, scores) = (Line([f32::MIN; ROWS]), local.take(SLAB));
        Self { queries, last_positions, outputs, largest, total: Line::ZERO, scores }
    }

    fn add_keys(&mut self, set: Supported, keys: &Rows, positions: &[usize]) {
        let (rows, row_stride) = (&IN_ORDER[..positions.len()], self.queries.len());
        self.scores.fill(Line::ZERO);
        accumulate(set, self.queries, Strided { values: keys.floats, rows, row_stride, column_stride: 1 }, self.scores);
        weigh_wide(set, self, positions);
    }

    fn add_values(&mut self, set: Supported, values: &Rows) {
        let width = self.queries.len();
        let columns = Strided { values: values.floats, rows: &IN_ORDER[..width], row_stride: 1, column_stride: width };
        accumulate(set, &self.scores[..values.starts.len()], columns, self.outputs);
    }

    fn finish(self, partials: &mut [f32]) {
        for (lane, partial) in partials.chunks_mut(self.queries.len() + TRAILER).enumerate() {
            let lines = self.outputs.iter().chain([&self.largest, &self.total]);
            partial.iter_mut().zip(lines).for_each(|(value, line)| *value = line.0[lane]);
        }
    }
}

/// Takes queries in pairs, and reads a cache of halves in place.
pub(super) struct Narrow<'a> {
    /// For each pair of queries, each piece of the two.
    queries: &'a mut [[Piece; 2]],
    outputs: &'a mut [[Piece; 2]],
    states: &'a mut [[State; 2]],
    pieces: usize,
}

/// The columns in a cache line of halves.
const PIECE: usize = 32;
type Piece = [f32; PIECE];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct State {
    weights: [f32; SLAB],
    /// The sum of the weights, for each place in a slab.
    totals: [f32; SLAB],
    last_position: usize,
    largest: f32,
    /// What the output is still to be multiplied by.
    shrink: f32,
}

impl Narrow<'_> {
    pub fn suits(queries: usize, width: usize, format: KvFormat) -> bool {
        queries <= ROWS / 2 && width.is_multiple_of(PIECE) && format == KvFormat::F16
    }
}

impl<'a> Softmax<'a> for Narrow<'a> {
    const TAKES_FLOATS: bool = false;

    fn new<'q>(given: impl Iterator<Item = Query<'q>> + Clone, width: usize, local: &mut Scratch<'a>) -> Self {
        let (pairs, pieces) = (given.clone().count().div_ceil(2), width / PIECE);
        let (both, states) = (local.take::<[Piece; 2]>(2 * pairs * pieces), local.take::<[State; 2]>(pairs));
        both.fill(Zeroable::zeroed());
        states.fill([State { largest: f32::MIN, ..State::zeroed() }; 2]);
        let (queries, outputs) = both.split_at_mut(pairs * pieces);
        for (index, query) in given.enumerate() {
            states[index / 2][index % 2].last_position = query.last_position;
            for (pair, piece) in queries[index / 2 * pieces..].iter_mut().zip(query.values.as_chunks().0) {
                pair[index % 2] = *piece;
            }
        }
        Self { queries, outputs, states, pieces }
    }

    fn add_keys(&mut self, set: Supported, keys: &Rows, positions: &[usize]) {
        for (queries, states) in self.queries.chunks(self.pieces).zip(&mut *self.states) {
            weigh_narrow(set, states, queries, keys, positions);
        }
    }

    fn add_values(&mut self, set: Supported, values: &Rows) {
        for (outputs, states) in self.outputs.chunks_mut(self.pieces).zip(&*self.states) {
            add_weighted(set, states, values, outputs);
        }
    }

    fn finish(self, partials: &mut [f32]) {
        let partials = partials.chunks_mut(self.pieces * PIECE + TRAILER);
        for (index, (partial, state)) in partials.zip(self.states.as_flattened()).enumerate() {
            let (pieces, trailer) = partial.as_chunks_mut();
            let pairs = row(self.outputs, self.pieces, index / 2);
            pieces.iter_mut().zip(pairs).for_each(|(piece, pair)| *piece = pair[index % 2]);
            trailer.copy_from_slice(&[state.largest, state.totals.iter().sum()]);
        }
    }
}

impl Rows<'_> {
    #[inline(always)]
    fn halves<S: Simd>(&self, row: usize, piece: usize) -> &[u16] {
        S::prefetch(self.cache.as_ptr().wrapping_add(self.ahead[row]).wrapping_add(piece * PIECE).cast());
        &self.units[self.starts[row] + piece * PIECE..][..PIECE]
    }
}

impl State {
    /// Turns scores into weights, relative to the largest score so far.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, positions: &[usize]) {
        // Where any are masked, positions are consecutive.
        let seen = positions.len().saturating_sub(positions[positions.len() - 1].saturating_sub(self.last_position));
        self.weights[seen..].fill(f32::NEG_INFINITY);
        let mut most = Floats::<S>::splat(self.largest);
        for part in 0..SLAB / S::LANES {
            most = Floats::load(&self.weights[part * S::LANES..]).max(most);
        }
        let largest = S::largest(most.0);
        let shrink = exp(self.largest - largest);
        for (weight, total) in self.weights.iter_mut().zip(&mut self.totals) {
            *weight = exp(*weight - largest);
            *total = *total * shrink + *weight;
        }
        (self.largest, self.shrink) = (largest, shrink);
    }
}

vectorised! {
    fn weigh_narrow<S>(states: &mut [State; 2], queries: &[[Piece; 2]], keys: &Rows, positions: &[usize]) {
        let (keys, last) = (*keys, keys.starts.len() - 1);
        // Four keys at a time share the loads of the queries.
        for first in (0..SLAB).step_by(4).take(last / 4 + 1) {
            let mut sums = [[Floats::<S>::splat(0.0); 2]; 4];
            for (piece, [a, b]) in queries.iter().enumerate() {
                for (i, sums) in sums.iter_mut().enumerate() {
                    let key = keys.halves::<S>(last.min(first + i), piece);
                    for part in 0..PIECE / S::LANES {
                        let (at, key) = (part * S::LANES, Floats::load_halves(&key[part * S::LANES..]));
                        sums[0] = key.mul_add(Floats::load(&a[at..]), sums[0]);
                        sums[1] = key.mul_add(Floats::load(&b[at..]), sums[1]);
                    }
                }
            }
            for (i, [a, b]) in sums.into_iter().enumerate() {
                (states[0].weights[first + i], states[1].weights[first + i]) = (a.sum(), b.sum());
            }
        }
        for state in states {
            state.weigh::<S>(positions);
        }
    }

    fn add_weighted<S>(states: &[State; 2], values: &Rows, outputs: &mut [[Piece; 2]]) {
        let (values, parts) = (*values, PIECE / S::LANES);
        for (piece, outputs) in outputs.iter_mut().enumerate() {
            let mut sums = [[Floats::<S>::splat(0.0); 2]; PIECE / 4];
            for row in 0..values.starts.len().min(SLAB) {
                let halves = values.halves::<S>(row, piece);
                let [a, b] = [Floats::splat(states[0].weights[row]), Floats::splat(states[1].weights[row])];
                for (part, sums) in sums[..parts].iter_mut().enumerate() {
                    let value = Floats::load_halves(&halves[part * S::LANES..]);
                    *sums = [value.mul_add(a, sums[0]), value.mul_add(b, sums[1])];
                }
            }
            for (part, sums) in sums[..parts].iter().enumerate() {
                for query in 0..2 {
                    let lanes = &mut outputs[query][part * S::LANES..];
                    Floats::load(lanes).mul_add(Floats::splat(states[query].shrink), sums[query]).store(lanes);
                }
            }
        }
    }

    /// Turns scores into weights, relative to the largest score so far.
    fn weigh_wide<S>(softmax: &mut Wide, positions: &[usize]) {
        let (scores, last) = (&mut softmax.scores[..positions.len()], softmax.last_positions);
        let mut largest = softmax.largest.0;
        for (scores, &position) in scores.iter_mut().zip(positions) {
            // The first lane's token is the earliest.
            if position as u32 > last[0] {
                let masked = scores.0.iter_mut().zip(last).take_while(|(_, last)| position as u32 > *last);
                masked.for_each(|(score, _)| *score = f32::NEG_INFINITY);
            }
        }
        for part in 0..ROWS / S::LANES {
            let lanes = &mut largest[part * S::LANES..];
            let mut most = Floats::<S>::load(lanes);
            for scores in scores.iter() {
                most = Floats::load(&scores.0[part * S::LANES..]).max(most);
            }
            most.store(lanes);
        }
        let (mut shrink, mut total) = (softmax.largest.0, softmax.total.0);
        for lane in 0..ROWS {
            shrink[lane] = exp(shrink[lane] - largest[lane]);
            total[lane] *= shrink[lane];
        }
        for scores in scores {
            for lane in 0..ROWS {
                scores.0[lane] = exp(scores.0[lane] - largest[lane]);
                total[lane] += scores.0[lane];
            }
        }
        (softmax.largest.0, softmax.total.0) = (largest, total);
        for outputs in softmax.outputs.iter_mut() {
            for part in 0..ROWS / S::LANES {
                let lanes = &mut outputs.0[part * S::LANES..];
                (Floats::<S>::load(lanes) * Floats::load(&shrink[part * S::LANES..])).store(lanes);
            }
        }
    }
}
