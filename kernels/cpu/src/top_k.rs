//! The largest few of many values.

use super::parts::{rows_per_task, runs};
use super::vector::{exp, row};
use super::{Fault, Operator, Run};
use crate::simd::vectorised;
use strata_plan::abi::{self, TOP_K};
use strata_plan::op::TopK;

const PIECE: usize = 16;

/// A value and its index. Better ones are smaller: larger values, then lower indices. NaN counts as minus infinity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct Candidate(u64);

impl Candidate {
    fn new(value: f32, index: usize) -> Self {
        // Adding zero makes the two zeros equal.
        let bits = (value.max(f32::NEG_INFINITY) + 0.0).to_bits();
        let descending = if bits >> 31 == 0 { bits ^ 0x7fff_ffff } else { bits };
        Self((u64::from(descending) << 32) | index as u64)
    }

    pub fn index(self) -> u32 {
        self.0 as u32
    }
}

/// The room that [`best`] needs in order to keep `count`.
pub(super) const fn room(count: usize) -> usize {
    2 * count + PIECE
}

/// The `count` best values, or all if there are fewer, in no order.
///
/// Candidates pile up in `room`, which is cut back whenever it is full. The worst survivor is the bar for the rest.
pub(super) fn best<'a>(values: &[f32], count: usize, room: &'a mut [Candidate]) -> &'a mut [Candidate] {
    let (mut held, mut bar) = (0, None::<f32>);
    for (piece, first) in values.chunks(PIECE).zip((0..).step_by(PIECE)) {
        if let (Some(bar), Ok(piece)) = (bar, <&[f32; PIECE]>::try_from(piece))
            && !piece.iter().fold(false, |any, &value| any | (value > bar))
        {
            continue;
        }
        for (&value, index) in piece.iter().zip(first..) {
            room[held] = Candidate::new(value, index);
            held += usize::from(bar.is_none_or(|bar| value > bar));
        }
        if held + PIECE > room.len() {
            let worst = room[..held].select_nth_unstable(count - 1).1.index();
            (held, bar) = (count, Some(values[worst as usize].max(f32::NEG_INFINITY)));
        }
    }
    if held > count {
        room[..held].select_nth_unstable(count - 1);
    }
    &mut room[..held.min(count)]
}

impl Operator for TopK {
    fn check_limits(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn run(&self, run: Run) -> Result<(), Fault> {
        top_k(self, run)
    }
}

fn top_k(op: &TopK, run: Run) -> Result<(), Fault> {
    let vocabulary = op.vocabulary as usize;
    let logits = run.buffers.read::<f32>(op.logits, run.tokens * vocabulary)?;
    let rows = rows_per_task(vocabulary);
    run.pool.for_each(runs(run.buffers.write::<abi::TopK>(op.output, run.tokens)?, rows), |mut task, lists| {
        let room = task.local.take(room(TOP_K));
        for (list, token) in lists.iter_mut().zip(task.index * rows..) {
            let logits = row(logits, vocabulary, token);
            let best = best(logits, TOP_K, room);
            best.sort_unstable();
            list.tokens = std::array::from_fn(|i| best.get(i).map_or(u32::MAX, |candidate| candidate.index()));
            list.logits = list.tokens.map(|token| logits.get(token as usize).copied().unwrap_or(f32::NEG_INFINITY));
            list.log_sum_exp = log_sum_exp(run.arithmetic.set, logits, list.logits[0]);
            list.reserved = [0; 3];
        }
    });
    Ok(())
}

vectorised! {
    fn log_sum_exp<S>(values: &[f32], largest: f32) -> f32 {
        // The product with zero is there to turn minus infinity into NaN.
        let (pieces, rest) = values.as_chunks::<PIECE>();
        let mut sums = [0.0f64; PIECE];
        for piece in pieces {
            for (sum, value) in sums.iter_mut().zip(piece) {
                *sum += f64::from(exp(value - largest) + 0.0 * value);
            }
        }
        let rest = rest.iter().map(|value| f64::from(exp(value - largest) + 0.0 * value));
        largest + rest.chain(sums).sum::<f64>().ln() as f32
    }
}
