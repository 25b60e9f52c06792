//! Hashed n-gram embeddings: their look-up, and their way into the residual.

use super::memory::guard;
use super::parts::{Bands, grid, rows_per_task, runs};
use super::ring::Ring;
use super::scratch::Scratch;
use super::vector::{self, row};
use super::{Fault, Run};
use crate::simd::vectorised;
use crate::weights::decode_gguf;
use strata_plan::abi::MAX_WINDOW;
use strata_plan::op::{NgramAdd, NgramGather, NgramHead};

/// Values that are decoded or convolved at a time; whole blocks of every type.
const PIECE: usize = 2048;

/// The head's row for the last of `tokens`.
fn table_row(op: &NgramGather, head: &NgramHead, tokens: &[u32]) -> u64 {
    let (mut hash, mut hidden) = (0, false);
    for (back, multiplier) in op.multipliers[..head.order as usize].iter().enumerate() {
        let token = tokens.iter().nth_back(back).filter(|_| !hidden).map_or(op.boundary, |&token| token);
        hidden = back > 0 && token == op.boundary;
        hash ^= u64::from(token).wrapping_mul(*multiplier);
    }
    head.offset + hash % head.size
}

pub(super) fn gather(op: &NgramGather, run: Run) -> Result<(), Fault> {
    op.heads.iter().try_for_each(|head| guard(op.table, head.offset.saturating_add(head.size - 1), op.rows))?;
    let (set, width, heads) = (run.arithmetic.set, op.row_width as usize, op.heads.len());
    let (row_bytes, piece_bytes) = (op.format.row_bytes(op.row_width), op.format.row_bytes(PIECE as u32));
    let history = run.buffers.read::<u32>(op.history, run.position + run.tokens)?;
    let table = run.buffers.read::<u8>(op.table, op.rows.saturating_mul(row_bytes) as usize)?;
    // A mapped shard gives no alignment.
    let scale = run.buffers.read_if::<u8>(op.table_scale, 4)?.map(bytemuck::pod_read_unaligned::<f32>);
    let output = run.buffers.write::<u16>(op.output, run.tokens * heads * width)?;

    // A window is one task, which the caller runs by itself.
    let tokens = MAX_WINDOW as usize;
    run.pool.for_each(runs(output, tokens * heads * width), |mut task, output| {
        let floats = task.local.take::<f32>(PIECE);
        for (output, position) in output.chunks_mut(heads * width).zip(run.position + task.index * tokens..) {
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
    Ok(())
}

vectorised! {
    fn prefetch<S>(bytes: &[u8]) {
        vector::prefetch_all::<S>(bytes);
    }
}

pub(super) fn normalised_space<'a>(op: &NgramAdd, tokens: usize, scratch: &mut Scratch<'a>) -> &'a mut [f32] {
    scratch.take(tokens * op.residual.streams as usize * op.residual.width as usize)
}

pub(super) fn add(op: &NgramAdd, mut run: Run) -> Result<(), Fault> {
    let (set, streams, width) = (run.arithmetic.set, op.residual.streams as usize, op.residual.width as usize);
    let channels = streams * width;
    let residual = run.buffers.write::<f32>(op.residual.buffer, run.tokens * channels)?;
    let keys = run.buffers.read::<f32>(op.keys, run.tokens * channels)?;
    let values = run.buffers.read::<f32>(op.value, run.tokens * width)?;
    let key_gain = run.buffers.read::<f32>(op.key_gain, channels)?;
    let query_gain = run.buffers.read::<f32>(op.query_gain, channels)?;
    let convolution_gain = run.buffers.read::<f32>(op.convolution_gain, channels)?;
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
                vector::normalise(set, row(keys, width, index), row(key_gain, width, stream), op.epsilon, out);
                out.iter_mut().zip(row(query_gain, width, stream)).for_each(|(key, gain)| *key *= gain);
                let score = vector::dot(set, out, x) * vector::inverse_rms(set, x, op.epsilon) / (width as f32).sqrt();
                let gate =
                    vector::sigmoid(if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(1e-6).sqrt() });
                vector::add_scaled(x, gate, value);
                let mean_square = gate * gate * vector::dot(set, value, value) / width as f32;
                let factor = gate / (mean_square + op.epsilon).sqrt();
                vector::scale_by(set, value, factor, row(convolution_gain, width, stream), out);
            }
        },
    );

    let ring = Ring::new(op.recent, op.recent_length(), channels, normalised, &run)?;
    run.pool.for_each(grid(residual, channels, Bands::Height(MAX_WINDOW as usize), PIECE), |mut task, mut cell| {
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
