//! Compares what a device left in a buffer with what the reference left there.

use half::f16;
use strata_plan::abi::{MAX_WINDOW, SHORTLIST_LENGTH, Shortlist};
use strata_plan::op::{KvFormat, Op};
use strata_plan::{Access, BufferId, Mode};

/// A row with fewer values can be near zero by chance. Such rows are gates, where the absolute error is what counts.
const NARROW_ROW: usize = 32;
/// An update smaller than this share of the residual is lost in the rounding of the sum.
const SMALLEST_UPDATE: f64 = 1e-4;

/// How a buffer's bytes stand for values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coding {
    F32,
    /// An f32 residual. The error is relative to what the operation added, which the rest would hide.
    Sum,
    F16,
    Int8Rows {
        width: usize,
    },
    Q4Rows {
        width: usize,
    },
    Journal {
        words: usize,
    },
    Shortlists,
    /// A set of indices for each token.
    Choices,
}

impl Coding {
    pub fn of(op: &Op, access: &Access) -> Self {
        let is = |buffer: BufferId| buffer == access.buffer;
        match op {
            Op::Norm(_) | Op::NgramGather(_) => Self::F16,
            Op::Mix(op) if is(op.output) => Self::F16,
            Op::DeltaNet(op) if is(op.output) => Self::F16,
            Op::DeltaNet(op) if is(op.journal) => Self::Journal { words: op.journal_words() as usize },
            Op::Attention(op) => {
                let selection = op.queries.as_ref().and_then(|queries| queries.selection.as_ref());
                match op.format {
                    KvFormat::Int8 if is(op.cache) => Self::Int8Rows { width: op.head_width as usize },
                    KvFormat::Q4 if is(op.cache) => Self::Q4Rows { width: op.head_width as usize },
                    _ if selection.is_some_and(|selection| is(selection.blocks)) => Self::Choices,
                    _ if op.indexer.as_ref().is_some_and(|indexer| is(indexer.recent)) => Self::F32,
                    _ => Self::F16,
                }
            }
            Op::FeedForward(op) if op.routed.as_ref().is_some_and(|routed| is(routed.chosen)) => Self::Choices,
            Op::Shortlist(_) => Self::Shortlists,
            _ if access.mode == Mode::Update && access.extent.per_token > 0 => Self::Sum,
            _ => Self::F32,
        }
    }

    /// Integers come out exactly, and unused parts as zeros.
    pub fn decode(self, bytes: &[u8]) -> Vec<f64> {
        let words = || bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let float = |word| f64::from(f32::from_bits(word));
        let half = |&bytes: &[u8; 2]| f16::from_le_bytes(bytes).to_f64();
        match self {
            Self::F32 | Self::Sum => words().map(float).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(half).collect(),
            Self::Choices => words().map(f64::from).collect(),
            Self::Int8Rows { width } => {
                let rows = bytes.chunks_exact(KvFormat::Int8.row_bytes(width as u32) as usize);
                let value = |row: &[u8], i: usize| f64::from(row[i] as i8) * half(&row[width..].as_chunks().0[i / 32]);
                rows.flat_map(|row| (0..width).map(move |i| value(row, i))).collect()
            }
            Self::Q4Rows { width } => {
                let rows = bytes.chunks_exact(KvFormat::Q4.row_bytes(width as u32) as usize);
                let value = |row: &[u8], i: usize| {
                    let nibble = u16::from_le_bytes(row.as_chunks().0[i / 8 * 2 + i % 2]) >> (i % 8 / 2 * 4) & 15;
                    (f64::from(nibble) - 8.0) * half(&row[width / 2..].as_chunks().0[i / 32])
                };
                rows.flat_map(|row| (0..width).map(move |i| value(row, i))).collect()
            }
            Self::Journal { words: length } => {
                let (all, entry) = (words().collect::<Vec<_>>(), (length - 4) / MAX_WINDOW as usize);
                let value = |head: &[u32], i: usize| match i.checked_sub(4) {
                    None if i < 2 => f64::from(head[i]),
                    Some(at) if at / entry < head[1] as usize && at % entry < entry - 3 => float(head[i]),
                    _ => 0.0,
                };
                all.chunks_exact(length).flat_map(|head| (0..length).map(move |i| value(head, i))).collect()
            }
            Self::Shortlists => {
                let value = |(i, word): (usize, u32)| match i % (size_of::<Shortlist>() / 4) {
                    at if at < SHORTLIST_LENGTH => f64::from(word),
                    at if at <= 2 * SHORTLIST_LENGTH => float(word),
                    _ => 0.0,
                };
                words().enumerate().map(value).collect()
            }
        }
    }

    fn is_exact(self, index: usize) -> bool {
        match self {
            Self::Journal { words } => index % words < 2,
            Self::Shortlists => index % (size_of::<Shortlist>() / 4) < 2 * SHORTLIST_LENGTH,
            _ => false,
        }
    }
}

/// One buffer after one operation, as rows that are judged one by one, so that good rows cannot hide a bad one.
pub struct Sample<'a> {
    pub coding: Coding,
    pub rows: usize,
    pub found: &'a [u8],
    pub expected: &'a [u8],
    pub before: &'a [u8],
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    /// The worst row's relative RMS error. Infinite if a value is not finite or an integer differs.
    pub error: f64,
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

impl Verdict {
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
    fn decode(&self) -> (Vec<f64>, Vec<f64>, Verdict) {
        let (found, expected) = (self.coding.decode(self.found), self.coding.decode(self.expected));
        let width = (expected.len() / self.rows.max(1)).max(1);
        (found, expected, Verdict { rows: self.rows, width, ..Verdict::default() })
    }

    /// Leaves out the rows in `skipped`.
    pub fn compare_values(&self, tolerance: f64, skipped: &[usize]) -> Verdict {
        let (found, expected, mut verdict) = self.decode();
        let width = verdict.width;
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
            verdict.error = verdict.error.max(error);
            if error > tolerance {
                let limit = tolerance.powi(2) * power / width as f64;
                let columns: Vec<_> = (0..width).filter(|&column| squared_error(column) > limit).collect();
                verdict.note(row, &columns, found, expected);
            }
        }
        verdict
    }

    /// Also gives the rows whose sets differ as a near-tie would make them: in `slack` of their members, or in one.
    pub fn compare_choices(&self, slack: f64) -> (Verdict, Vec<usize>) {
        let (found, expected, mut verdict) = self.decode();
        let (width, mut tied) = (verdict.width, Vec::new());
        for (row, (found, expected)) in found.chunks_exact(width).zip(expected.chunks_exact(width)).enumerate() {
            let absent = |from: &[f64], set: &[f64]| {
                let set: std::collections::HashSet<_> = set.iter().map(|&index| index as u32).collect();
                (0..width).filter(|&column| !set.contains(&(from[column] as u32))).collect::<Vec<_>>()
            };
            let (missing, extra) = (absent(expected, found), absent(found, expected));
            if missing.len() != extra.len() || missing.len() as f64 > (slack * width as f64).max(1.0) {
                verdict.error = f64::INFINITY;
                verdict.note(row, if missing.is_empty() { &extra } else { &missing }, found, expected);
            } else if !missing.is_empty() {
                tied.push(row);
            }
        }
        (verdict, tied)
    }

    /// Whether the reference made finite values into ones that are not, as bad weights do.
    pub fn first_not_finite(&self) -> Option<usize> {
        let values = self.coding.decode(self.expected);
        (0..values.len()).find(|&index| !values[index].is_finite() && !self.coding.is_exact(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::{Pod, cast_slice};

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
        let (verdict, tied) = sample(Coding::Choices, 4, &found, &expected, &[]).compare_choices(0.02);
        let failure = verdict.failure.unwrap();
        assert_eq!((tied, failure.row, failure.column, failure.bad_rows), (vec![1], 2, 2, 2));
    }

    #[test]
    fn a_journal_has_an_exact_header_and_unused_entries() {
        let words = 4 + MAX_WINDOW as usize * 6;
        let mut expected = vec![1.0f32.to_bits(); words];
        expected[..2].copy_from_slice(&[262_000, 1]);
        let compare =
            |found: &[u32]| sample(Coding::Journal { words }, 1, found, &expected, &[]).compare_values(0.02, &[]);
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
