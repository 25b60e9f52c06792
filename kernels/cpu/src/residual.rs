//! Operations that make, copy or normalise the residual.

use super::activations::Activations;
use super::linear::multiply_all;
use super::memory::guard;
use super::parts::{rows_per_task, runs};
use super::ring::Ring;
use super::scratch::Scratch;
use super::vector::{self, row};
use super::{Fault, Operator, Run, limits};
use crate::simd::Supported;
use crate::tile::{ROWS, Repacked};
use strata_plan::BufferId;
use strata_plan::abi::IMAGE_ROW;
use strata_plan::op::{DraftInput, Embed, GatherRows, HIDDEN_RING_LENGTH, KeepHidden, Matrix, Residual, RmsNorm};

/// Values that are normalised at a time, so that rows of any width fit a thread's own space.
const PIECE: usize = 4096;

fn channels(residual: Residual) -> usize {
    residual.channels() as usize
}

/// The embeddings of the run's tokens, each of which is known to have a row in the table or to belong to an image.
struct Embeddings<'a> {
    tokens: &'a [u32],
    table: Repacked<'a>,
    images: Option<&'a [u16]>,
}

impl<'a> Embeddings<'a> {
    fn new(history: BufferId, table: Matrix, images: Option<BufferId>, run: &Run<'a>) -> Result<Self, Fault> {
        let tokens = &run.buffers.read::<u32>(history, run.position + run.tokens)?[run.position..];
        let mut text = tokens.iter().filter(|&&token| images.is_none() || token & IMAGE_ROW == 0);
        text.try_for_each(|&token| guard(table.buffer, token, table.shape.rows))?;
        let images = run.buffers.read_if(images, run.tokens * table.shape.columns as usize)?;
        Ok(Self { tokens, table: run.buffers.matrix(table)?, images })
    }

    fn get(&self, set: Supported, index: usize, scale: f32, out: &mut [f32]) {
        if let Some(images) = self.images.filter(|_| self.tokens[index] & IMAGE_ROW != 0) {
            return vector::widen(set, row(images, out.len(), index), out);
        }
        self.table.decode_row(set, self.tokens[index] as usize, out);
        vector::scale(out, scale);
    }
}

impl Operator for Embed {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.output)
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        embed(self, run)
    }
}

fn embed(op: &Embed, run: Run) -> Result<(), Fault> {
    let embeddings = Embeddings::new(op.history, op.table, op.images, &run)?;
    let (channels, width) = (channels(op.output), op.output.width as usize);
    let output = run.buffers.write::<f32>(op.output.buffer, run.tokens * channels)?;
    let rows = rows_per_task(ROWS * width);
    run.pool.for_each(runs(output, rows * channels), |task, output| {
        for (streams, index) in output.chunks_mut(channels).zip(task.index * rows..) {
            let (first, others) = streams.split_at_mut(width);
            embeddings.get(run.arithmetic.set, index, op.scale, first);
            others.chunks_mut(width).for_each(|stream| stream.copy_from_slice(first));
        }
    });
    Ok(())
}

impl Operator for RmsNorm {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.input)
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        norm(self, run)
    }
}

fn norm(op: &RmsNorm, run: Run) -> Result<(), Fault> {
    let (set, channels, width) = (run.arithmetic.set, channels(op.input), op.input.width as usize);
    let input = run.buffers.read::<f32>(op.input.buffer, run.tokens * channels)?;
    let norm_weight = run.buffers.read::<f32>(op.norm_weight, channels)?;
    let rows = rows_per_task(width);
    if op.output_f32 {
        run.pool.for_each(runs(run.buffers.write(op.output, input.len())?, rows * width), |task, output| {
            for (output, index) in output.chunks_mut(width).zip(task.index * rows..) {
                let norm_weight = row(norm_weight, width, index % op.input.streams as usize);
                vector::normalise(set, row(input, width, index), norm_weight, op.epsilon, output);
            }
        });
        return Ok(());
    }
    run.pool.for_each(runs(run.buffers.write(op.output, input.len())?, rows * width), |mut task, output| {
        let floats = task.local.take(PIECE);
        for (output, index) in output.chunks_mut(width).zip(task.index * rows..) {
            let (input, norm_weight) =
                (row(input, width, index), row(norm_weight, width, index % op.input.streams as usize));
            let factor = vector::inverse_rms(set, input, op.epsilon);
            for ((output, input), norm_weight) in
                output.chunks_mut(PIECE).zip(input.chunks(PIECE)).zip(norm_weight.chunks(PIECE))
            {
                vector::scale_by(set, input, factor, norm_weight, floats);
                vector::narrow(set, floats, output);
            }
        }
    });
    Ok(())
}

impl Operator for GatherRows {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.output)
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        gather_rows(self, run)
    }
}

fn gather_rows(op: &GatherRows, run: Run) -> Result<(), Fault> {
    let channels = channels(op.output);
    let input = run.buffers.read::<f32>(op.input, op.rows as usize * channels)?;
    for (output, i) in run.buffers.write(op.output.buffer, run.tokens * channels)?.chunks_mut(channels).zip(0..) {
        let index = u64::from(run.control.first_row) + i * u64::from(run.control.row_stride);
        guard(op.input, index, op.rows)?;
        output.copy_from_slice(row(input, channels, index as usize));
    }
    Ok(())
}

impl Operator for KeepHidden {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.input)
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        keep_hidden(self, run)
    }
}

fn keep_hidden(op: &KeepHidden, run: Run) -> Result<(), Fault> {
    let channels = channels(op.input);
    let input = run.buffers.read(op.input.buffer, run.tokens * channels)?;
    Ring::new(op.ring, HIDDEN_RING_LENGTH, channels, input, &run)?.store();
    Ok(())
}

fn draft_space<'a>(op: &DraftInput, tokens: usize, scratch: &mut Scratch<'a>) -> Activations<'a> {
    Activations::take(tokens * op.output.streams as usize, op.matrix.shape.columns, scratch)
}

impl Operator for DraftInput {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.output)
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        draft_space(self, tokens, scratch);
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        draft_input(self, run)
    }
}

fn draft_input(op: &DraftInput, mut run: Run) -> Result<(), Fault> {
    let (set, streams, width) = (run.arithmetic.set, op.output.streams as usize, op.output.width as usize);
    let (channels, ring_length) = (streams * width, HIDDEN_RING_LENGTH as usize);
    let embeddings = Embeddings::new(op.history, op.table, op.images, &run)?;
    let embedding_norm = run.buffers.read::<f32>(op.embedding_norm, width)?;
    let hidden_norm = run.buffers.read::<f32>(op.hidden_norm, channels)?;
    let ring = run.buffers.read::<f32>(op.ring, ring_length * channels)?;
    let first = run.position.checked_sub(1).map(|before| row(ring, channels, before % ring_length));
    let others = match run.buffers.read_if::<f32>(op.hidden, run.tokens * channels)? {
        None if run.tokens > 1 => return Err(Fault::Invalid(format!("it takes 1 token, not {}", run.tokens))),
        others => others,
    };

    let mut input = draft_space(op, run.tokens, &mut run.scratch);
    input.fill(run.pool, run.arithmetic, &|index, out| {
        let (token, stream) = (index / streams, index % streams);
        let (embedding, hidden) = out.split_at_mut(width);
        embeddings.get(set, token, 1.0, hidden);
        vector::normalise(set, hidden, embedding_norm, op.epsilon, embedding);
        match if token == 0 { first } else { others.map(|rows| row(rows, channels, token - 1)) } {
            Some(h) => {
                vector::normalise(set, row(h, width, stream), row(hidden_norm, width, stream), op.epsilon, hidden)
            }
            None => hidden.fill(0.0),
        }
    });
    let target = (run.buffers.matrix(op.matrix)?, run.buffers.write(op.output.buffer, run.tokens * channels)?);
    multiply_all(run.pool, run.arithmetic, &input, 1.0, [Some(target), None]);
    Ok(())
}
