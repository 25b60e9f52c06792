//! Compares what a device left in a buffer with what the reference left there.

use super::coding::Coding;
use rayon::prelude::*;
use std::ops::Range;

/// A row with fewer values can be near zero by chance. Such rows are gates, where the absolute error is what counts.
const NARROW_ROW: usize = 32;
/// An update smaller than this share of the residual is lost in the rounding of the sum.
const SMALLEST_UPDATE: f64 = 1e-4;
/// A start compares tens of millions of values. Threads take them in pieces that stay in the cache.
const PIECE_BYTES: usize = 8 << 10;

/// One buffer after one operation, as rows that are judged one by one, so that good rows cannot hide a bad one.
pub struct Sample<'a> {
    pub coding: Coding,
    pub rows: usize,
    pub found: &'a [u8],
    pub expected: &'a [u8],
    pub before: &'a [u8],
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deviation {
    /// The worst row's relative RMS error. Infinite if a value is not finite or an integer differs.
    pub error: f64,
    /// That of each row whose values were compared.
    pub row_errors: Vec<f64>,
    pub rows: usize,
    pub width: usize,
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub bad_rows: usize,
    pub bad_values: usize,
    /// Where the first value that differs is, and the values from there on.
    pub row: usize,
    pub column: usize,
    pub found: Vec<f64>,
    pub expected: Vec<f64>,
}

impl Deviation {
    fn note(&mut self, row: usize, columns: &[usize], found: &[f64], expected: &[f64]) {
        let column = columns.first().copied().unwrap_or(0);
        let excerpt = |values: &[f64]| values.iter().skip(column).take(6).copied().collect();
        let first =
            || Failure { bad_rows: 0, bad_values: 0, row, column, found: excerpt(found), expected: excerpt(expected) };
        let failure = self.failure.get_or_insert_with(first);
        failure.bad_rows += 1;
        failure.bad_values += columns.len();
    }
}

/// Some of a sample's values.
struct Values {
    coding: Coding,
    found: Vec<f64>,
    expected: Vec<f64>,
    /// Empty unless they are sums.
    before: Vec<f64>,
}

impl Values {
    fn power(&self, index: usize) -> f64 {
        let expected = self.expected[index];
        match self.before.get(index) {
            _ if self.coding.is_exact(index) || !expected.is_finite() => 0.0,
            Some(before) => (expected - before).powi(2) + (SMALLEST_UPDATE * before).powi(2),
            None => expected.powi(2),
        }
    }

    fn squared_error(&self, index: usize) -> f64 {
        match (self.found[index], self.expected[index]) {
            (found, expected) if found == expected || (found.is_nan() && expected.is_nan()) => 0.0,
            (found, expected) if (found - expected).is_finite() && !self.coding.is_exact(index) => {
                (found - expected).powi(2)
            }
            _ => f64::INFINITY,
        }
    }
}

/// Over some values.
#[derive(Clone, Copy, Default)]
struct Totals {
    count: usize,
    power: f64,
    squared_error: f64,
}

impl Totals {
    fn add(self, Self { count, power, squared_error }: Self) -> Self {
        Self { count: self.count + count, power: self.power + power, squared_error: self.squared_error + squared_error }
    }
}

impl Sample<'_> {
    fn decode(&self, bytes: Range<usize>) -> Values {
        let (coding, decode) = (self.coding, |all: &[u8]| self.coding.decode(&all[bytes.clone()]));
        let before = if coding == Coding::Sum { decode(self.before) } else { Vec::new() };
        Values { coding, found: decode(self.found), expected: decode(self.expected), before }
    }

    fn row(&self, row: usize) -> Range<usize> {
        let bytes = self.expected.len() / self.rows / self.coding.record_bytes() * self.coding.record_bytes();
        row * bytes..(row + 1) * bytes
    }

    /// Of whole records.
    fn pieces(&self, bytes: Range<usize>) -> impl IndexedParallelIterator<Item = Range<usize>> {
        let (size, end) = (PIECE_BYTES.next_multiple_of(self.coding.record_bytes()), bytes.end);
        bytes.into_par_iter().step_by(size).map(move |start| start..end.min(start + size))
    }

    fn totals(&self, row: usize) -> Totals {
        let of_piece = |bytes| {
            let values = self.decode(bytes);
            let one =
                |index| Totals { count: 1, power: values.power(index), squared_error: values.squared_error(index) };
            (0..values.expected.len()).map(one).fold(Totals::default(), Totals::add)
        };
        // Added in order, so that a verdict does not depend on the threads.
        self.pieces(self.row(row)).map(of_piece).collect::<Vec<_>>().into_iter().fold(Totals::default(), Totals::add)
    }

    /// Leaves out the rows in `skipped`.
    pub fn compare_values(&self, tolerance: f64, skipped: &[usize]) -> Deviation {
        let totals: Vec<_> = (0..self.rows).into_par_iter().map(|row| self.totals(row)).collect();
        let width = totals.first().map_or(0, |row| row.count).max(1);
        let mut deviation = Deviation { rows: self.rows, width, ..Deviation::default() };
        let floor = if width < NARROW_ROW { width as f64 } else { f64::MIN_POSITIVE };
        let typical = (totals.iter().map(|row| row.power).sum::<f64>() / self.rows as f64).max(floor);
        for (row, totals) in totals.iter().enumerate().filter(|(row, _)| !skipped.contains(row)) {
            let power = totals.power.max(typical);
            let error = (totals.squared_error / power).sqrt();
            deviation.error = deviation.error.max(error);
            deviation.row_errors.push(error);
            if error > tolerance {
                let (values, limit) = (self.decode(self.row(row)), tolerance.powi(2) * power / width as f64);
                let columns: Vec<_> = (0..width).filter(|&column| values.squared_error(column) > limit).collect();
                deviation.note(row, &columns, &values.found, &values.expected);
            }
        }
        deviation
    }

    /// Also gives the rows whose sets differ as a near-tie would make them: in `slack` of their members, or in one.
    pub fn compare_choices(&self, slack: f64) -> (Deviation, Vec<usize>) {
        let Values { found, expected, .. } = self.decode(0..self.expected.len());
        let (width, mut tied) = ((expected.len() / self.rows.max(1)).max(1), Vec::new());
        let mut deviation = Deviation { rows: self.rows, width, ..Deviation::default() };
        for (row, (found, expected)) in found.chunks_exact(width).zip(expected.chunks_exact(width)).enumerate() {
            let absent = |from: &[f64], set: &[f64]| {
                let set: std::collections::HashSet<_> = set.iter().map(|&index| index as u32).collect();
                (0..width).filter(|&column| !set.contains(&(from[column] as u32))).collect::<Vec<_>>()
            };
            let (missing, extra) = (absent(expected, found), absent(found, expected));
            if missing.len() != extra.len() || missing.len() as f64 > (slack * width as f64).max(1.0) {
                deviation.error = f64::INFINITY;
                deviation.note(row, if missing.is_empty() { &extra } else { &missing }, found, expected);
            } else if !missing.is_empty() {
                tied.push(row);
            }
        }
        (deviation, tied)
    }

    /// The reference's first value that is not finite, as bad weights make them, and the largest magnitude of the others.
    pub fn expected_range(&self) -> (Option<usize>, f64) {
        let of_piece = |bytes: Range<usize>| {
            let values = self.coding.decode(&self.expected[bytes]);
            let mut floats = values.iter().enumerate().filter(|&(index, _)| !self.coding.is_exact(index));
            let finite = floats.clone().map(|(_, value)| value.abs()).filter(|value| value.is_finite());
            let largest = finite.fold(0.0, f64::max);
            (values.len(), floats.find(|(_, value)| !value.is_finite()).map(|(index, _)| index), largest)
        };
        let join = |(count, first, largest): (usize, Option<usize>, f64), later: (usize, Option<usize>, f64)| {
            (count + later.0, first.or(later.1.map(|index| count + index)), largest.max(later.2))
        };
        let (_, first, largest) = self.pieces(0..self.expected.len()).map(of_piece).reduce(Default::default, join);
        (first, largest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::{Pod, cast_slice};
    use half::f16;
    use strata_plan::abi::MAX_ROLLBACK;
    use strata_plan::op::KvFormat;

    fn sample<'a, T: Pod>(
        coding: Coding,
        rows: usize,
        found: &'a [T],
        expected: &'a [T],
        before: &'a [T],
    ) -> Sample<'a> {
        Sample { coding, rows, found: cast_slice(found), expected: cast_slice(expected), before: cast_slice(before) }
    }

    #[test]
    fn one_bad_row_among_many_is_found_with_its_first_element() {
        let expected: Vec<f32> = (0..64_000).map(|i| 1.0 + (i % 7) as f32).collect();
        let mut found: Vec<f32> = expected.iter().map(|value| value * 1.001).collect();
        assert_eq!(sample(Coding::F32, 1000, &found, &expected, &[]).compare_values(0.02, &[]).failure, None);
        found[64 * 900 + 5] += 2.0;
        let failure = sample(Coding::F32, 1000, &found, &expected, &[]).compare_values(0.02, &[]).failure.unwrap();
        assert_eq!((failure.row, failure.column, failure.bad_rows, failure.bad_values), (900, 5, 1, 1));
        assert_eq!(sample(Coding::F32, 1000, &found, &expected, &[]).compare_values(0.02, &[900]).failure, None);
        found[3] = f32::NAN;
        assert_eq!(sample(Coding::F32, 1000, &found, &expected, &[]).compare_values(0.02, &[900]).error, f64::INFINITY);
    }

    #[test]
    fn a_long_row_is_judged_whole_and_its_places_are_kept() {
        let mut expected = vec![1.0f32; 100_001];
        let mut found = expected.clone();
        (found[5], found[100_000]) = (4.0, 5.0);
        let deviation = sample(Coding::F32, 1, &found, &expected, &[]).compare_values(0.01, &[]);
        assert_eq!((deviation.width, deviation.error), (100_001, (25.0 / 100_001.0f64).sqrt()));
        assert_eq!(deviation.failure.map(|failure| (failure.column, failure.bad_values)), Some((5, 2)));
        (expected[60_000], expected[70_000], expected[90_000]) = (f32::NAN, -7.0, f32::INFINITY);
        assert_eq!(sample(Coding::F32, 1, &found, &expected, &[]).expected_range(), (Some(60_000), 7.0));
    }

    #[test]
    fn a_large_residual_does_not_hide_a_missing_update() {
        let (before, expected) = ([100.0f32; 64], [100.5f32; 64]);
        assert!(sample(Coding::F32, 1, &before, &expected, &before).compare_values(0.02, &[]).failure.is_none());
        assert!(sample(Coding::Sum, 1, &before, &expected, &before).compare_values(0.02, &[]).error > 0.99);
    }

    #[test]
    fn choices_may_swap_or_tie_but_not_differ_more_or_repeat() {
        let expected = [1u32, 2, 3, 4].repeat(4);
        let found = [2u32, 1, 3, 4, 1, 2, 3, 9, 1, 2, 8, 9, 1, 2, 3, 3];
        let (deviation, tied) = sample(Coding::Choices, 4, &found, &expected, &[]).compare_choices(0.02);
        let failure = deviation.failure.unwrap();
        assert_eq!((tied, failure.row, failure.column, failure.bad_rows), (vec![1], 2, 2, 2));
    }

    #[test]
    fn a_journal_has_an_exact_header_and_unused_entries() {
        let words = 4 + MAX_ROLLBACK as usize * 6;
        let mut expected = vec![1.0f32.to_bits(); words];
        expected[..2].copy_from_slice(&[262_000, 1]);
        let compare =
            |found: &[u32]| sample(Coding::Pending { words }, 1, found, &expected, &[]).compare_values(0.02, &[]);
        let mut found = expected.clone();
        found[7..].fill(f32::NAN.to_bits());
        assert_eq!(compare(&found).error, 0.0);
        found[0] += 1;
        assert_eq!(compare(&found).failure.unwrap().column, 0);
    }

    #[test]
    fn int8_rows_are_scaled_by_the_group() {
        let mut row = vec![0xFEu8; 64];
        row.extend([0.5, 4.0].into_iter().flat_map(|scale| f16::from_f32(scale).to_le_bytes()));
        row.resize(KvFormat::Int8.row_bytes(64) as usize, 0xFF);
        assert_eq!(Coding::Int8Rows { width: 64 }.decode(&row), [[-1.0; 32], [-8.0; 32]].concat());
    }
}
