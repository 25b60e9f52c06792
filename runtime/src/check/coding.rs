//! Reads the values out of any buffer that an operation writes, and makes up values for its inputs.

use half::f16;
use strata_plan::abi::{MAX_ROLLBACK, TOP_K, TopK};
use strata_plan::op::KvFormat;
use strata_plan::{Element, Mode, Operand};

/// How a buffer's bytes stand for values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coding {
    F32,
    /// An f32 residual. The error is relative to what the operation added, which the rest would hide.
    Sum,
    F16,
    U32,
    Int8Rows {
        width: usize,
    },
    Q4Rows {
        width: usize,
    },
    Pending {
        words: usize,
    },
    TopK,
    /// A set of indices for each token.
    Choices,
}

impl Coding {
    /// `None` for weights, which nothing writes.
    pub fn of(operand: &Operand) -> Option<Self> {
        Some(match operand.element {
            Element::Residual if operand.mode == Mode::Update => Self::Sum,
            Element::F32 | Element::Residual => Self::F32,
            Element::F16 | Element::KvRow { format: KvFormat::F16, .. } => Self::F16,
            Element::KvRow { format: KvFormat::Int8, width } => Self::Int8Rows { width: width as usize },
            Element::KvRow { format: KvFormat::Q4, width } => Self::Q4Rows { width: width as usize },
            Element::U32 => Self::U32,
            Element::Choice => Self::Choices,
            Element::Pending { words } => Self::Pending { words: words as usize },
            Element::TopK => Self::TopK,
            Element::Blocks => return None,
        })
    }

    /// The fewest bytes that can be decoded by themselves.
    pub fn record_bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 | Self::Sum | Self::U32 | Self::Choices => 4,
            Self::Int8Rows { width } => KvFormat::Int8.row_bytes(width as u32) as usize,
            Self::Q4Rows { width } => KvFormat::Q4.row_bytes(width as u32) as usize,
            Self::Pending { words } => 4 * words,
            Self::TopK => size_of::<TopK>(),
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
            Self::U32 | Self::Choices => words().map(f64::from).collect(),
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
            Self::Pending { words: length } => {
                let (all, entry) = (words().collect::<Vec<_>>(), (length - 4) / MAX_ROLLBACK as usize);
                let value = |head: &[u32], i: usize| match i.checked_sub(4) {
                    None if i < 2 => f64::from(head[i]),
                    Some(at) if at / entry < head[1] as usize && at % entry < entry - 3 => float(head[i]),
                    _ => 0.0,
                };
                all.chunks_exact(length).flat_map(|head| (0..length).map(move |i| value(head, i))).collect()
            }
            Self::TopK => {
                let value = |(i, word): (usize, u32)| match i % (size_of::<TopK>() / 4) {
                    at if at < TOP_K => f64::from(word),
                    at if at <= 2 * TOP_K => float(word),
                    _ => 0.0,
                };
                words().enumerate().map(value).collect()
            }
        }
    }

    /// Bytes for values between -2 and 2, the same for the same seed.
    pub fn random(self, length: usize, seed: &[u32]) -> Vec<u8> {
        let mut bytes = vec![0; length];
        blake3::Hasher::new().update(bytemuck::cast_slice(seed)).finalize_xof().fill(&mut bytes);
        let value = |byte: u8| (f32::from(byte) - 127.5) / 64.0;
        let mut scale_rows = |format: KvFormat, width: usize, bits: usize| {
            let scale = f16::from_f32(4.0 / (1 << bits) as f32).to_le_bytes();
            for row in bytes.chunks_exact_mut(format.row_bytes(width as u32) as usize) {
                row[width * bits / 8..].as_chunks_mut().0.fill(scale);
            }
        };
        match self {
            Self::Int8Rows { width } => scale_rows(KvFormat::Int8, width, 8),
            Self::Q4Rows { width } => scale_rows(KvFormat::Q4, width, 4),
            Self::F16 => {
                bytes.as_chunks_mut().0.iter_mut().for_each(|half| *half = f16::from_f32(value(half[0])).to_le_bytes())
            }
            _ => bytes.as_chunks_mut().0.iter_mut().for_each(|float| *float = value(float[0]).to_le_bytes()),
        }
        bytes
    }

    pub fn is_exact(self, index: usize) -> bool {
        match self {
            Self::Pending { words } => index % words < 2,
            Self::TopK => index % (size_of::<TopK>() / 4) < 2 * TOP_K,
            Self::U32 => true,
            _ => false,
        }
    }
}
