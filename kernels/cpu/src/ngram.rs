//! Hashed n-gram embeddings: their look-up, and their way into the residual.

use super::parts::{Bands, grid, rows_per_task, runs};
use super::ring::Ring;
use super::scratch::Scratch;
use super::vector::{self, row};
use super::{Fault, Operator, Run, limits};
use crate::simd::vectorised;
use std::ops::Range;
use strata_plan::abi::{IMAGE_ROW, MAX_ROWS};
use strata_plan::op::{NgramAdd, NgramGather, NgramHead};
use strata_quant::decode_gguf;

/// Values that are decoded or convolved at a time; whole blocks of every type.
const PIECE: usize = 2048;

/// The head's row for the last of `tokens`.
fn table_row(op: &NgramGather, head: &NgramHead, tokens: &[u32]) -> u64 {
    let (mut hash, mut hidden) = (0, false);
    for (back, multiplier) in op.multipliers[..head.order as usize].iter().enumerate() {
        let token = tokens.iter().nth_back(back).filter(|_| !hidden).map_or(op.boundary, |&token| token & !IMAGE_ROW);
        hidden = back > 0 && token == op.boundary;
        hash ^= u64::from(token).wrapping_mul(*multiplier);
    }
    head.offset + hash % head.size
}

/// The addresses of the rows that some of `tokens` read, in a table that starts at address `table`.
pub fn table_rows(
    op: &NgramGather,
    table: usize,
    tokens: &[u32],
    positions: Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    let row_bytes = op.format.row_bytes(op.row_width) as usize;
    let rows =
        positions.flat_map(move |position| op.heads.iter().map(move |head| table_row(op, head, &tokens[..=position])));
    rows.map(move |index| table + index as usize * row_bytes).map(move |start| start..start + row_bytes)
}

impl Operator for NgramGather {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::at_most("number of heads", self.heads.len() as u64, limits::MAX_COUNT)
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        gather(self, run)
    }
}

fn gather(op: &NgramGather, run: Run) -> Result<(), Fault> {
    let (set, width, heads) = (run.arithmetic.set, op.row_width as usize, op.heads.len());
    let (row_bytes, piece_bytes) = (op.format.row_bytes(op.row_width), op.format.row_bytes(PIECE as u32));
    let history = run.buffers.read::<u32>(op.history, run.position + run.tokens)?;
    let table = run.buffers.read::<u8>(op.table, op.rows.saturating_mul(row_bytes) as usize)?;
    // A mapped shard gives no alignment.
    let scale = run.buffers.read_if::<u8>(op.table_scale, 4)?.map(bytemuck::pod_read_unaligned::<f32>);
    let output = run.buffers.write::<u16>(op.output, run.tokens * heads * width)?;

    // A decode step is one task, which the caller runs by itself.
    let tokens = MAX_ROWS as usize;
    run.pool.for_each(runs(output, tokens * heads * width), |mut task, output| {
        let floats = task.local.take::<f32>(PIECE);
        let first = run.position + task.index * tokens;
        let positions = first..first + output.len() / (heads * width);
        // The table is seldom all in RAM.
        strata_system::read_scattered(table_rows(op, table.as_ptr().addr(), history, positions.clone()), || {
            for (output, position) in output.chunks_mut(heads * width).zip(positions) {
                let stored = |head| row(table, row_bytes as usize, table_row(op, head, &history[..=position]) as usize);
                op.heads.iter().for_each(|head| prefetch(set, stored(head)));
                for (head, output) in op.heads.iter().zip(output.chunks_mut(width)) {
                    for (blocks, output) in stored(head).chunks(piece_bytes as usize).zip(output.chunks_mut(PIECE)) {
                        let floats = &mut floats[..output.len()];
                        decode_gguf(op.format, blocks, floats);
                        scale.iter().for_each(|&scale| vector::scale(floats, scale));
                        vector::narrow(set, floats, output);
                    }
                }
            }
        });
    });
    Ok(())
}

vectorised! {
    fn prefetch<S>(bytes: &[u8]) {
        vector::prefetch_all::<S>(bytes);
    }
}

fn normalised_space<'a>(op: &NgramAdd, tokens: usize, scratch: &mut Scratch<'a>) -> &'a mut [f32] {
    scratch.take(tokens * op.residual.streams as usize * op.residual.width as usize)
}

impl Operator for NgramAdd {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.residual)?;
        limits::counts(&[("number of taps", self.taps), ("dilation", self.dilation)])
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        normalised_space(self, tokens, scratch);
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        add(self, run)
    }
}

fn add(op: &NgramAdd, mut run: Run) -> Result<(), Fault> {
    let (set, streams, width) = (run.arithmetic.set, op.residual.streams as usize, op.residual.width as usize);
    let channels = streams * width;
    let residual = run.buffers.write::<f32>(op.residual.buffer, run.tokens * channels)?;
    let keys = run.buffers.read::<f32>(op.keys, run.tokens * channels)?;
    let values = run.buffers.read::<f32>(op.value, run.tokens * width)?;
    let key_norm = run.buffers.read::<f32>(op.key_norm, channels)?;
    let query_norm = run.buffers.read::<f32>(op.query_norm, channels)?;
    let convolution_norm = run.buffers.read::<f32>(op.convolution_norm, channels)?;
    let convolution = run.buffers.read::<f32>(op.convolution, channels * op.taps as usize)?;
    let normalised = normalised_space(op, run.tokens, &mut run.scratch);

    let rows = rows_per_task(4 * width);
    run.pool.for_each(
        (runs(residual, rows * width), runs(normalised, rows * width)),
        |task, (residual, normalised)| {
            for ((x, out), index) in
                residual.chunks_mut(width).zip(normalised.chunks_mut(width)).zip(task.index * rows..)
            {
                let (stream, value) = (index % streams, row(values, width, index / streams));
                vector::normalise(set, row(keys, width, index), row(key_norm, width, stream), op.epsilon, out);
                out.iter_mut().zip(row(query_norm, width, stream)).for_each(|(key, norm_weight)| *key *= norm_weight);
                let score = vector::dot(set, out, x) * vector::inverse_rms(set, x, op.epsilon) / (width as f32).sqrt();
                let gate =
                    vector::sigmoid(if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(1e-6).sqrt() });
                vector::add_scaled(x, gate, value);
                let mean_square = gate * gate * vector::dot(set, value, value) / width as f32;
                let factor = gate / (mean_square + op.epsilon).sqrt();
                vector::scale_by(set, value, factor, row(convolution_norm, width, stream), out);
            }
        },
    );

    let ring = Ring::new(op.ring, op.ring_length(), channels, normalised, &run)?;
    run.pool.for_each(grid(residual, channels, Bands::Height(MAX_ROWS as usize), PIECE), |mut task, mut cell| {
        let convolved = task.local.take(cell.columns().len());
        for token in cell.rows() {
            ring.convolve(convolution, op.dilation as usize, token, cell.columns(), convolved);
            vector::silu(set, convolved);
            vector::add_scaled(cell.row(token), 1.0, convolved);
        }
    });
    ring.store();
    Ok(())
}
