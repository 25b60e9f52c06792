//! What a draft block takes from the model's residual.

use super::parts::*;
use crate::abi::MAX_ROLLBACK;
use crate::operands::{List, Operands};
use crate::{BufferId, Element, Mode, Size};
use Element::{F16, F32};

/// Rows in the ring of residuals that a draft block reads.
pub const HIDDEN_RING_LENGTH: u32 = 1 + MAX_ROLLBACK;

/// The draft block's residual: stream `c` is `matrix` times `rms(embedding)` followed by `rms(h[c])`, where `h` is
/// the residual of the position before, and zero at position 0.
#[derive(Clone, Debug, PartialEq)]
pub struct DraftInput {
    pub history: BufferId,
    pub table: Matrix,
    /// As in [`super::Embed`].
    pub images: Option<BufferId>,
    pub epsilon: f32,
    /// `[width]` and `[streams][width]`.
    pub embedding_norm: BufferId,
    pub hidden_norm: BufferId,
    /// The ring that [`KeepHidden`] fills, which gives the first token's `h`.
    pub ring: BufferId,
    /// This run's final residual, which gives the other tokens' `h`. Absent in a program of one token.
    pub hidden: Option<BufferId>,
    pub matrix: Matrix,
    pub output: Residual,
}

impl Operands for DraftInput {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let Self { history, table, images, epsilon: _, embedding_norm, hidden_norm, ring, hidden, matrix, output } =
            self;
        let channels = output.channels();
        list.history(history);
        list.matrix("table", table);
        images.iter_mut().for_each(|images| list.input("image embeddings", images, F16, output.width));
        list.vector("embedding norm weight", embedding_norm, output.width);
        list.vector("hidden norm weight", hidden_norm, channels);
        list.push(
            "hidden ring",
            ring,
            Mode::Read,
            F32,
            Size::PerSequence(4 * u64::from(HIDDEN_RING_LENGTH * channels)),
        );
        hidden.iter_mut().for_each(|hidden| list.input("hidden", hidden, F32, channels));
        list.matrix("matrix", matrix);
        list.residual(output, Mode::Write);
    }
}

/// Stores the residual in a ring of [`HIDDEN_RING_LENGTH`] rows.
#[derive(Clone, Debug, PartialEq)]
pub struct KeepHidden {
    pub input: Residual,
    pub ring: BufferId,
}

impl Operands for KeepHidden {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, Self { input, ring }) = (self.input.channels(), self);
        list.residual(input, Mode::Read);
        list.state("hidden ring", ring, F32, HIDDEN_RING_LENGTH * channels);
    }
}
