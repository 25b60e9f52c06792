//! Operations that make, normalise, pick or rank whole rows.

use super::parts::*;
use crate::abi;
use crate::operands::{List, Operands};
use crate::{BufferId, Element, Mode, Size};
use Element::{F16, F32};

/// Every stream becomes `scale` times the table's row for the token.
#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    pub history: BufferId,
    pub table: Matrix,
    pub scale: f32,
    /// f16 `[T][width]`: what takes the place of that, unscaled, in a row that is marked [`abi::IMAGE_ROW`].
    pub images: Option<BufferId>,
    pub output: Residual,
}

impl Operands for Embed {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { history, table, scale: _, images, output } = self;
        list.history(history);
        images.iter_mut().for_each(|images| list.input("image embeddings", images, F16, output.width));
        list.matrix("table", table);
        list.residual(output, Mode::Write);
    }
}

/// `output = rms(input; norm_weight)`, as f16 `[T][streams][width]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RmsNorm {
    pub input: Residual,
    pub norm_weight: BufferId,
    pub epsilon: f32,
    pub output: BufferId,
    /// The output is f32 instead, and so can stand for a residual.
    pub output_f32: bool,
}

impl Operands for RmsNorm {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, Self { input, norm_weight, epsilon: _, output, output_f32 }) = (self.input.channels(), self);
        list.residual(input, Mode::Read);
        list.vector("norm weight", norm_weight, channels);
        list.output("output", output, if *output_f32 { F32 } else { F16 }, channels);
    }
}

/// Copies the rows that [`abi::Control`] names out of the `rows` that a chunk can leave in `input`.
#[derive(Clone, Debug, PartialEq)]
pub struct GatherRows {
    pub input: BufferId,
    pub rows: u32,
    pub output: Residual,
}

impl Operands for GatherRows {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { input, rows, output } = self;
        list.push("chunk", input, Mode::Read, F32, Size::Fixed(4 * u64::from(*rows) * u64::from(output.channels())));
        list.residual(output, Mode::Write);
    }
}

/// Leaves an [`abi::TopK`] for each row of f32 `[T][vocabulary]`.
#[derive(Clone, Debug, PartialEq)]
pub struct TopK {
    pub logits: BufferId,
    pub vocabulary: u32,
    pub output: BufferId,
}

impl Operands for TopK {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { logits, vocabulary, output } = self;
        list.input("logits", logits, F32, *vocabulary);
        list.push("top k", output, Mode::Write, Element::TopK, Size::PerRow(size_of::<abi::TopK>() as u32));
    }
}
