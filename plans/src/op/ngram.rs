//! Hashed n-gram embeddings.

use super::parts::*;
use crate::abi::MAX_ROLLBACK;
use crate::operands::{List, Operands};
use crate::{BufferId, Element, Mode, Size, WeightType};
use Element::{F16, F32};

/// Looks up each token's hashed n-grams. Runs on the host in every plan.
///
/// Going back from the present token, a token counts as `boundary` if it is before the start or if a `boundary` lies
/// between the two. The hash of order `n` is the xor of the last `n` tokens, each times its multiplier.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramGather {
    pub history: BufferId,
    /// Rows as GGUF stores them, not repacked.
    pub table: BufferId,
    pub format: WeightType,
    pub rows: u64,
    pub row_width: u32,
    /// One f32 that multiplies every value.
    pub table_scale: Option<BufferId>,
    pub boundary: u32,
    /// The present token's first.
    pub multipliers: Vec<u64>,
    pub heads: Vec<NgramHead>,
    /// f16 `[T][heads][row_width]`.
    pub output: BufferId,
}

impl Operands for NgramGather {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { history, table, format, rows, row_width, table_scale, boundary: _, multipliers: _, heads, output } =
            self;
        list.history(history);
        list.push(
            "table",
            table,
            Mode::Read,
            Element::Blocks,
            Size::Fixed(rows.saturating_mul(format.row_bytes(*row_width))),
        );
        list.vector("table scale", table_scale, 1);
        list.output("output", output, F16, heads.len() as u32 * *row_width);
    }
}

/// Reads row `offset + hash(order) % size`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NgramHead {
    pub order: u32,
    pub offset: u64,
    pub size: u64,
}

/// Gates one value into every stream. With `s = <rms(keys[c]), rms(x[c])> / sqrt(width)` and
/// `v[c] = sigmoid(sign(s) sqrt(max(|s|, 1e-6))) value`, adds `v` and the silu of the convolution of `rms(v)` over time.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramAdd {
    pub residual: Residual,
    pub epsilon: f32,
    /// f32 `[T][streams][width]`.
    pub keys: BufferId,
    /// f32 `[T][width]`.
    pub value: BufferId,
    /// `[streams][width]` each.
    pub key_norm: BufferId,
    pub query_norm: BufferId,
    pub convolution_norm: BufferId,
    /// `[streams][width][taps]`; taps are `dilation` positions apart, and the last meets the present token.
    pub convolution: BufferId,
    pub taps: u32,
    pub dilation: u32,
    /// A ring of [`Self::ring_length`] f32 rows of `rms(v)`.
    pub ring: BufferId,
}

impl NgramAdd {
    pub fn ring_length(&self) -> u32 {
        (self.taps - 1) * self.dilation + MAX_ROLLBACK
    }
}

impl Operands for NgramAdd {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, width, ring_length) = (self.residual.channels(), self.residual.width, self.ring_length());
        let Self {
            residual,
            epsilon: _,
            keys,
            value,
            key_norm,
            query_norm,
            convolution_norm,
            convolution,
            taps,
            dilation: _,
            ring,
        } = self;
        list.residual(residual, Mode::Update);
        list.input("keys", keys, F32, channels);
        list.input("value", value, F32, width);
        list.vector("key norm weight", key_norm, channels);
        list.vector("query norm weight", query_norm, channels);
        list.vector("convolution norm weight", convolution_norm, channels);
        list.vector("convolution", convolution, channels * *taps);
        list.state("conv state", ring, F32, ring_length * channels);
    }
}
