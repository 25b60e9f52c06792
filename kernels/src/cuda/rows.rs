//! Operations that work row by row on the residual.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::{Call, Calls, Unsupported, products, require_multiple};
use strata_plan::op::{DraftInput, Embed, HIDDEN_RING_LENGTH, KeepHidden, Matrix, NgramAdd, Pick, Product, Residual};
use strata_plan::{BufferId, Extent};

const THREADS: u32 = 256;

/// A kernel on `rows/row.cuh`.
fn row_kernel<'a>(
    lowering: &'a Lowering,
    name: &'static str,
    file: &'static str,
    residual: Residual,
) -> Result<Kernel<'a>, Unsupported> {
    require_multiple("the residual's width", residual.width, 32)?;
    let quads = residual.width / 4;
    let threads = quads.div_ceil(quads.div_ceil(320)).next_multiple_of(32);
    Ok(lowering
        .kernel(name, file, threads)
        .constant("STREAMS", residual.streams)
        .constant("WIDTH", residual.width)
        .shared("ROOM_AT", threads / 8))
}

fn with_table(kernel: Kernel, history: BufferId, table: Matrix) -> Kernel {
    kernel
        .read("HISTORY", history)
        .shape("Table", table.shape)
        .read("TABLE", table.buffer)
        .shared("DECODED_AT", 4 * table.shape.columns)
}

/// Its table counts as one row for each token.
fn looking_up(mut call: Call, output: Residual) -> Call {
    call.traffic = Extent::per_token(4 * output.streams * output.width);
    call
}

pub fn embed(lowering: &Lowering, op: &Embed) -> Calls {
    let call = with_table(row_kernel(lowering, "embed", "rows/embed", op.output)?, op.history, op.table)
        .float("SCALE", op.scale)
        .write("RESIDUAL", op.output.buffer)
        .launch(lowering.blocks(1, 1), 1, 1)?;
    Ok(vec![looking_up(call, op.output)])
}

pub fn norm(
    lowering: &Lowering,
    input: Residual,
    gain: BufferId,
    epsilon: f32,
    output: BufferId,
) -> Result<Call, Unsupported> {
    row_kernel(lowering, "rms_norm", "rows/norm", input)?
        .float("EPSILON", epsilon)
        .read("RESIDUAL", input.buffer)
        .read("GAIN", gain)
        .write("OUTPUT", output)
        .launch(lowering.blocks(input.streams, 1), 1, 1)
}

/// Stores the last rows of f32 `[T][channels]` in a ring.
pub fn keep(
    lowering: &Lowering,
    input: BufferId,
    ring: BufferId,
    channels: u32,
    length: u32,
) -> Result<Call, Unsupported> {
    let mut call = lowering
        .kernel("keep", "rows/keep", THREADS)
        .constant("CHANNELS", channels)
        .constant("RECENT_LENGTH", length)
        .read("INPUT", input)
        .update("RECENT", ring)
        .call([channels.div_ceil(4 * THREADS), length.min(lowering.pass.capacity), 1])?;
    call.traffic = Extent::fixed(8 * u64::from(channels * length.min(lowering.pass.capacity)));
    Ok(call)
}

pub fn keep_hidden(lowering: &Lowering, op: &KeepHidden) -> Calls {
    Ok(vec![keep(lowering, op.input.buffer, op.recent, op.input.streams * op.input.width, HIDDEN_RING_LENGTH)?])
}

pub fn ngram_add(lowering: &mut Lowering, op: &NgramAdd) -> Calls {
    let channels = op.residual.streams * op.residual.width;
    let normalised = lowering.scratch("gated n-gram values", Extent::per_token(4 * channels));
    let gate = row_kernel(lowering, "ngram_gate", "rows/ngram_gate", op.residual)?
        .float("EPSILON", op.epsilon)
        .update("RESIDUAL", op.residual.buffer)
        .read("KEYS", op.keys)
        .read("VALUE", op.value)
        .read("KEY_GAIN", op.key_gain)
        .read("QUERY_GAIN", op.query_gain)
        .read("CONVOLUTION_GAIN", op.convolution_gain)
        .write("NORMALISED", normalised)
        .launch(lowering.blocks(op.residual.streams, 1), 1, 1)?;
    let convolve = lowering
        .kernel("ngram_convolve", "rows/ngram_convolve", THREADS)
        .constant("CHANNELS", channels)
        .constant("TAPS", op.taps)
        .constant("DILATION", op.dilation)
        .constant("RECENT_LENGTH", op.recent_length())
        .update("RESIDUAL", op.residual.buffer)
        .read("NORMALISED", normalised)
        .read("RECENT", op.recent)
        .read("CONVOLUTION", op.convolution)
        .launch(channels.div_ceil(THREADS), lowering.blocks(1, 1), 1)?;
    Ok(vec![gate, convolve, keep(lowering, normalised, op.recent, channels, op.recent_length())?])
}

pub fn pick(lowering: &Lowering, op: &Pick) -> Calls {
    let channels = op.output.streams * op.output.width;
    let call = lowering
        .kernel("pick", "rows/pick", THREADS)
        .constant("CHANNELS", channels)
        .constant("ROWS", op.rows)
        .read("INPUT", op.input)
        .write("OUTPUT", op.output.buffer)
        .launch(channels.div_ceil(4 * THREADS), lowering.blocks(1, 1), 1)?;
    Ok(vec![looking_up(call, op.output)])
}

pub fn draft_input(lowering: &mut Lowering, op: &DraftInput) -> Calls {
    let Residual { buffer: output, streams, width } = op.output;
    let joined = lowering.scratch("embedding and residual", Extent::per_token(4 * streams * width));
    let join = with_table(row_kernel(lowering, "draft_input", "rows/draft_input", op.output)?, op.history, op.table)
        .float("EPSILON", op.epsilon)
        .constant("RECENT_LENGTH", HIDDEN_RING_LENGTH)
        .read("EMBEDDING_GAIN", op.embedding_gain)
        .read("HIDDEN_GAIN", op.hidden_gain)
        .read("RECENT", op.recent)
        .read("HIDDEN", op.hidden)
        .write("JOINED", joined)
        .launch(lowering.blocks(streams, 1), 1, 1)?;
    let mut calls = vec![looking_up(join, op.output)];
    calls.extend(products::project(lowering, joined, &[Product { matrix: op.matrix, output }], 1.0, streams)?);
    Ok(calls)
}
