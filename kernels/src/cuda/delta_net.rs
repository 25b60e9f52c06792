//! Gated delta nets.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::{Calls, require_at_most, require_multiple, rows};
use strata_plan::Extent;
use strata_plan::op::DeltaNet;

/// These follow `chunk/delta_span.cuh`.
const SPAN: u32 = 16;
const COUPLING_BYTES: u32 = SPAN * (4 * SPAN + 8);
const STAGES: u32 = 3;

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
    heads(kernel, op).constant("TAPS", op.taps).read("MIXED", op.mixed).read("CONVOLUTION", op.convolution)
}

fn gates<'a>(kernel: Kernel<'a>, op: &DeltaNet) -> Kernel<'a> {
    kernel
        .read("ALPHA", op.alpha)
        .read("BETA", op.beta)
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
    let call = outputs(gates(inputs(lowering.kernel("delta_net", "window/delta_net", threads), op), op), op)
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
    let mut by_span = |name, per_token: u32| {
        lowering.scratch(name, Extent { per_token, ..Extent::fixed(u64::from((SPAN - 1) * per_token)) })
    };
    let keys = by_span("queries and keys", 6 * op.key_heads * op.head_width);
    let values = by_span("values", 2 * op.value_heads * op.head_width);
    let couplings = by_span("couplings", op.value_heads * COUPLING_BYTES / SPAN);
    let results = lowering.scratch("raw heads", Extent::per_token(4 * op.value_heads * op.head_width));
    let prepare = inputs(lowering.kernel("delta_prepare", "chunk/delta_prepare", 128), op)
        .read("RECENT", op.recent)
        .write("SPAN_KEYS", keys)
        .write("SPAN_VALUES", values)
        .launch((op.channels() / op.head_width).div_ceil(4), lowering.blocks(1, SPAN), 1)?;
    let keep = rows::keep(lowering, op.mixed, op.recent, op.channels(), op.recent_length())?;
    let couple = gates(heads(lowering.kernel("delta_couple", "chunk/delta_couple", 128), op), op)
        .read("SPAN_KEYS", keys)
        .write("COUPLINGS", couplings)
        .shared("COUPLINGS_AT", 4 * COUPLING_BYTES)
        .shared("LOWER_AT", 4 * 4 * SPAN * SPAN)
        .launch(op.value_heads.div_ceil(4), lowering.blocks(1, SPAN), 1)?;
    let columns = if op.head_width.is_multiple_of(64) { 64 } else { 32 };
    let stage_bytes = 6 * SPAN * op.head_width + COUPLING_BYTES + 2 * SPAN * (columns + 8);
    let stages = STAGES.min(lowering.pass.device.shared_bytes_per_block / stage_bytes);
    let scan = heads(lowering.kernel("delta_scan", "chunk/delta_scan", 2 * columns), op)
        .constant("STAGES", stages)
        .read("SPAN_KEYS", keys)
        .read("SPAN_VALUES", values)
        .read("COUPLINGS", couplings)
        .read("JOURNAL", op.journal)
        .update("STATE", op.state)
        .write("RESULTS", results)
        .shared("STAGES_AT", stages * stage_bytes)
        .flops(flops(op))
        .call([op.head_width / columns, op.value_heads, 1])?;
    let finish = outputs(heads(lowering.kernel("delta_finish", "chunk/delta_finish", 256), op), op)
        .read("RESULTS", results)
        .update("JOURNAL", op.journal)
        .launch(lowering.blocks(op.value_heads, 32), 1, 1)?;
    Ok(vec![prepare, keep, couple, scan, finish])
}
