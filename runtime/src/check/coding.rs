//! Reads the values out of any buffer that an operation writes.

use half::f16;
use strata_plan::abi::{MAX_WINDOW, SHORTLIST_LENGTH, Shortlist};
use strata_plan::op::{KvFormat, Op};
use strata_plan::{Access, BufferId, Mode};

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

    pub fn is_exact(self, index: usize) -> bool {
        match self {
            Self::Journal { words } => index % words < 2,
            Self::Shortlists => index % (size_of::<Shortlist>() / 4) < 2 * SHORTLIST_LENGTH,
            _ => false,
        }
    }
}
