//! Routed experts and the dense network.

use super::parts::*;
use crate::operands::{List, Operands};
use crate::{BufferId, Element, Mode, Size};
use Element::F16;

/// Adds the routed experts and the dense network to the residual. Each is `down (silu(gate input) * (up input))`.
#[derive(Clone, Debug, PartialEq)]
pub struct FeedForward {
    /// f16 `[T][width]`.
    pub input: BufferId,
    pub routed: Option<Routed>,
    pub dense: Option<Dense>,
    pub update: Update,
}

impl Operands for FeedForward {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { input, routed, dense, update } = self;
        list.input("input", input, F16, update.residual.width);
        if let Some(Routed { router, used, experts, gate, up, down, chosen }) = routed {
            let blobs = Size::Experts { count: router.shape.rows, matrices: [*gate, *up, *down] };
            list.matrix("router", router);
            list.push("experts", experts, Mode::Read, Element::Blocks, blobs);
            list.output("chosen experts", chosen, Element::Choice, *used);
        }
        if let Some(Dense { gate, up, down, output_gate }) = dense {
            list.matrix("gate", gate);
            list.matrix("up", up);
            list.matrix("down", down);
            output_gate.iter_mut().for_each(|matrix| list.matrix("output gate", matrix));
        }
        list.update(update);
    }
}

/// The `used` experts with the largest router outputs, the lower first among equals, weighted by their softmax.
#[derive(Clone, Debug, PartialEq)]
pub struct Routed {
    /// A row for each expert.
    pub router: Matrix,
    pub used: u32,
    /// One blob after another, each an expert's gate, up and down matrices.
    pub experts: BufferId,
    pub gate: Shape,
    pub up: Shape,
    pub down: Shape,
    /// Leaves u32 `[T][used]`, best first.
    pub chosen: BufferId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    /// One row, the sigmoid of whose product multiplies the network's result.
    pub output_gate: Option<Matrix>,
}
