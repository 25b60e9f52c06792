//! Hyper-connections.

use super::activations::Activations;
use super::linear::{multiply_all, target};
use super::parts::{rows_per_task, runs};
use super::scratch::Scratch;
use super::vector::{self, row};
use super::{Fault, Operator, Run, limits};
use strata_plan::op::HyperConnection;

pub(super) struct Space<'a> {
    normalised: Activations<'a>,
    lowered: &'a mut [f32],
    hidden: Activations<'a>,
    gates: &'a mut [f32],
}

impl<'a> Space<'a> {
    pub fn take(op: &HyperConnection, tokens: usize, scratch: &mut Scratch<'a>) -> Self {
        Self {
            normalised: Activations::take(tokens, op.down.shape.columns, scratch),
            lowered: scratch.take(tokens * op.down.shape.rows as usize),
            hidden: Activations::take(tokens, op.up.shape.columns, scratch),
            gates: scratch.take(tokens * op.up.shape.rows as usize),
        }
    }
}

impl Operator for HyperConnection {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::residual(self.input)
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        Space::take(self, tokens, scratch);
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        hyper_connection(self, run)
    }
}

fn hyper_connection(op: &HyperConnection, mut run: Run) -> Result<(), Fault> {
    let Space { mut normalised, lowered, mut hidden, gates } = Space::take(op, run.tokens, &mut run.scratch);
    let (set, streams, width) = (run.arithmetic.set, op.input.streams as usize, op.input.width as usize);
    let (channels, share) = (streams * width, 1.0 / streams as f32);
    let input = run.buffers.read::<f32>(op.input.buffer, run.tokens * channels)?;
    let norm_weight = run.buffers.read::<f32>(op.norm_weight, channels)?;
    let (down, up) = (run.buffers.matrix(op.down)?, run.buffers.matrix(op.up)?);
    let mut inject = op.inject.as_ref().map(|product| target(product, &run)).transpose()?;
    let output = run.buffers.write::<u16>(op.output, run.tokens * width)?;

    normalised.fill(run.pool, run.arithmetic, &|token, out| {
        for (stream, out) in out.chunks_mut(width).enumerate() {
            vector::normalise(
                set,
                row(input, width, token * streams + stream),
                row(norm_weight, width, stream),
                op.epsilon,
                out,
            );
        }
    });
    let targets = [inject.as_mut().map(|(matrix, weights)| (*matrix, &mut **weights)), Some((down, &mut *lowered))];
    multiply_all(run.pool, run.arithmetic, &normalised, share, targets);
    for weight in inject.into_iter().flat_map(|(_, weights)| weights) {
        *weight = 2.0 * vector::sigmoid(*weight);
    }
    hidden.fill(run.pool, run.arithmetic, &|token, out| {
        out.copy_from_slice(row(lowered, out.len(), token));
        vector::silu(set, out);
    });
    multiply_all(run.pool, run.arithmetic, &hidden, 1.0, [Some((up, &mut *gates)), None]);

    let tokens = rows_per_task(channels);
    run.pool.for_each(
        (runs(output, tokens * width), runs(normalised.floats, tokens * channels)),
        |task, (output, z)| {
            vector::gate(set, z, &gates[task.index * tokens * channels..]);
            for (output, z) in output.chunks_mut(width).zip(z.chunks_mut(channels)) {
                let (sum, others) = z.split_at_mut(width);
                others.chunks(width).for_each(|stream| vector::add_scaled(sum, 1.0, stream));
                vector::scale(sum, share);
                vector::narrow(set, sum, output);
            }
        },
    );
    Ok(())
}
