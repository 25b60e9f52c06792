//! Operations that work row by row on the residual.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::{Call, Calls, Lower, Unsupported, gemm, matmul, require_multiple};
use strata_plan::op::{
    DraftInput, Embed, GatherRows, HIDDEN_RING_LENGTH, KeepHidden, Matrix, NgramAdd, NgramGather, Projection, Residual,
    RmsNorm,
};
use strata_plan::{BufferId, Extent};

/// A kernel on `rows/row.cuh`.
fn row_kernel<'a>(
    lowering: &'a Lowering,
    name: &'static str,
    file: &'static str,
    residual: Residual,
) -> Result<Kernel<'a>, Unsupported> {
    require_multiple("the residual's width", residual.width, 32)?;
    let threads = lowering.tuning.row_threads(residual.width);
    Ok(lowering
        .kernel(name, file, threads)
        .constant("STREAMS", residual.streams)
        .constant("WIDTH", residual.width)
        .shared("ROOM", threads / 8))
}

fn with_table(kernel: Kernel, history: BufferId, table: Matrix, images: Option<BufferId>) -> Kernel {
    kernel
        .read("HISTORY", history)
        .read("IMAGES", images)
        .shape("Table", table.shape)
        .read("TABLE", table.buffer)
        .shared("TABLE_ROW", 4 * table.shape.columns)
}

/// Its table counts as one row for each token.
fn looking_up(mut call: Call, output: Residual) -> Call {
    call.traffic = Extent::per_token(4 * output.streams * output.width);
    call
}

impl Lower for Embed {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let call = with_table(
            row_kernel(lowering, "embed", "rows/embed", self.output)?,
            self.history,
            self.table,
            self.images,
        )
        .float("SCALE", self.scale)
        .write("RESIDUAL", self.output.buffer)
        .launch(lowering.blocks(1, 1), 1, 1)?;
        Ok(vec![looking_up(call, self.output)])
    }
}

pub fn norm(lowering: &Lowering, op: &RmsNorm) -> Result<Call, Unsupported> {
    let RmsNorm { input, norm_weight, epsilon, output, output_f32 } = *op;
    row_kernel(lowering, "rms_norm", "rows/norm", input)?
        .constant("OUTPUT_F32", output_f32)
        .float("EPSILON", epsilon)
        .read("RESIDUAL", input.buffer)
        .read("NORM_WEIGHT", norm_weight)
        .write("OUTPUT", output)
        .launch(lowering.blocks(input.streams, 1), 1, 1)
}

/// Stores each sequence's last rows of f32 `[T][channels]` in its ring.
pub fn keep(
    lowering: &Lowering,
    input: BufferId,
    ring: BufferId,
    channels: u32,
    length: u32,
) -> Result<Call, Unsupported> {
    let rows = if lowering.pass.prefill { length.min(lowering.pass.capacity) } else { lowering.pass.capacity };
    let threads = lowering.tuning.table.elementwise_threads;
    let mut call = lowering
        .kernel("keep", "rows/keep", threads)
        .constant("CHANNELS", channels)
        .constant("RING_LENGTH", length)
        .read("INPUT", input)
        .update("RING", ring)
        .call([channels.div_ceil(4 * threads), rows, 1])?;
    call.traffic = Extent::fixed(8 * u64::from(channels * rows));
    Ok(call)
}

impl Lower for KeepHidden {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        Ok(vec![keep(
            lowering,
            self.input.buffer,
            self.ring,
            self.input.streams * self.input.width,
            HIDDEN_RING_LENGTH,
        )?])
    }
}

impl Lower for NgramAdd {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let channels = self.residual.streams * self.residual.width;
        let normalised = lowering.scratch("gated n-gram values", Extent::per_token(4 * channels));
        let gate = row_kernel(lowering, "ngram_gate", "rows/ngram_gate", self.residual)?
            .float("EPSILON", self.epsilon)
            .update("RESIDUAL", self.residual.buffer)
            .read("KEYS", self.keys)
            .read("VALUE", self.value)
            .read("KEY_NORM_WEIGHT", self.key_norm)
            .read("QUERY_NORM_WEIGHT", self.query_norm)
            .read("CONV_NORM_WEIGHT", self.convolution_norm)
            .write("NORMALISED", normalised)
            .launch(lowering.blocks(self.residual.streams, 1), 1, 1)?;
        let threads = lowering.tuning.table.elementwise_threads;
        let convolve = lowering
            .kernel("ngram_convolve", "rows/ngram_convolve", threads)
            .constant("CHANNELS", channels)
            .constant("TAPS", self.taps)
            .constant("DILATION", self.dilation)
            .constant("RING_LENGTH", self.ring_length())
            .update("RESIDUAL", self.residual.buffer)
            .read("NORMALISED", normalised)
            .read("CONV_STATE", self.ring)
            .read("CONVOLUTION", self.convolution)
            .launch(channels.div_ceil(threads), lowering.blocks(1, 1), 1)?;
        Ok(vec![gate, convolve, keep(lowering, normalised, self.ring, channels, self.ring_length())?])
    }
}

impl Lower for GatherRows {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let channels = self.output.streams * self.output.width;
        let threads = lowering.tuning.table.elementwise_threads;
        let call = lowering
            .kernel("pick", "rows/gather", threads)
            .constant("CHANNELS", channels)
            .constant("ROWS", self.rows)
            .read("INPUT", self.input)
            .write("OUTPUT", self.output.buffer)
            .launch(channels.div_ceil(4 * threads), lowering.blocks(1, 1), 1)?;
        Ok(vec![looking_up(call, self.output)])
    }
}

impl Lower for DraftInput {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let Residual { buffer: output, streams, width } = self.output;
        let joined = lowering.scratch("embedding and residual", Extent::per_token(4 * streams * width));
        // The table may be across the link, where a chunk's look-ups take longer than all the rest.
        let own_streams = if lowering.pass.prefill { streams } else { 1 };
        let join = with_table(
            row_kernel(lowering, "draft_input", "rows/draft_input", self.output)?,
            self.history,
            self.table,
            self.images,
        )
        .float("EPSILON", self.epsilon)
        .constant("RING_LENGTH", HIDDEN_RING_LENGTH)
        .read("EMBEDDING_NORM_WEIGHT", self.embedding_norm)
        .read("HIDDEN_NORM_WEIGHT", self.hidden_norm)
        .read("HIDDEN_RING", self.ring)
        .read("HIDDEN", self.hidden)
        .write("JOINED", joined)
        .constant("OWN_STREAMS", own_streams)
        .launch(lowering.blocks(1, 1), streams / own_streams, 1)?;
        let mut calls = vec![looking_up(join, self.output)];
        let joined = &mut gemm::Input::new(joined, streams * self.matrix.shape.columns);
        calls.extend(matmul::linear(lowering, joined, &[Projection { matrix: self.matrix, output }], 1.0, streams)?);
        Ok(calls)
    }
}

impl Lower for RmsNorm {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        Ok(vec![norm(lowering, self)?])
    }
}

impl Lower for NgramGather {
    fn lower(&self, _: &mut Lowering) -> Calls {
        Err(Unsupported("the n-gram table is read on the host".into()))
    }
}
