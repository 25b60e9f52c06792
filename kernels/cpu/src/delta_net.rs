//! The gated delta rule, one value head to a task.

use super::memory::guard;
use super::parts::{Bands, grid, runs};
use super::ring::Ring;
use super::scratch::Scratch;
use super::vector::{self, row, two_dots};
use super::{Fault, Operator, Run, limits};
use crate::simd::{Floats, Simd, vectorised};
use strata_plan::abi::MAX_ROLLBACK;
use strata_plan::op::{Activation, DeltaNet};

/// The words before a head's pending updates, and those after an entry's two vectors.
const PADDING: usize = 4;
/// This keeps a head's state within a thread's own space.
const MAX_HEAD_WIDTH: u64 = 256;
const UNIT_LENGTH_EPSILON: f32 = 1e-6;

fn convolved_space<'a>(op: &DeltaNet, tokens: usize, scratch: &mut Scratch<'a>) -> &'a mut [f32] {
    scratch.take(tokens * op.channels() as usize)
}

/// Every token's queries, keys and values, ready for the rule.
fn convolve<'a>(op: &DeltaNet, run: &mut Run<'a>) -> Result<&'a [f32], Fault> {
    let (set, width, channels) = (run.arithmetic.set, op.head_width as usize, op.channels() as usize);
    let qkv = run.buffers.read(op.qkv, run.tokens * channels)?;
    let weights = run.buffers.read(op.convolution, channels * op.taps as usize)?;
    let ring = Ring::new(op.ring, op.ring_length(), channels, qkv, run)?;
    let convolved = convolved_space(op, run.tokens, &mut run.scratch);
    run.pool.for_each(grid(convolved, channels, Bands::Height(16), width * (1280 / width)), |_, mut cell| {
        let columns = cell.columns();
        for token in cell.rows() {
            let out = cell.row(token);
            ring.convolve(weights, 1, token, columns.clone(), out);
            vector::silu(set, out);
            for (out, head) in out.chunks_mut(width).zip(columns.start / width..2 * op.key_heads as usize) {
                let length = (vector::dot(set, out, out) + UNIT_LENGTH_EPSILON).sqrt();
                vector::scale(
                    out,
                    1.0 / if head < op.key_heads as usize { length * (width as f32).sqrt() } else { length },
                );
            }
        }
    });
    ring.store();
    Ok(convolved)
}

impl Operator for DeltaNet {
    fn check_limits(&self) -> Result<(), Fault> {
        limits::at_most("head width", self.head_width, MAX_HEAD_WIDTH)?;
        limits::counts(&[("number of value heads", self.value_heads), ("number of taps", self.taps)])
    }

    fn take_space(&self, tokens: usize, _end: usize, scratch: &mut Scratch) {
        convolved_space(self, tokens, scratch);
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        delta_net(self, run)
    }
}

fn delta_net(op: &DeltaNet, mut run: Run) -> Result<(), Fault> {
    let (set, position, tokens, chunk) = (run.arithmetic.set, run.position, run.tokens, run.prefill);
    let (width, key_heads, heads) = (op.head_width as usize, op.key_heads as usize, op.value_heads as usize);
    let (pending_words, entry_words) = (op.pending_words() as usize, 2 * width + PADDING);
    let gates = run.buffers.read::<f32>(op.gate, tokens * heads * width)?;
    let alpha = run.buffers.read::<f32>(op.alpha, tokens * heads)?;
    let beta = run.buffers.read::<f32>(op.beta, tokens * heads)?;
    let decay_rate = run.buffers.read::<f32>(op.decay_rate, heads)?;
    let decay_bias = run.buffers.read::<f32>(op.decay_bias, heads)?;
    let norm_weight = run.buffers.read::<f32>(op.norm_weight, width)?;
    let states = run.buffers.write::<f32>(op.state, heads * width * width)?;
    let all_pending = run.buffers.write::<u32>(op.pending, heads * pending_words)?;
    let output = run.buffers.write::<u16>(op.output, tokens * heads * width)?;
    all_pending.chunks(pending_words).try_for_each(|pending| guard(op.pending, pending[1], MAX_ROLLBACK + 1))?;
    let convolved = convolve(op, &mut run)?;

    let outputs = grid(output, heads * width, Bands::Height(tokens), width);
    let parts = ((runs(states, width * width), runs(all_pending, pending_words)), outputs);
    run.pool.for_each(parts, |mut task, ((mut state, pending), mut output)| {
        let head = task.index;
        let (header, entries) = pending.split_at_mut(PADDING);
        let entries: &mut [f32] = bytemuck::cast_slice_mut(entries);
        let kept = position.saturating_sub(header[0] as usize).min(header[1] as usize);
        for entry in entries.chunks(entry_words).take(kept) {
            apply(set, state, entry[2 * width], &entry[..width], &entry[width..2 * width]);
        }
        (header[0], header[1]) = if chunk { ((position + tokens) as u32, 0) } else { (position as u32, tokens as u32) };
        if !chunk && tokens > 1 {
            let copy = task.local.take(state.len());
            copy.copy_from_slice(state);
            state = copy;
        }

        let [errors, read, normalised] = [(); 3].map(|()| task.local.take::<f32>(width));
        for token in 0..tokens {
            let index = token * heads + head;
            let input = |index: usize| row(convolved, width, token * (2 * key_heads + heads) + index);
            let (query, key) = (input(head % key_heads), input(key_heads + head % key_heads));
            let step = Step {
                query,
                key,
                overlap: vector::dot(set, query, key),
                value: input(2 * key_heads + head),
                decay: vector::exp(decay_rate[head] * softplus(alpha[index] + decay_bias[head])),
                beta: vector::sigmoid(beta[index]),
                updates: chunk || token + 1 < tokens,
            };
            advance(set, state, &step, errors, read);
            if !chunk {
                let entry = &mut entries[token * entry_words..];
                entry[..width].copy_from_slice(step.key);
                entry[width..2 * width].copy_from_slice(errors);
                entry[2 * width] = step.decay;
            }
            vector::normalise(set, read, norm_weight, op.epsilon, normalised);
            let gates = row(gates, width, index);
            vector::gate(set, normalised, gates);
            if op.gate_activation == Activation::Silu {
                normalised.iter_mut().zip(gates).for_each(|(value, gate)| *value *= gate);
            }
            vector::narrow(set, normalised, output.row(token));
        }
    });
    Ok(())
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

struct Step<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    /// The product of the query and the key.
    overlap: f32,
    decay: f32,
    beta: f32,
    updates: bool,
}

#[inline(always)]
fn apply_to_row<S: Simd>(row: &mut [f32], decay: f32, key: &[f32], error: f32) {
    let key = &key[..row.len()];
    for (row, key) in row.chunks_exact_mut(S::LANES).zip(key.chunks_exact(S::LANES)) {
        Floats::<S>::load(key).mul_add(Floats::splat(error), Floats::load(row) * decay).store(row);
    }
    for i in row.len() / S::LANES * S::LANES..row.len() {
        row[i] = decay * row[i] + key[i] * error;
    }
}

vectorised! {
    fn apply<S>(state: &mut [f32], decay: f32, key: &[f32], errors: &[f32]) {
        for (row, &error) in state.chunks_exact_mut(key.len()).zip(errors) {
            apply_to_row::<S>(row, decay, key, error);
        }
    }

    /// Leaves the token's errors, and what its query reads from the new state, which it works out from the old one.
    fn advance<S>(state: &mut [f32], step: &Step, errors: &mut [f32], read: &mut [f32]) {
        let Step { query, key, value, overlap, decay, beta, updates } = *step;
        for (j, row) in state.chunks_exact_mut(key.len()).enumerate() {
            let (with_key, with_query) = two_dots::<S>(row, key, query);
            errors[j] = beta * (value[j] - decay * with_key);
            read[j] = decay * with_query + overlap * errors[j];
            if updates {
                apply_to_row::<S>(row, decay, key, errors[j]);
            }
        }
    }
}
