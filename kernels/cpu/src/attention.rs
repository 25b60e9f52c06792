//! Attention: fills the cache and prepares the queries, then has blocks selected and attended to.

use super::attend::{self, Cache, Selected};
use super::parts::{rows_per_task, runs};
use super::rope::{Frequencies, Rotation};
use super::scratch::Scratch;
use super::vector::{self, row};
use super::{Fault, Operator, Run, indexer, kv_row, limits};
use strata_plan::op::Attention;

pub(super) struct Space<'a> {
    queries: &'a mut [f32],
    partials: &'a mut [f32],
    selection: Option<indexer::Space<'a>>,
}

impl<'a> Space<'a> {
    pub fn take(op: &Attention, tokens: usize, context: usize, scratch: &mut Scratch<'a>) -> Self {
        let heads = op.queries.as_ref().map_or(0, |queries| queries.heads as usize);
        let selection = op.indexer.as_ref().zip(op.queries.as_ref().and_then(|queries| queries.selection.as_ref()));
        Self {
            queries: scratch.take(tokens * heads * op.head_width as usize),
            partials: scratch.take(attend::partial_floats(op, heads, tokens)),
            selection: selection
                .map(|(indexer, selection)| indexer::Space::take(indexer, selection, tokens, context, scratch)),
        }
    }
}

impl Operator for Attention {
    fn check_limits(&self) -> Result<(), Fault> {
        let (width, block) = self.indexer.as_ref().map_or((0, 0), |indexer| (indexer.width, indexer.block));
        let selection = self.queries.as_ref().and_then(|queries| queries.selection.as_ref());
        limits::at_most("head width", self.head_width.max(width), limits::MAX_HEAD_WIDTH as u64)?;
        limits::counts(&[
            ("number of key heads", self.kv_heads),
            ("indexer's block", block),
            ("number of indexer heads", selection.map_or(0, |selection| selection.heads)),
        ])
    }

    fn take_space(&self, tokens: usize, end: usize, scratch: &mut Scratch) {
        Space::take(self, tokens, end, scratch);
    }

    fn mixes_rows(&self) -> bool {
        true
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        attention(self, run)
    }
}

fn attention(op: &Attention, mut run: Run) -> Result<(), Fault> {
    let end = run.position + run.tokens;
    let space = Space::take(op, run.tokens, end, &mut run.scratch);
    let frequencies = Frequencies::new(&op.rope, &run)?;
    let row_units = kv_row::units(op.format, op.head_width);
    let position_units = 2 * op.kv_heads as usize * row_units;
    let cache = run.buffers.write::<u16>(op.cache, end * position_units)?;
    prepare(op, &frequencies, &mut cache[run.position * position_units..], space.queries, &mut run)?;

    let mut selected = None;
    if let Some(indexer) = &op.indexer {
        let block_keys = indexer::add_block_keys(indexer, op.epsilon, &frequencies, &mut run)?;
        let selection = op.queries.as_ref().and_then(|queries| queries.selection.as_ref());
        if let Some((selection, mut space)) = selection.zip(space.selection) {
            space.prepare_queries(selection, op.epsilon, &frequencies, &mut run)?;
            let (block, kept) = (indexer.block as usize, selection.kept as usize);
            let blocks = space.select(selection, block_keys, &mut run)?;
            selected = (end / block > kept).then_some(Selected { blocks, block, kept });
        }
    }
    let Some(queries) = &op.queries else { return Ok(()) };
    let cache = Cache { units: cache, format: op.format, heads: op.kv_heads as usize, row_units };
    attend::attend(queries, space.queries, cache, selected, space.partials, run)
}

/// Stores the run's keys and values in `rows`, and leaves its queries normalised, rotated and scaled.
fn prepare(
    op: &Attention,
    frequencies: &Frequencies,
    rows: &mut [u16],
    prepared: &mut [f32],
    run: &mut Run,
) -> Result<(), Fault> {
    let (set, table, width, kv_heads) = (run.arithmetic.set, run.rows, op.head_width as usize, op.kv_heads as usize);
    let keys = run.buffers.read::<f32>(op.keys, run.tokens * kv_heads * width)?;
    let values = run.buffers.read::<f32>(op.values, keys.len())?;
    let key_norm = run.buffers.read_if::<f32>(op.key_norm, width)?;
    let (heads, stride, scale, queries, query_norm) = match &op.queries {
        Some(op) => {
            let (heads, stride) = (op.heads as usize, 1 + usize::from(op.gated));
            let input = run.buffers.read::<f32>(op.input, run.tokens * heads * stride * width)?;
            (heads, stride, op.scale, input, run.buffers.read_if::<f32>(op.norm_weight, width)?)
        }
        None => (0, 0, 0.0, &[][..], None),
    };
    let (row_units, tokens) = (kv_row::units(op.format, op.head_width), rows_per_task(2 * (heads + kv_heads) * width));
    let parts = (runs(rows, tokens * kv_heads * 2 * row_units), runs(prepared, tokens * heads * width));
    run.pool.for_each(parts, |mut task, (rows, prepared)| {
        let (mut rotation, key) = (Rotation::new(frequencies, &mut task.local), task.local.take(width));
        let mut prepared = prepared.chunks_mut(width);
        for (rows, token) in rows.chunks_mut(kv_heads * 2 * row_units).zip(task.index * tokens..) {
            rotation.go_to(table[token].rope);
            let place = |head: &[f32], norm_weight: Option<&[f32]>, out: &mut [f32]| {
                match norm_weight {
                    Some(norm_weight) => vector::normalise(set, head, norm_weight, op.epsilon, out),
                    None => out.copy_from_slice(head),
                }
                rotation.rotate(out);
                kv_row::hadamard(op.format, out);
            };
            for (pair, index) in rows.chunks_mut(2 * row_units).zip(token * kv_heads..) {
                place(row(keys, width, index), key_norm, key);
                kv_row::encode(set, op.format, key, &mut pair[..row_units]);
                kv_row::encode(set, op.format, row(values, width, index), &mut pair[row_units..]);
            }
            for (index, out) in (token * heads..(token + 1) * heads).zip(&mut prepared) {
                place(row(queries, width, index * stride), query_norm, out);
                vector::scale(out, scale);
            }
        }
    });
    Ok(())
}
