//! Dense matmuls, and the hyper-connections that feed them.

use super::parts::*;
use crate::operands::{List, Operands};
use crate::{BufferId, Element, Mode};
use Element::F16;

/// A hyper-connection over `C` streams. With `z = rms(input; norm_weight)` and `a = sigmoid(up silu(down z / C))`,
/// `output` is the mean over the streams of `a * z`, as f16 `[T][width]`.
#[derive(Clone, Debug, PartialEq)]
pub struct HyperConnection {
    pub input: Residual,
    pub norm_weight: BufferId,
    pub epsilon: f32,
    pub down: Matrix,
    pub up: Matrix,
    /// Leaves `2 sigmoid(matrix z / C)`, the weights of the next [`Update`].
    pub inject: Option<Projection>,
    pub output: BufferId,
}

impl Operands for HyperConnection {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, width) = (self.input.channels(), self.input.width);
        let Self { input, norm_weight, epsilon: _, down, up, inject, output } = self;
        list.residual(input, Mode::Read);
        list.vector("norm weight", norm_weight, channels);
        list.matrix("down", down);
        list.matrix("up", up);
        inject.iter_mut().for_each(|inject| list.projection(inject));
        list.output("output", output, F16, width);
    }
}

/// Each output becomes `scale * matrix input`, where `input` is f16 `[T][columns]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub input: BufferId,
    pub projections: Vec<Projection>,
    pub scale: f32,
}

impl Operands for Linear {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { input, projections, scale: _ } = self;
        list.input("input", input, F16, projections.first().map_or(0, |first| first.matrix.shape.columns));
        projections.iter_mut().for_each(|projection| list.projection(projection));
    }
}

/// Adds `matrix input` to the residual, where `input` is f16 `[T][columns]`.
#[derive(Clone, Debug, PartialEq)]
pub struct LinearAdd {
    pub input: BufferId,
    pub matrix: Matrix,
    pub update: Update,
}

impl Operands for LinearAdd {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { input, matrix, update } = self;
        list.input("input", input, F16, matrix.shape.columns);
        list.matrix("matrix", matrix);
        list.update(update);
    }
}
