//! The operations of an image encoder.
//!
//! A row is one token of an image, with the rope positions 0, its row and its column, so the last row gives the image's
//! size. A token is a square of `merge` by `merge` patches, which follow one another row by row.

use super::Rope;
use crate::op::Matrix;
use crate::operands::{List, Operands};
use crate::{BufferId, Element, Mode};

/// A matmul's input is filled up with zeros to this length.
pub fn padded(values: u32) -> u32 {
    values.next_multiple_of(32)
}

/// Each patch becomes `weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias`.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    /// In a row.
    pub patches: u32,
    pub width: u32,
    pub epsilon: f32,
    /// f32 `[T][patches][width]`.
    pub input: BufferId,
    pub weight: BufferId,
    pub bias: BufferId,
    /// f16 `[T][patches][stride]`, with zeros past the width.
    pub output: BufferId,
    pub stride: u32,
}

impl Operands for LayerNorm {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { patches, width, epsilon: _, input, weight, bias, output, stride } = self;
        list.input("input", input, Element::F32, *patches * *width);
        list.vector("weight", weight, *width);
        list.vector("bias", bias, *width);
        list.output("output", output, Element::F16, *patches * *stride);
    }
}

/// `matrix input + bias` for each patch, where `input` is f16 `[T][patches][columns]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Affine {
    pub patches: u32,
    pub input: BufferId,
    pub matrix: Matrix,
    pub bias: Option<BufferId>,
    pub epilogue: Epilogue,
    /// `[T][patches]` times [`Self::stride`] values.
    pub output: BufferId,
}

/// What becomes of a matmul's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// It is stored as f32.
    Store,
    /// It is added to an f32 residual.
    Add,
    /// It is stored as f16, and [`padded`].
    Narrow,
    /// The same, after `x (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// The same, after GELU's approximation by tanh.
    GeluTanh,
}

impl Epilogue {
    pub fn is_f32(self) -> bool {
        matches!(self, Self::Store | Self::Add)
    }
}

impl Affine {
    pub fn stride(&self) -> u32 {
        if self.epilogue.is_f32() { self.matrix.shape.rows } else { padded(self.matrix.shape.rows) }
    }
}

impl Operands for Affine {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (stride, shape, Self { patches, input, matrix, bias, epilogue, output }) =
            (self.stride(), self.matrix.shape, self);
        list.input("input", input, Element::F16, *patches * shape.columns);
        list.matrix("matrix", matrix);
        list.vector("bias", bias, shape.rows);
        let (mode, element) = match epilogue {
            Epilogue::Store => (Mode::Write, Element::F32),
            Epilogue::Add => (Mode::Update, Element::Residual),
            Epilogue::Narrow | Epilogue::Gelu | Epilogue::GeluTanh => (Mode::Write, Element::F16),
        };
        list.rows("output", output, mode, element, *patches * stride);
    }
}

/// Adds to each patch a learned embedding of its place. The table is a square that is stretched over the image, so that
/// corners meet corners, and is read bilinearly.
#[derive(Clone, Debug, PartialEq)]
pub struct PositionEmbedding {
    pub merge: u32,
    pub width: u32,
    pub side: u32,
    /// `[side][side][width]`.
    pub table: BufferId,
    /// f32 `[T][merge][merge][width]`.
    pub residual: BufferId,
}

impl Operands for PositionEmbedding {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { merge, width, side, table, residual } = self;
        list.vector("table", table, *side * *side * *width);
        list.rows("residual", residual, Mode::Update, Element::Residual, *merge * *merge * *width);
    }
}

/// Every patch of the run attends to every patch, with the scale `1 / sqrt(head_width)`.
#[derive(Clone, Debug, PartialEq)]
pub struct PatchAttention {
    pub merge: u32,
    pub heads: u32,
    pub head_width: u32,
    /// It follows a patch's own row and column, and has no factors. It may have no pairs.
    pub rope: Rope,
    /// f32 `[T][merge][merge][query, key, value][heads][head_width]`.
    pub qkv: BufferId,
    /// f16 `[T][merge][merge]` times the heads, [`padded`].
    pub output: BufferId,
}

impl Operands for PatchAttention {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { merge, heads, head_width, rope: _, qkv, output } = self;
        let (patches, width) = (*merge * *merge, *heads * *head_width);
        list.input("qkv", qkv, Element::F32, patches * 3 * width);
        list.output("output", output, Element::F16, patches * padded(width));
    }
}
