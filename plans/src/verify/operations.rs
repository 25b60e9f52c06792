//! Each operation's rules: how its sizes agree, and the least that it touches.
//!
//! The latter is a second opinion on [`Op::operands`], from which the planner works. It follows the operation's
//! definition, in arithmetic that cannot wrap.

use super::Verdict;
use super::needs::{Extent, HALF, Needs, WORD, bytes, row_bytes};
use super::shapes::{channels, grouped, maps, positive, residual, takes};
use crate::Mode;
use crate::abi::{self, MAX_ROLLBACK};
use crate::op::*;

/// Whether the sizes within an operation agree with each other, and none that divides another is 0.
pub fn check_shapes(op: &Op) -> Verdict {
    with_op!(op, |op| op.check_shapes())
}

/// The operation's shapes must have been checked.
pub(super) fn needs(op: &Op) -> Needs {
    let mut needs = Needs::default();
    with_op!(op, |op| op.add_needs(&mut needs));
    needs
}

pub(super) trait Rules {
    fn check_shapes(&self) -> Verdict;
    fn add_needs(&self, needs: &mut Needs);
}

fn ring_length(history: u64) -> u64 {
    history + u64::from(MAX_ROLLBACK)
}

impl Rules for Embed {
    fn check_shapes(&self) -> Verdict {
        residual(self.output)?;
        takes("the embedding table", self.table.shape, self.output.width.into())
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.history(self.history);
        needs.matrices([self.table]);
        self.images.iter().for_each(|&images| needs.input(images, bytes!(HALF, self.output.width)));
        needs.output(self.output.buffer, row_bytes(self.output));
    }
}

impl Rules for RmsNorm {
    fn check_shapes(&self) -> Verdict {
        residual(self.input)
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.input(self.input.buffer, row_bytes(self.input));
        needs.weights([self.norm_weight], row_bytes(self.input));
        needs.output(self.output, bytes!(if self.output_f32 { WORD } else { HALF }, channels(self.input)));
    }
}

impl Rules for HyperConnection {
    fn check_shapes(&self) -> Verdict {
        let (all, streams) = (channels(self.input), self.input.streams.into());
        residual(self.input)?;
        takes("the down matrix", self.down.shape, all)?;
        maps("the up matrix", self.up.shape, self.down.shape.rows.into(), all)?;
        self.inject.iter().try_for_each(|inject| maps("the inject matrix", inject.matrix.shape, all, streams))
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.input(self.input.buffer, row_bytes(self.input));
        needs.weights([self.norm_weight], row_bytes(self.input));
        needs.matrices([self.down, self.up]);
        needs.projections(self.inject.as_slice());
        needs.output(self.output, bytes!(HALF, self.input.width));
    }
}

impl Rules for Linear {
    fn check_shapes(&self) -> Verdict {
        require!(!self.projections.is_empty(), Operation, "it has no projections");
        let columns = self.projections[0].matrix.shape.columns.into();
        self.projections.iter().try_for_each(|projection| takes("a matrix", projection.matrix.shape, columns))
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.input(self.input, bytes!(HALF, self.projections[0].matrix.shape.columns));
        needs.projections(&self.projections);
    }
}

impl Rules for LinearAdd {
    fn check_shapes(&self) -> Verdict {
        residual(self.update.residual)?;
        maps("the matrix", self.matrix.shape, self.matrix.shape.columns.into(), self.update.residual.width.into())
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.input(self.input, bytes!(HALF, self.matrix.shape.columns));
        needs.matrices([self.matrix]);
        needs.update(self.update);
    }
}

impl Rules for DeltaNet {
    fn check_shapes(&self) -> Verdict {
        positive(&[("head width", self.head_width), ("tap count", self.taps)])?;
        grouped("value heads", self.value_heads, self.key_heads)
    }

    fn add_needs(&self, needs: &mut Needs) {
        let (heads, width) = (u64::from(self.value_heads), u64::from(self.head_width));
        let qkv = bytes!(WORD, 2 * u64::from(self.key_heads) + heads, width);
        needs.input(self.qkv, qkv);
        needs.input(self.gate, bytes!(WORD, heads, width));
        needs.input(self.alpha, WORD * heads);
        needs.input(self.beta, WORD * heads);
        needs.weights([self.convolution], bytes!(qkv, self.taps));
        needs.weights([self.decay_rate, self.decay_bias], WORD * heads);
        needs.weights([self.norm_weight], WORD * width);
        needs.state(self.ring, bytes!(qkv, ring_length(u64::from(self.taps - 1))));
        needs.state(self.state, bytes!(WORD, heads, width, width));
        needs.state(self.pending, bytes!(WORD, heads, 4 + u64::from(MAX_ROLLBACK) * (2 * width + 4)));
        needs.output(self.output, bytes!(HALF, heads, width));
    }
}

impl Rules for Attention {
    fn check_shapes(&self) -> Verdict {
        positive(&[("count of key heads", self.kv_heads), ("head width", self.head_width)])?;
        let (width, rotated) = (self.head_width, 2 * self.rope.pairs.len() as u64);
        let in_groups = self.format == KvFormat::F16 || width % 32 == 0;
        require!(in_groups, Operation, "quantised keys come in 32s, and a head has {width}");
        let narrowest = self.indexer.as_ref().map_or(width, |indexer| indexer.width.min(width));
        require!(rotated <= narrowest.into(), Operation, "it rotates {rotated} components of {narrowest}");
        require!(self.rope.pairs.iter().all(|pair| pair.axis < 3), Operation, "a row has only three rope positions");
        if let Some(indexer) = &self.indexer {
            positive(&[("indexer width", indexer.width), ("block length", indexer.block)])?;
        }
        let Some(queries) = &self.queries else { return Ok(()) };
        grouped("query heads", queries.heads, self.kv_heads)?;
        let paired = queries.selection.is_some() == self.indexer.is_some();
        require!(paired, Operation, "a selection and an indexer need each other");
        queries.selection.iter().try_for_each(|selection| {
            positive(&[("count of indexer heads", selection.heads), ("count of kept blocks", selection.kept)])
        })
    }

    fn add_needs(&self, needs: &mut Needs) {
        let (head, width) = (bytes!(WORD, self.head_width), u64::from(self.head_width));
        let cached_row = match self.format {
            KvFormat::F16 => HALF * width,
            KvFormat::Int8 => (width + HALF * width / 32).next_multiple_of(16),
            KvFormat::Q4 => (width / 2 + HALF * width / 32).next_multiple_of(4),
        };
        needs.input(self.keys, bytes!(self.kv_heads, head));
        needs.input(self.values, bytes!(self.kv_heads, head));
        needs.weights(self.key_norm, head);
        needs.weights(self.rope.factors, WORD * self.rope.pairs.len() as u64);
        needs.add(self.cache, Mode::Update, Extent::PerSpan(bytes!(2u32, self.kv_heads, cached_row), 1));
        let indexer_head = self.indexer.as_ref().map_or(0, |indexer| bytes!(WORD, indexer.width));
        if let Some(indexer) = &self.indexer {
            let length = ring_length(u64::from(indexer.block - 1));
            needs.input(indexer.raw_keys, indexer_head);
            needs.weights([indexer.norm_weight], indexer_head);
            needs.state(indexer.ring, bytes!(indexer_head, length));
            indexer.rope_ring.iter().for_each(|&ring| needs.state(ring, 4 * WORD * length));
            needs.add(indexer.block_keys, Mode::Update, Extent::PerSpan(bytes!(HALF, indexer.width), indexer.block));
        }
        let Some(queries) = &self.queries else { return };
        needs.input(queries.input, bytes!(queries.heads, 1 + u32::from(queries.gated), head));
        needs.weights(queries.norm_weight, head);
        needs.output(queries.output, bytes!(HALF, queries.heads, width));
        if let Some(selection) = &queries.selection {
            needs.input(selection.queries, bytes!(selection.heads, indexer_head));
            needs.weights([selection.norm_weight], indexer_head);
            needs.output(selection.blocks, bytes!(WORD, selection.kept));
        }
    }
}

impl Rules for FeedForward {
    fn check_shapes(&self) -> Verdict {
        residual(self.update.residual)?;
        let width = self.update.residual.width.into();
        let network = |gate: Shape, up: Shape, down: Shape| {
            takes("the gate matrix", gate, width)?;
            maps("the up matrix", up, width, gate.rows.into())?;
            maps("the down matrix", down, gate.rows.into(), width)
        };
        require!(
            self.routed.is_some() || self.dense.is_some(),
            Operation,
            "it has neither experts nor a dense network"
        );
        if let Some(Routed { router, used, gate, up, down, .. }) = &self.routed {
            let experts = router.shape.rows;
            takes("the router", router.shape, width)?;
            require!((1..=experts).contains(used), Operation, "it uses {used} experts of {experts}");
            network(*gate, *up, *down)?;
        }
        let Some(dense) = &self.dense else { return Ok(()) };
        network(dense.gate.shape, dense.up.shape, dense.down.shape)?;
        dense.output_gate.iter().try_for_each(|gate| maps("the output gate", gate.shape, width, 1))
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.input(self.input, bytes!(HALF, self.update.residual.width));
        if let Some(routed) = &self.routed {
            needs.matrices([routed.router]);
            needs.weights([routed.experts], bytes!(routed.router.shape.rows, super::needs::expert_bytes(routed)));
            needs.output(routed.chosen, bytes!(WORD, routed.used));
        }
        if let Some(dense) = &self.dense {
            needs.matrices([dense.gate, dense.up, dense.down].into_iter().chain(dense.output_gate));
        }
        needs.update(self.update);
    }
}

impl Rules for NgramGather {
    fn check_shapes(&self) -> Verdict {
        let (width, block, orders, rows) = (self.row_width, self.format.block().0, self.multipliers.len(), self.rows);
        require!(width > 0 && width % block == 0, Operation, "its rows have {width} values, in blocks of {block}");
        require!(!self.heads.is_empty(), Operation, "it has no heads");
        for &NgramHead { order, offset, size } in &self.heads {
            let known = (1..=orders).contains(&(order as usize));
            require!(known, Operation, "a head has order {order}, with {orders} multipliers");
            let inside = size > 0 && offset.checked_add(size).is_some_and(|end| end <= rows);
            require!(inside, Operation, "a head reads {size} rows from row {offset}, and the table has {rows}");
        }
        Ok(())
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.history(self.history);
        needs.weights([self.table], bytes!(self.rows, self.format.row_bytes(self.row_width)));
        needs.weights(self.table_scale, WORD);
        needs.output(self.output, bytes!(HALF, self.heads.len() as u64, self.row_width));
    }
}

impl Rules for NgramAdd {
    fn check_shapes(&self) -> Verdict {
        residual(self.residual)?;
        positive(&[("tap count", self.taps), ("dilation", self.dilation)])
    }

    fn add_needs(&self, needs: &mut Needs) {
        let row = row_bytes(self.residual);
        needs.add(self.residual.buffer, Mode::Update, Extent::PerRow(row));
        needs.input(self.keys, row);
        needs.input(self.value, bytes!(WORD, self.residual.width));
        needs.weights([self.key_norm, self.query_norm, self.convolution_norm], row);
        needs.weights([self.convolution], bytes!(row, self.taps));
        needs.state(self.ring, bytes!(row, ring_length(bytes!(self.taps - 1, self.dilation))));
    }
}

impl Rules for GatherRows {
    fn check_shapes(&self) -> Verdict {
        residual(self.output)?;
        positive(&[("row count", self.rows)])
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.add(self.input, Mode::Read, Extent::Fixed(bytes!(self.rows, row_bytes(self.output))));
        needs.output(self.output.buffer, row_bytes(self.output));
    }
}

impl Rules for TopK {
    fn check_shapes(&self) -> Verdict {
        positive(&[("vocabulary", self.vocabulary)])
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.input(self.logits, bytes!(WORD, self.vocabulary));
        needs.output(self.output, size_of::<abi::TopK>() as u64);
    }
}

impl Rules for DraftInput {
    fn check_shapes(&self) -> Verdict {
        residual(self.output)?;
        let width = u64::from(self.output.width);
        takes("the embedding table", self.table.shape, width)?;
        maps("the matrix", self.matrix.shape, 2 * width, width)
    }

    fn add_needs(&self, needs: &mut Needs) {
        let row = row_bytes(self.output);
        needs.history(self.history);
        needs.matrices([self.table, self.matrix]);
        self.images.iter().for_each(|&images| needs.input(images, bytes!(HALF, self.output.width)));
        needs.weights([self.embedding_norm], bytes!(WORD, self.output.width));
        needs.weights([self.hidden_norm], row);
        needs.add(self.ring, Mode::Read, Extent::PerSequence(bytes!(ring_length(1), row)));
        self.hidden.iter().for_each(|&hidden| needs.input(hidden, row));
        needs.output(self.output.buffer, row);
    }
}

impl Rules for KeepHidden {
    fn check_shapes(&self) -> Verdict {
        residual(self.input)
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.input(self.input.buffer, row_bytes(self.input));
        needs.state(self.ring, bytes!(ring_length(1), row_bytes(self.input)));
    }
}
