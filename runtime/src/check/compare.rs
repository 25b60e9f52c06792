//! Compares what a device left in a buffer with what the reference left there.

use super::coding::Coding;

/// A row with fewer values can be near zero by chance. Such rows are gates, where the absolute error is what counts.
const NARROW_ROW: usize = 32;
/// An update smaller than this share of the residual is lost in the rounding of the sum.
const SMALLEST_UPDATE: f64 = 1e-4;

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

impl Sample<'_> {
    fn decode(&self) -> (Vec<f64>, Vec<f64>, Deviation) {
        let (found, expected) = (self.coding.decode(self.found), self.coding.decode(self.expected));
        let width = (expected.len() / self.rows.max(1)).max(1);
        (found, expected, Deviation { rows: self.rows, width, ..Deviation::default() })
    }

    /// Leaves out the rows in `skipped`.
    pub fn compare_values(&self, tolerance: f64, skipped: &[usize]) -> Deviation {
        let (found, expected, mut deviation) = self.decode();
        let width = deviation.width;
        let before = if self.coding == Coding::Sum { self.coding.decode(self.before) } else { Vec::new() };
        let power = |index: usize| match before.get(index) {
            _ if self.coding.is_exact(index) || !expected[index].is_finite() => 0.0,
            Some(before) => (expected[index] - before).powi(2) + (SMALLEST_UPDATE * before).powi(2),
            None => expected[index].powi(2),
        };
        let powers: Vec<f64> =
            (0..expected.len() / width).map(|row| (row * width..(row + 1) * width).map(power).sum()).collect();
        let floor = if width < NARROW_ROW { width as f64 } else { f64::MIN_POSITIVE };
        let typical = (powers.iter().sum::<f64>() / powers.len() as f64).max(floor);
        for (row, (found, expected)) in found.chunks_exact(width).zip(expected.chunks_exact(width)).enumerate() {
            let squared_error = |column: usize| match (found[column], expected[column]) {
                (found, expected) if found == expected || (found.is_nan() && expected.is_nan()) => 0.0,
                (found, expected) if (found - expected).is_finite() && !self.coding.is_exact(row * width + column) => {
                    (found - expected).powi(2)
                }
                _ => f64::INFINITY,
            };
            if skipped.contains(&row) {
                continue;
            }
            let power = powers[row].max(typical);
            let error = ((0..width).map(squared_error).sum::<f64>() / power).sqrt();
            deviation.error = deviation.error.max(error);
            deviation.row_errors.push(error);
            if error > tolerance {
                let limit = tolerance.powi(2) * power / width as f64;
                let columns: Vec<_> = (0..width).filter(|&column| squared_error(column) > limit).collect();
                deviation.note(row, &columns, found, expected);
            }
        }
        deviation
    }

    /// Also gives the rows whose sets differ as a near-tie would make them: in `slack` of their members, or in one.
    pub fn compare_choices(&self, slack: f64) -> (Deviation, Vec<usize>) {
        let (found, expected, mut deviation) = self.decode();
        let (width, mut tied) = (deviation.width, Vec::new());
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
        let values = self.coding.decode(self.expected);
        let mut values = values.iter().enumerate().filter(|&(index, _)| !self.coding.is_exact(index));
        let largest =
            values.clone().map(|(_, value)| value.abs()).filter(|value| value.is_finite()).fold(0.0, f64::max);
        (values.find(|(_, value)| !value.is_finite()).map(|(index, _)| index), largest)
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
