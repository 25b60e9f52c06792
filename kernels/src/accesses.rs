//! What each operation may read and write. Buffers get their sizes from these, and steps their declarations.

use crate::weights::layout::{expert_bytes, matrix_bytes};
use strata_plan::op::*;
use strata_plan::{Access, BufferId, Extent, Mode, abi};

/// One access for each buffer that `op` names, except the copies of a paged cache, which are no part of its result.
pub fn accesses(op: &Op) -> Vec<Access> {
    let mut list = List::default();
    match op {
        Op::Embed(op) => {
            list.history(op.history);
            list.matrix(op.table);
            list.residual(op.output, Mode::Write);
        }
        Op::Norm(op) => {
            list.normalised(op.input, op.gain);
            list.halves(op.output, Mode::Write, op.input.streams * op.input.width);
        }
        Op::Mix(op) => {
            list.normalised(op.input, op.gain);
            list.matrix(op.down);
            list.matrix(op.up);
            op.inject.iter().for_each(|product| list.product(product));
            list.halves(op.output, Mode::Write, op.input.width);
        }
        Op::Project(op) => {
            list.halves(op.input, Mode::Read, op.products.first().map_or(0, |first| first.matrix.shape.columns));
            op.products.iter().for_each(|product| list.product(product));
        }
        Op::ProjectAdd(op) => {
            list.halves(op.input, Mode::Read, op.matrix.shape.columns);
            list.matrix(op.matrix);
            list.update(op.update);
        }
        Op::DeltaNet(op) => list.delta_net(op),
        Op::Attention(op) => list.attention(op),
        Op::FeedForward(op) => list.feed_forward(op),
        Op::NgramGather(op) => {
            list.history(op.history);
            list.push(op.table, Mode::Read, Extent::fixed(op.rows * op.format.row_bytes(op.row_width)));
            list.vector(op.table_scale, 1);
            list.halves(op.output, Mode::Write, op.heads.len() as u32 * op.row_width);
        }
        Op::NgramAdd(op) => {
            let channels = op.residual.streams * op.residual.width;
            list.residual(op.residual, Mode::Update);
            list.words(op.keys, Mode::Read, channels);
            list.words(op.value, Mode::Read, op.residual.width);
            [op.key_gain, op.query_gain, op.convolution_gain].into_iter().for_each(|gain| list.vector(gain, channels));
            list.vector(op.convolution, channels * op.taps);
            list.state(op.recent, op.recent_length() * channels);
        }
        Op::Pick(op) => {
            let row_bytes = 4 * u64::from(op.output.streams * op.output.width);
            list.push(op.input, Mode::Read, Extent::fixed(u64::from(op.rows) * row_bytes));
            list.residual(op.output, Mode::Write);
        }
        Op::Shortlist(op) => {
            list.words(op.logits, Mode::Read, op.vocabulary);
            list.push(op.output, Mode::Write, Extent::per_token(size_of::<abi::Shortlist>() as u32));
        }
        Op::DraftInput(op) => {
            let channels = op.output.streams * op.output.width;
            list.history(op.history);
            list.matrix(op.table);
            list.vector(op.embedding_gain, op.output.width);
            list.vector(op.hidden_gain, channels);
            list.vector(op.recent, HIDDEN_RING_LENGTH * channels);
            op.hidden.iter().for_each(|&hidden| list.words(hidden, Mode::Read, channels));
            list.matrix(op.matrix);
            list.residual(op.output, Mode::Write);
        }
        Op::KeepHidden(op) => {
            list.residual(op.input, Mode::Read);
            list.state(op.recent, HIDDEN_RING_LENGTH * op.input.streams * op.input.width);
        }
    }
    list.0
}

#[derive(Default)]
struct List(Vec<Access>);

impl List {
    fn push(&mut self, buffer: BufferId, mode: Mode, extent: Extent) {
        self.0.push(Access { buffer, mode, offset: 0, extent });
    }

    fn words(&mut self, buffer: BufferId, mode: Mode, per_token: u32) {
        self.push(buffer, mode, Extent::per_token(4 * per_token));
    }

    fn halves(&mut self, buffer: BufferId, mode: Mode, per_token: u32) {
        self.push(buffer, mode, Extent::per_token(2 * per_token));
    }

    fn vector(&mut self, buffer: impl Into<Option<BufferId>>, length: u32) {
        if let Some(buffer) = buffer.into() {
            self.push(buffer, Mode::Read, Extent::fixed(4 * u64::from(length)));
        }
    }

    fn state(&mut self, buffer: BufferId, words: u32) {
        self.push(buffer, Mode::Update, Extent::fixed(4 * u64::from(words)));
    }

    fn history(&mut self, buffer: BufferId) {
        self.push(buffer, Mode::Read, Extent::per_span(4, 1));
    }

    fn matrix(&mut self, matrix: Matrix) {
        self.push(matrix.buffer, Mode::Read, Extent::fixed(matrix_bytes(matrix.shape)));
    }

    fn product(&mut self, product: &Product) {
        self.matrix(product.matrix);
        self.words(product.output, Mode::Write, product.matrix.shape.rows);
    }

    fn residual(&mut self, residual: Residual, mode: Mode) {
        self.words(residual.buffer, mode, residual.streams * residual.width);
    }

    fn normalised(&mut self, residual: Residual, gain: BufferId) {
        self.residual(residual, Mode::Read);
        self.vector(gain, residual.streams * residual.width);
    }

    fn update(&mut self, update: Update) {
        self.residual(update.residual, Mode::Update);
        update.weights.iter().for_each(|&weights| self.words(weights, Mode::Read, update.residual.streams));
    }

    fn delta_net(&mut self, op: &DeltaNet) {
        let values = op.value_heads * op.head_width;
        self.words(op.mixed, Mode::Read, op.channels());
        self.words(op.gate, Mode::Read, values);
        self.words(op.alpha, Mode::Read, op.value_heads);
        self.words(op.beta, Mode::Read, op.value_heads);
        self.vector(op.convolution, op.channels() * op.taps);
        self.vector(op.decay_rate, op.value_heads);
        self.vector(op.decay_bias, op.value_heads);
        self.vector(op.gain, op.head_width);
        self.state(op.recent, op.recent_length() * op.channels());
        self.state(op.state, values * op.head_width);
        self.state(op.journal, op.value_heads * op.journal_words());
        self.halves(op.output, Mode::Write, values);
    }

    fn attention(&mut self, op: &Attention) {
        self.words(op.keys, Mode::Read, op.kv_heads * op.head_width);
        self.words(op.values, Mode::Read, op.kv_heads * op.head_width);
        self.vector(op.key_gain, op.head_width);
        self.vector(op.rope.factors, op.rope.width / 2);
        self.push(op.cache, Mode::Update, Extent::per_span(op.record_bytes(), 1));
        if let Some(indexer) = &op.indexer {
            self.words(indexer.raw_keys, Mode::Read, indexer.width);
            self.vector(indexer.gain, indexer.width);
            self.state(indexer.recent, indexer.recent_length() * indexer.width);
            self.push(indexer.block_keys, Mode::Update, Extent::per_span(2 * indexer.width, indexer.block));
        }
        let Some(queries) = &op.queries else { return };
        let outputs = queries.heads * op.head_width;
        self.words(queries.input, Mode::Read, outputs * (1 + u32::from(queries.gated)));
        self.vector(queries.gain, op.head_width);
        self.halves(queries.output, Mode::Write, outputs);
        if let Some((selection, indexer)) = queries.selection.as_ref().zip(op.indexer.as_ref()) {
            self.words(selection.queries, Mode::Read, selection.heads * indexer.width);
            self.vector(selection.gain, indexer.width);
            self.words(selection.blocks, Mode::Write, selection.kept);
        }
    }

    fn feed_forward(&mut self, op: &FeedForward) {
        self.halves(op.input, Mode::Read, op.update.residual.width);
        if let Some(routed) = &op.routed {
            self.matrix(routed.router);
            let bytes = u64::from(routed.router.shape.rows) * expert_bytes(routed);
            self.push(routed.experts, Mode::Read, Extent::fixed(bytes));
            self.words(routed.chosen, Mode::Write, routed.used);
        }
        if let Some(dense) = &op.dense {
            [dense.gate, dense.up, dense.down].into_iter().chain(dense.output_gate).for_each(|m| self.matrix(m));
        }
        self.update(op.update);
    }
}
