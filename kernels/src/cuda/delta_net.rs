//! Gated delta nets.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::{Calls, require_at_most, require_multiple, rows};
use strata_plan::Extent;
use strata_plan::op::DeltaNet;

/// Tokens that one warp convolves, and tokens that the scan stages at a time.
const RUN: u32 = 32;
const BATCH: u32 = 16;

pub fn lower(lowering: &mut Lowering, op: &DeltaNet) -> Calls {
    require_multiple("the delta net's head width", op.head_width, 32)?;
    require_at_most("the delta net's head width", op.head_width, 256)?;
    require_multiple("the delta net's value head count", op.value_heads, op.key_heads)?;
    if lowering.pass.chunk { chunk(lowering, op) } else { window(lowering, op) }
}

fn heads<'a>(kernel: Kernel<'a>, op: &DeltaNet) -> Kernel<'a> {
    kernel
        .constant("KEY_HEADS", op.key_heads)
        .constant("VALUE_HEADS", op.value_heads)
        .constant("HEAD_WIDTH", op.head_width)
}

/// What `delta_inputs.cuh` needs, but for the ring.
fn inputs<'a>(kernel: Kernel<'a>, op: &DeltaNet) -> Kernel<'a> {
    heads(kernel, op)
        .constant("TAPS", op.taps)
        .read("MIXED", op.mixed)
        .read("ALPHA", op.alpha)
        .read("BETA", op.beta)
        .read("CONVOLUTION", op.convolution)
        .read("DECAY_RATE", op.decay_rate)
        .read("DECAY_BIAS", op.decay_bias)
}

fn outputs<'a>(kernel: Kernel<'a>, op: &DeltaNet) -> Kernel<'a> {
    kernel.float("EPSILON", op.epsilon).read("GATE", op.gate).read("GAIN", op.gain).write("OUTPUT", op.output)
}

fn flops(op: &DeltaNet) -> u64 {
    7 * u64::from(op.value_heads * op.head_width * op.head_width)
}

fn window(lowering: &Lowering, op: &DeltaNet) -> Calls {
    let (tokens, threads) = (lowering.window_tokens(), 4 * op.head_width);
    let call = outputs(inputs(lowering.kernel("delta_net", "window/delta_net", threads), op), op)
        .constant("TOKENS", tokens)
        .note(format_args!("window {tokens}"))
        .update("RECENT", op.recent)
        .update("JOURNAL", op.journal)
        .update("STATE", op.state)
        .shared("JOURNAL_AT", 4 * op.journal_words())
        .shared("HEADS_AT", 4 * tokens * threads)
        .shared("READS_AT", 8 * tokens * op.head_width)
        .shared("OVERLAPS_AT", 4 * tokens * (2 * tokens + 1))
        .shared("GATES_AT", 8 * tokens)
        .flops(flops(op))
        .call([op.value_heads, 1, 1])?;
    Ok(vec![call])
}

fn chunk(lowering: &mut Lowering, op: &DeltaNet) -> Calls {
    let prepared = lowering.scratch("convolved heads", Extent::per_token(4 * op.channels()));
    let gates = lowering.scratch("decay and beta", Extent::per_token(16 * op.value_heads));
    let results = lowering.scratch("raw heads", Extent::per_token(4 * op.value_heads * op.head_width));
    let prepare = inputs(lowering.kernel("delta_prepare", "chunk/delta_prepare", 128), op)
        .constant("RUN", RUN)
        .read("RECENT", op.recent)
        .write("PREPARED", prepared)
        .write("GATES", gates)
        .launch((op.channels() / op.head_width).div_ceil(4), lowering.blocks(1, RUN), 1)?;
    let keep = rows::keep(lowering, op.mixed, op.recent, op.channels(), op.recent_length())?;
    let scan = heads(lowering.kernel("delta_scan", "chunk/delta_scan", 128), op)
        .constant("BATCH", BATCH)
        .read("PREPARED", prepared)
        .read("GATES", gates)
        .read("JOURNAL", op.journal)
        .update("STATE", op.state)
        .write("RESULTS", results)
        .shared("JOURNAL_AT", 4 * op.journal_words())
        .shared("RECORDS_AT", 2 * BATCH * 4 * (2 * op.head_width + 36))
        .flops(flops(op))
        .call([op.head_width / 32, op.value_heads, 1])?;
    let finish = outputs(heads(lowering.kernel("delta_finish", "chunk/delta_finish", 256), op), op)
        .constant("JOURNAL_WORDS", op.journal_words())
        .read("RESULTS", results)
        .update("JOURNAL", op.journal)
        .launch(lowering.blocks(op.value_heads, 32), 1, 1)?;
    Ok(vec![prepare, keep, scan, finish])
}
