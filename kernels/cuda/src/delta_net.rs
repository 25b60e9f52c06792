//! Gated delta nets.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::{Calls, Lower, require_at_most, require_multiple, rows};
use strata_plan::Extent;
use strata_plan::abi::MAX_ROLLBACK;
use strata_plan::op::{Activation, DeltaNet};

/// Both follow `prefill/delta_subchunk.cuh`.
const SUBCHUNK: u32 = 16;
const TRANSFORM_BYTES: u32 = SUBCHUNK * (4 * SUBCHUNK + 8);

impl Lower for DeltaNet {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        require_multiple("the delta net's head width", self.head_width, 32)?;
        require_at_most("the delta net's head width", self.head_width, 256)?;
        require_multiple("the delta net's value head count", self.value_heads, self.key_heads)?;
        if lowering.pass.prefill { prefill(lowering, self) } else { decode(lowering, self) }
    }
}

fn heads<'a>(kernel: Kernel<'a>, op: &DeltaNet) -> Kernel<'a> {
    kernel
        .constant("KEY_HEADS", op.key_heads)
        .constant("VALUE_HEADS", op.value_heads)
        .constant("HEAD_WIDTH", op.head_width)
}

/// What `delta_inputs.cuh` needs, but for the ring.
fn inputs<'a>(kernel: Kernel<'a>, op: &DeltaNet) -> Kernel<'a> {
    heads(kernel, op).constant("TAPS", op.taps).read("QKV", op.qkv).read("CONVOLUTION", op.convolution)
}

fn gates<'a>(kernel: Kernel<'a>, op: &DeltaNet) -> Kernel<'a> {
    kernel
        .read("ALPHA", op.alpha)
        .read("BETA", op.beta)
        .read("DECAY_RATE", op.decay_rate)
        .read("DECAY_BIAS", op.decay_bias)
}

fn outputs<'a>(kernel: Kernel<'a>, op: &DeltaNet) -> Kernel<'a> {
    kernel
        .float("EPSILON", op.epsilon)
        .constant("SILU_GATE", op.gate_activation == Activation::Silu)
        .read("GATE", op.gate)
        .read("NORM_WEIGHT", op.norm_weight)
        .write("OUTPUT", op.output)
}

fn flops(op: &DeltaNet) -> u64 {
    7 * u64::from(op.value_heads * op.head_width * op.head_width)
}

fn decode(lowering: &Lowering, op: &DeltaNet) -> Calls {
    let (tokens, threads) = (lowering.decode_tokens().min(MAX_ROLLBACK), 4 * op.head_width);
    let call = outputs(gates(inputs(lowering.kernel("delta_net", "decode/delta_net", threads), op), op), op)
        .constant("ROWS", lowering.decode_tokens())
        .constant("TOKENS", tokens)
        .note(format_args!("window {}", lowering.decode_tokens()))
        .update("CONV_STATE", op.ring)
        .update("PENDING", op.pending)
        .update("STATE", op.state)
        .shared("PENDING", 4 * op.pending_words())
        .shared("HEADS", 4 * tokens * threads)
        .shared("READS", 8 * tokens * op.head_width)
        .shared("OVERLAPS", 4 * tokens * (2 * tokens + 1))
        .shared("GATES", 8 * tokens)
        .flops(flops(op))
        .call([op.value_heads, lowering.pass.sequence_starts(), 1])?;
    Ok(vec![call])
}

fn prefill(lowering: &mut Lowering, op: &DeltaNet) -> Calls {
    let table = lowering.tuning.table;
    let mut by_subchunk = |name, per_token: u32| {
        lowering.scratch(name, Extent { per_token, ..Extent::fixed(u64::from((SUBCHUNK - 1) * per_token)) })
    };
    let keys = by_subchunk("queries and keys", 6 * op.key_heads * op.head_width);
    let values = by_subchunk("values", 2 * op.value_heads * op.head_width);
    let transforms = by_subchunk("couplings", op.value_heads * TRANSFORM_BYTES / SUBCHUNK);
    let results = lowering.scratch("raw heads", Extent::per_token(4 * op.value_heads * op.head_width));
    let warps = table.delta_prepare_warps;
    let prepare = inputs(lowering.kernel("delta_prepare", "prefill/delta_prepare", 32 * warps), op)
        .read("CONV_STATE", op.ring)
        .write("SUBCHUNK_KEYS", keys)
        .write("SUBCHUNK_VALUES", values)
        .launch((op.channels() / op.head_width).div_ceil(warps), lowering.blocks(1, SUBCHUNK), 1)?;
    let keep = rows::keep(lowering, op.qkv, op.ring, op.channels(), op.ring_length())?;
    let warps = table.delta_transform_warps;
    let transform = gates(heads(lowering.kernel("delta_couple", "prefill/delta_transform", 32 * warps), op), op)
        .read("SUBCHUNK_KEYS", keys)
        .write("TRANSFORMS", transforms)
        .shared("TRANSFORMS", warps * TRANSFORM_BYTES)
        .shared("LOWER", 4 * warps * SUBCHUNK * SUBCHUNK)
        .launch(op.value_heads.div_ceil(warps), lowering.blocks(1, SUBCHUNK), 1)?;
    let columns = if op.head_width.is_multiple_of(table.delta_scan_columns) { table.delta_scan_columns } else { 32 };
    let stage_bytes = 6 * SUBCHUNK * op.head_width + TRANSFORM_BYTES + 2 * SUBCHUNK * (columns + 8);
    let stages = table.delta_scan_stages.min(lowering.pass.device.shared_bytes_per_block / stage_bytes);
    let scan = heads(lowering.kernel("delta_scan", "prefill/delta_scan", 2 * columns), op)
        .constant("STAGES", stages)
        .read("SUBCHUNK_KEYS", keys)
        .read("SUBCHUNK_VALUES", values)
        .read("TRANSFORMS", transforms)
        .read("PENDING", op.pending)
        .update("STATE", op.state)
        .write("RESULTS", results)
        .shared("STAGES", stages * stage_bytes)
        .flops(flops(op))
        .call([op.head_width / columns, op.value_heads, 1])?;
    let threads = table.delta_finish_threads;
    let finish = outputs(heads(lowering.kernel("delta_finish", "prefill/delta_finish", threads), op), op)
        .read("RESULTS", results)
        .update("PENDING", op.pending)
        .launch(lowering.blocks(op.value_heads, threads / 8), 1, 1)?;
    Ok(vec![prepare, keep, transform, scan, finish])
}
