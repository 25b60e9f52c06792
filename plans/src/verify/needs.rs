//! The least that each operation touches, worked out from its definition in [`crate::op`].
//!
//! A GPU kernel is checked against its declaration when it runs as `--checked`. A host step has no such build, so its
//! declaration is checked against this.

use super::{Scope, Verdict, buffer};
use crate::abi::{self, MAX_WINDOW};
use crate::op::*;
use crate::{Access, BufferId, Mode, Role};

/// Every buffer exists, and every size that an operation derives in 32 bits fits them.
pub(super) fn check_operation(scope: Scope, op: &Op) -> Verdict {
    for need in needs(op) {
        let buffer = buffer(scope.plan, need.buffer)?;
        let bytes = match need.size {
            Size::Weight(_) => {
                require!(matches!(buffer.role, Role::Weight(_)), Role, "{} is not a weight", buffer.name);
                continue;
            }
            Size::Fixed(bytes) | Size::PerToken(bytes) | Size::PerSpan(bytes, _) => bytes,
        };
        require!(
            bytes <= u32::MAX.into(),
            Wrap,
            "a record of {} has {bytes} bytes, more than 32 bits count",
            buffer.name
        );
    }
    Ok(())
}

pub(super) fn check_declared(scope: Scope, op: &Op, accesses: &[Access]) -> Verdict {
    for Need { buffer, mode, size } in needs(op) {
        let covers = |access: &Access| {
            let enough = match size {
                Size::Weight(bytes) | Size::Fixed(bytes) => access.extent.fixed >= bytes,
                Size::PerToken(bytes) => u64::from(access.extent.per_token) >= bytes,
                Size::PerSpan(bytes, span) => u64::from(access.extent.per_span) >= bytes && access.extent.span == span,
            };
            access.buffer == buffer
                && access.offset == 0
                && (access.mode == mode || access.mode == Mode::Update)
                && enough
        };
        let name = &scope.plan.buffers[buffer.index()].name;
        require!(accesses.iter().any(covers), Operation, "it does not declare its {mode:?} of {name}: {size:?} bytes");
    }
    Ok(())
}

struct Need {
    buffer: BufferId,
    mode: Mode,
    size: Size,
}

#[derive(Clone, Copy, Debug)]
enum Size {
    Weight(u64),
    Fixed(u64),
    PerToken(u64),
    PerSpan(u64, u32),
}

const HALF: u64 = 2;
const WORD: u64 = 4;

fn product(factors: &[u64]) -> u64 {
    factors.iter().copied().fold(1, u64::saturating_mul)
}

macro_rules! bytes {
    ($($factor:expr),+) => { product(&[$(u64::from($factor)),+]) };
}

/// Repacking is lossless, so a matrix is no smaller than in its GGUF file.
fn matrix_bytes(shape: Shape) -> u64 {
    bytes!(shape.rows, shape.format.row_bytes(shape.columns))
}

fn row_bytes(residual: Residual) -> u64 {
    bytes!(WORD, residual.streams, residual.width)
}

fn ring_length(history: u64) -> u64 {
    history + u64::from(MAX_WINDOW)
}

fn needs(op: &Op) -> Vec<Need> {
    let mut needs = Needs(Vec::new());
    match op {
        Op::Embed(op) => {
            needs.add(op.history, Mode::Read, Size::PerSpan(WORD, 1));
            needs.matrices([op.table]);
            needs.output(op.output.buffer, row_bytes(op.output));
        }
        Op::Norm(op) => {
            needs.input(op.input.buffer, row_bytes(op.input));
            needs.weights([op.gain], row_bytes(op.input));
            needs.output(op.output, bytes!(HALF, op.input.streams, op.input.width));
        }
        Op::Mix(op) => {
            needs.input(op.input.buffer, row_bytes(op.input));
            needs.weights([op.gain], row_bytes(op.input));
            needs.matrices([op.down, op.up]);
            needs.products(op.inject.as_slice());
            needs.output(op.output, bytes!(HALF, op.input.width));
        }
        Op::Project(op) => {
            needs.input(op.input, bytes!(HALF, op.products[0].matrix.shape.columns));
            needs.products(&op.products);
        }
        Op::ProjectAdd(op) => {
            needs.input(op.input, bytes!(HALF, op.matrix.shape.columns));
            needs.matrices([op.matrix]);
            needs.update(op.update);
        }
        Op::DeltaNet(op) => needs.delta_net(op),
        Op::Attention(op) => needs.attention(op),
        Op::FeedForward(op) => needs.feed_forward(op),
        Op::NgramGather(op) => {
            needs.add(op.history, Mode::Read, Size::PerSpan(WORD, 1));
            needs.weights([op.table], bytes!(op.rows, op.format.row_bytes(op.row_width)));
            needs.weights(op.table_scale, WORD);
            needs.output(op.output, bytes!(HALF, op.heads.len() as u64, op.row_width));
        }
        Op::NgramAdd(op) => {
            let row = row_bytes(op.residual);
            needs.add(op.residual.buffer, Mode::Update, Size::PerToken(row));
            needs.input(op.keys, row);
            needs.input(op.value, bytes!(WORD, op.residual.width));
            needs.weights([op.key_gain, op.query_gain, op.convolution_gain], row);
            needs.weights([op.convolution], bytes!(row, op.taps));
            needs.state(op.recent, bytes!(row, ring_length(bytes!(op.taps - 1, op.dilation))));
        }
        Op::Pick(op) => {
            needs.add(op.input, Mode::Read, Size::Fixed(bytes!(op.rows, row_bytes(op.output))));
            needs.output(op.output.buffer, row_bytes(op.output));
        }
        Op::Shortlist(op) => {
            needs.input(op.logits, bytes!(WORD, op.vocabulary));
            needs.output(op.output, size_of::<abi::Shortlist>() as u64);
        }
        Op::DraftInput(op) => {
            let row = row_bytes(op.output);
            needs.add(op.history, Mode::Read, Size::PerSpan(WORD, 1));
            needs.matrices([op.table, op.matrix]);
            needs.weights([op.embedding_gain], bytes!(WORD, op.output.width));
            needs.weights([op.hidden_gain], row);
            needs.add(op.recent, Mode::Read, Size::Fixed(bytes!(HIDDEN_RING_LENGTH, row)));
            op.hidden.iter().for_each(|&hidden| needs.input(hidden, row));
            needs.output(op.output.buffer, row);
        }
        Op::KeepHidden(op) => {
            needs.input(op.input.buffer, row_bytes(op.input));
            needs.state(op.recent, bytes!(HIDDEN_RING_LENGTH, row_bytes(op.input)));
        }
    }
    needs.0
}

struct Needs(Vec<Need>);

impl Needs {
    fn add(&mut self, buffer: BufferId, mode: Mode, size: Size) {
        self.0.push(Need { buffer, mode, size });
    }

    fn input(&mut self, buffer: BufferId, bytes: u64) {
        self.add(buffer, Mode::Read, Size::PerToken(bytes));
    }

    fn output(&mut self, buffer: BufferId, bytes: u64) {
        self.add(buffer, Mode::Write, Size::PerToken(bytes));
    }

    fn state(&mut self, buffer: BufferId, bytes: u64) {
        self.add(buffer, Mode::Update, Size::Fixed(bytes));
    }

    fn weights(&mut self, buffers: impl IntoIterator<Item = BufferId>, bytes: u64) {
        buffers.into_iter().for_each(|buffer| self.add(buffer, Mode::Read, Size::Weight(bytes)));
    }

    fn matrices(&mut self, matrices: impl IntoIterator<Item = Matrix>) {
        matrices.into_iter().for_each(|matrix| self.weights([matrix.buffer], matrix_bytes(matrix.shape)));
    }

    fn products(&mut self, products: &[Product]) {
        self.matrices(products.iter().map(|product| product.matrix));
        products.iter().for_each(|product| self.output(product.output, bytes!(WORD, product.matrix.shape.rows)));
    }

    fn update(&mut self, update: Update) {
        self.add(update.residual.buffer, Mode::Update, Size::PerToken(row_bytes(update.residual)));
        update.weights.iter().for_each(|&weights| self.input(weights, bytes!(WORD, update.residual.streams)));
    }

    fn delta_net(&mut self, op: &DeltaNet) {
        let mixed = bytes!(WORD, 2 * u64::from(op.key_heads) + u64::from(op.value_heads), op.head_width);
        let journal_words = 4 + u64::from(MAX_WINDOW) * (2 * u64::from(op.head_width) + 4);
        self.input(op.mixed, mixed);
        self.input(op.gate, bytes!(WORD, op.value_heads, op.head_width));
        self.input(op.alpha, bytes!(WORD, op.value_heads));
        self.input(op.beta, bytes!(WORD, op.value_heads));
        self.weights([op.convolution], bytes!(mixed, op.taps));
        self.weights([op.decay_rate, op.decay_bias], bytes!(WORD, op.value_heads));
        self.weights([op.gain], bytes!(WORD, op.head_width));
        self.state(op.recent, bytes!(mixed, ring_length(u64::from(op.taps - 1))));
        self.state(op.state, bytes!(WORD, op.value_heads, op.head_width, op.head_width));
        self.state(op.journal, bytes!(WORD, op.value_heads, journal_words));
        self.output(op.output, bytes!(HALF, op.value_heads, op.head_width));
    }

    fn attention(&mut self, op: &Attention) {
        let (head, width) = (bytes!(WORD, op.head_width), u64::from(op.head_width));
        let cached_row = match op.format {
            KvFormat::F16 => HALF * width,
            KvFormat::Int8 => (width + HALF * width / 32).next_multiple_of(16),
            KvFormat::Q4 => (width / 2 + HALF * width / 32).next_multiple_of(4),
        };
        self.input(op.keys, bytes!(op.kv_heads, head));
        self.input(op.values, bytes!(op.kv_heads, head));
        self.weights(op.key_gain, head);
        self.weights(op.rope.factors, bytes!(WORD, op.rope.width / 2));
        self.add(op.cache, Mode::Update, Size::PerSpan(bytes!(2u32, op.kv_heads, cached_row), 1));
        let indexer_head = op.indexer.as_ref().map_or(0, |indexer| bytes!(WORD, indexer.width));
        if let Some(indexer) = &op.indexer {
            self.input(indexer.raw_keys, indexer_head);
            self.weights([indexer.gain], indexer_head);
            self.state(indexer.recent, bytes!(indexer_head, ring_length(u64::from(indexer.block - 1))));
            self.add(indexer.block_keys, Mode::Update, Size::PerSpan(bytes!(HALF, indexer.width), indexer.block));
        }
        let Some(queries) = &op.queries else { return };
        self.input(queries.input, bytes!(queries.heads, 1 + u32::from(queries.gated), head));
        self.weights(queries.gain, head);
        self.output(queries.output, bytes!(HALF, queries.heads, width));
        if let Some(selection) = &queries.selection {
            self.input(selection.queries, bytes!(selection.heads, indexer_head));
            self.weights([selection.gain], indexer_head);
            self.output(selection.blocks, bytes!(WORD, selection.kept));
        }
    }

    fn feed_forward(&mut self, op: &FeedForward) {
        self.input(op.input, bytes!(HALF, op.update.residual.width));
        if let Some(routed) = &op.routed {
            self.matrices([routed.router]);
            self.weights([routed.experts], bytes!(routed.router.shape.rows, expert_bytes(routed)));
            self.output(routed.chosen, bytes!(WORD, routed.used));
        }
        if let Some(dense) = &op.dense {
            self.matrices([dense.gate, dense.up, dense.down].into_iter().chain(dense.output_gate));
        }
        self.update(op.update);
    }
}

pub(super) fn expert_bytes(routed: &Routed) -> u64 {
    [routed.gate, routed.up, routed.down].map(matrix_bytes).into_iter().fold(0, u64::saturating_add)
}
