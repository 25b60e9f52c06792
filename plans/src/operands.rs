//! The buffers that an operation names. Their sizes, the steps' accesses and the start-up checks all derive from this.

use crate::op::{KvFormat, Matrix, Op, Projection, Residual, Shape, Update};
use crate::{BufferId, Mode};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operand<Buffer = BufferId> {
    pub name: &'static str,
    pub buffer: Buffer,
    pub mode: Mode,
    pub element: Element,
    pub size: Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F16,
    U32,
    /// f32, to which operations add.
    Residual,
    /// u32 indices of the experts or the blocks that a row has chosen.
    Choice,
    /// A head's key or value.
    KvRow {
        format: KvFormat,
        width: u32,
    },
    /// One head's pending updates, as [`crate::op::DeltaNet::pending`] lays them out.
    Pending {
        words: u32,
    },
    /// A [`crate::abi::TopK`].
    TopK,
    /// Blocks of a [`crate::WeightType`].
    Blocks,
}

/// Numbers are bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Fixed(u64),
    /// For each row of the run.
    PerRow(u32),
    /// State. That of sequence `s` starts `s` times this far into the buffer.
    PerSequence(u64),
    /// For each `span` positions of the KV pool, by cache index.
    PerSpan {
        bytes: u32,
        span: u32,
    },
    /// Repacked, by a layout that the kernels know.
    Matrix(Shape),
    /// One blob after another, each of these matrices.
    Experts {
        count: u32,
        matrices: [Shape; 3],
    },
}

impl Op {
    /// The sizes in the operation must have been verified, or their products may wrap.
    pub fn operands(&self) -> Vec<Operand> {
        let by_value =
            |Operand { name, buffer: &mut buffer, mode, element, size }| Operand { name, buffer, mode, element, size };
        self.clone().operands_mut().into_iter().map(by_value).collect()
    }

    pub fn operands_mut(&mut self) -> Vec<Operand<&mut BufferId>> {
        let mut list = List(Vec::new());
        with_op!(self, |op| op.list(&mut list));
        list.0
    }
}

/// Implementations destructure without `..`, so that a new field breaks the build until it is listed or passed over.
pub(crate) trait Operands {
    fn list<'a>(&'a mut self, list: &mut List<'a>);
}

/// Lengths count elements.
pub(crate) struct List<'a>(Vec<Operand<&'a mut BufferId>>);

impl<'a> List<'a> {
    pub fn push(&mut self, name: &'static str, buffer: &'a mut BufferId, mode: Mode, element: Element, size: Size) {
        self.0.push(Operand { name, buffer, mode, element, size });
    }

    /// A row of f16, or of an element of four bytes, for each of the run's rows.
    pub fn rows(&mut self, name: &'static str, buffer: &'a mut BufferId, mode: Mode, element: Element, length: u32) {
        self.push(name, buffer, mode, element, Size::PerRow(length * if element == Element::F16 { 2 } else { 4 }));
    }

    pub fn input(&mut self, name: &'static str, buffer: &'a mut BufferId, element: Element, length: u32) {
        self.rows(name, buffer, Mode::Read, element, length);
    }

    pub fn output(&mut self, name: &'static str, buffer: &'a mut BufferId, element: Element, length: u32) {
        self.rows(name, buffer, Mode::Write, element, length);
    }

    /// An f32 weight.
    pub fn vector(&mut self, name: &'static str, buffer: impl Into<Option<&'a mut BufferId>>, length: u32) {
        if let Some(buffer) = buffer.into() {
            self.push(name, buffer, Mode::Read, Element::F32, Size::Fixed(4 * u64::from(length)));
        }
    }

    pub fn state(&mut self, name: &'static str, buffer: &'a mut BufferId, element: Element, words: u32) {
        self.push(name, buffer, Mode::Update, element, Size::PerSequence(4 * u64::from(words)));
    }

    pub fn history(&mut self, buffer: &'a mut BufferId) {
        self.push("history", buffer, Mode::Read, Element::U32, Size::PerSpan { bytes: 4, span: 1 });
    }

    pub fn matrix(&mut self, name: &'static str, Matrix { buffer, shape }: &'a mut Matrix) {
        self.push(name, buffer, Mode::Read, Element::Blocks, Size::Matrix(*shape));
    }

    pub fn projection(&mut self, Projection { matrix, output }: &'a mut Projection) {
        let rows = matrix.shape.rows;
        self.matrix("matrix", matrix);
        self.output("projection", output, Element::F32, rows);
    }

    pub fn residual(&mut self, Residual { buffer, streams, width }: &'a mut Residual, mode: Mode) {
        self.rows("residual", buffer, mode, Element::Residual, *streams * *width);
    }

    pub fn update(&mut self, Update { residual, weights, scale: _ }: &'a mut Update) {
        let streams = residual.streams;
        self.residual(residual, Mode::Update);
        weights.iter_mut().for_each(|weights| self.input("stream weights", weights, Element::F32, streams));
    }
}
