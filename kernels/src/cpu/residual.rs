//! Operations that make, copy or normalise the residual.

use super::activations::Activations;
use super::memory::guard;
use super::parts::{rows_per_task, runs};
use super::project::multiply_all;
use super::ring::Ring;
use super::scratch::Scratch;
use super::vector::{self, row};
use super::{Fault, Run};
use crate::weights::tile::{ROWS, Repacked};
use strata_plan::BufferId;
use strata_plan::abi::Control;
use strata_plan::op::{DraftInput, Embed, HIDDEN_RING_LENGTH, KeepHidden, Matrix, Norm, Pick, Residual};

/// Values that are normalised at a time, so that rows of any width fit a thread's own space.
const PIECE: usize = 4096;

fn channels(residual: Residual) -> usize {
    residual.streams as usize * residual.width as usize
}

/// The run's tokens, each known to have a row in the table, and the table.
fn tokens_of<'a>(history: BufferId, table: Matrix, run: &Run<'a>) -> Result<(&'a [u32], Repacked<'a>), Fault> {
    let tokens = &run.buffers.read::<u32>(history, run.position + run.tokens)?[run.position..];
    tokens.iter().try_for_each(|&token| guard(table.buffer, token, table.shape.rows))?;
    Ok((tokens, run.buffers.matrix(table)?))
}

pub(super) fn embed(op: &Embed, run: Run) -> Result<(), Fault> {
    let (tokens, table) = tokens_of(op.history, op.table, &run)?;
    let (channels, width) = (channels(op.output), op.output.width as usize);
    let output = run.buffers.write::<f32>(op.output.buffer, run.tokens * channels)?;
    let rows = rows_per_task(ROWS * width);
    run.pool.for_each(runs(output, rows * channels), |task, output| {
        for (streams, &token) in output.chunks_mut(channels).zip(&tokens[task.index * rows..]) {
            let (first, others) = streams.split_at_mut(width);
            table.decode_row(run.arithmetic.set, token as usize, first);
            vector::scale(first, op.scale);
            others.chunks_mut(width).for_each(|stream| stream.copy_from_slice(first));
        }
    });
    Ok(())
}

pub(super) fn norm(op: &Norm, run: Run) -> Result<(), Fault> {
    let (set, channels, width) = (run.arithmetic.set, channels(op.input), op.input.width as usize);
    let input = run.buffers.read::<f32>(op.input.buffer, run.tokens * channels)?;
    let gain = run.buffers.read::<f32>(op.gain, channels)?;
    let rows = rows_per_task(width);
    run.pool.for_each(runs(run.buffers.write(op.output, input.len())?, rows * width), |mut task, output| {
        let floats = task.local.take(PIECE);
        for (output, index) in output.chunks_mut(width).zip(task.index * rows..) {
            let (input, gain) = (row(input, width, index), row(gain, width, index % op.input.streams as usize));
            let factor = vector::inverse_rms(set, input, op.epsilon);
            for ((output, input), gain) in output.chunks_mut(PIECE).zip(input.chunks(PIECE)).zip(gain.chunks(PIECE)) {
                vector::scale_by(set, input, factor, gain, floats);
                vector::narrow(set, floats, output);
            }
        }
    });
    Ok(())
}

pub(super) fn pick(op: &Pick, control: Control, run: Run) -> Result<(), Fault> {
    let channels = channels(op.output);
    let input = run.buffers.read::<f32>(op.input, op.rows as usize * channels)?;
    for (output, i) in run.buffers.write(op.output.buffer, run.tokens * channels)?.chunks_mut(channels).zip(0..) {
        let index = u64::from(control.first_row) + i * u64::from(control.row_stride);
        guard(op.input, index, op.rows)?;
        output.copy_from_slice(row(input, channels, index as usize));
    }
    Ok(())
}

pub(super) fn keep_hidden(op: &KeepHidden, run: Run) -> Result<(), Fault> {
    let channels = channels(op.input);
    let input = run.buffers.read(op.input.buffer, run.tokens * channels)?;
    Ring::new(op.recent, HIDDEN_RING_LENGTH, channels, input, &run)?.store();
    Ok(())
}

pub(super) fn draft_space<'a>(op: &DraftInput, tokens: usize, scratch: &mut Scratch<'a>) -> Activations<'a> {
    Activations::take(tokens * op.output.streams as usize, op.matrix.shape.columns, scratch)
}

pub(super) fn draft_input(op: &DraftInput, mut run: Run) -> Result<(), Fault> {
    let (set, streams, width) = (run.arithmetic.set, op.output.streams as usize, op.output.width as usize);
    let (channels, ring_length) = (streams * width, HIDDEN_RING_LENGTH as usize);
    let (tokens, table) = tokens_of(op.history, op.table, &run)?;
    let embedding_gain = run.buffers.read::<f32>(op.embedding_gain, width)?;
    let hidden_gain = run.buffers.read::<f32>(op.hidden_gain, channels)?;
    let recent = run.buffers.read::<f32>(op.recent, ring_length * channels)?;
    let first = run.position.checked_sub(1).map(|before| row(recent, channels, before % ring_length));
    let others = match run.buffers.read_if::<f32>(op.hidden, run.tokens * channels)? {
        None if run.tokens > 1 => return Err(Fault::Invalid(format!("it takes 1 token, not {}", run.tokens))),
        others => others,
    };

    let mut input = draft_space(op, run.tokens, &mut run.scratch);
    input.fill(run.pool, run.arithmetic, &|index, out| {
        let (token, stream) = (index / streams, index % streams);
        let (embedding, hidden) = out.split_at_mut(width);
        table.decode_row(set, tokens[token] as usize, hidden);
        vector::normalise(set, hidden, embedding_gain, op.epsilon, embedding);
        match if token == 0 { first } else { others.map(|rows| row(rows, channels, token - 1)) } {
            Some(h) => {
                vector::normalise(set, row(h, width, stream), row(hidden_gain, width, stream), op.epsilon, hidden)
            }
            None => hidden.fill(0.0),
        }
    });
    let target = (run.buffers.matrix(op.matrix)?, run.buffers.write(op.output.buffer, run.tokens * channels)?);
    multiply_all(run.pool, run.arithmetic, &input, 1.0, [Some(target), None]);
    Ok(())
}
