//! A prefill chunk's matmuls with dense matrices, and what every GEMM kernel has in common.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::matmul::SwiGlu;
use super::tuning::GemmConfig;
use super::{Call, Unsupported};
use strata_plan::op::Projection;
use strata_plan::{BufferId, Extent};
use strata_quant::layout::tiles;

/// For 128 columns; see `prefill/int8_rows.cuh`.
pub const INT8_STEP_BYTES: u32 = 144;
/// Of shared memory, for each warp of an int8 GEMM.
pub const TRANSPOSE_BYTES: u32 = 5 * 32 * 16;

/// How a GEMM takes its activations, which decides the instruction that it multiplies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F16,
    /// f16 for wgmma; see `prefill/interleaved_rows.cuh`.
    Interleaved,
    Int8,
}

/// Rows that a GEMM reads, or that a SwiGLU writes.
#[derive(Clone, Copy)]
pub struct Activations {
    pub buffer: BufferId,
    pub format: Format,
}

impl Activations {
    /// Scratch for `rows` rows of each token.
    pub fn scratch(lowering: &mut Lowering, name: &str, rows: u32, columns: u32, format: Format) -> Self {
        let row_bytes = if format == Format::Int8 { columns.div_ceil(128) * INT8_STEP_BYTES } else { 2 * columns };
        Self { buffer: lowering.scratch(name, Extent::per_token(rows * row_bytes)), format }
    }
}

/// An operation's f16 input, which is converted once for all its GEMMs that want that.
pub struct Input {
    pub halves: BufferId,
    /// Of a token, in all its rows.
    columns: u32,
    converted: Option<Activations>,
}

impl Input {
    pub fn new(halves: BufferId, columns: u32) -> Self {
        Self { halves, columns, converted: None }
    }

    /// Adds the launch that converts it to `calls`, if this is the first to need it.
    pub fn read_as(
        &mut self,
        lowering: &mut Lowering,
        format: Format,
        calls: &mut Vec<Call>,
    ) -> Result<Activations, Unsupported> {
        let (name, file, scratch) = match format {
            Format::F16 => return Ok(Activations { buffer: self.halves, format }),
            Format::Interleaved => ("interleave", "prefill/interleave", "interleaved input"),
            Format::Int8 => ("quantise", "prefill/quantise", "int8 input"),
        };
        if let Some(converted) = self.converted.filter(|converted| converted.format == format) {
            return Ok(converted);
        }
        let (threads, rounds) = (256, 4);
        let converted = Activations::scratch(lowering, scratch, 1, self.columns, format);
        calls.push(
            lowering
                .kernel(name, file, threads)
                .read("INPUT", self.halves)
                .write("OUTPUT", converted.buffer)
                .constant("COLUMNS", self.columns)
                .constant("ROUNDS", rounds)
                .note(self.columns)
                .launch(lowering.blocks(self.columns.div_ceil(128), rounds * threads / 16), 1, 1)?,
        );
        Ok(*self.converted.insert(converted))
    }
}

/// With `ragged`, blocks often have few of their tokens.
pub fn kernel<'a>(
    lowering: &'a Lowering,
    name: &'static str,
    file: &'static str,
    config: GemmConfig,
    ragged: bool,
) -> Kernel<'a> {
    let kernel = lowering
        .kernel(name, file, 32 * config.warps)
        .registers(config.registers)
        .line(format_args!("#define INT8 {}", u32::from(config.format == Format::Int8)))
        .line(format_args!("#define WARPGROUPS {}", u32::from(config.format == Format::Interleaved)))
        .constant("TOKENS", config.tokens)
        .constant("STAGES", config.stages)
        .shared("STAGES", config.stage_bytes());
    match config.format {
        // Ragged loops lack the registers to wait midway.
        Format::F16 => kernel.constant("RAGGED", ragged).constant("WAITS_MIDWAY", config.can_wait_midway && !ragged),
        Format::Interleaved => kernel.constant("RAGGED", ragged).note("wgmma"),
        Format::Int8 => kernel
            .constant("RAGGED_TOKENS", if ragged { 16 } else { config.tokens / 2 })
            .shared("TRANSPOSE", config.warps * TRANSPOSE_BYTES),
    }
}

/// The arguments of `prefill/batch.cuh` where tokens come in order.
pub fn in_order(kernel: Kernel, copies: u32) -> Kernel {
    kernel
        .constant("COPIES", copies)
        .line("constexpr u32 BATCHES = ABSENT, FIRST_BATCHES = ABSENT, ORDER = ABSENT, EXPERT_WEIGHTS = ABSENT;")
        .line("constexpr u32 EXPERTS = 0, USED = 1, EXPERT_BYTES = 0, MATRIX_AT = 0, UP_AT = 0;")
        .line("constexpr u32 ASSIGNMENTS_AT = 0, ASSIGNMENTS_BYTES = 0;")
}

pub fn linear(
    lowering: &Lowering,
    input: Activations,
    product: Projection,
    scale: f32,
    copies: u32,
) -> Result<Call, Unsupported> {
    let shape = product.matrix.shape;
    let config = lowering.tuning.linear_gemm(input.format, shape);
    let name = if input.format == Format::Int8 { "chunk_project_int8" } else { "chunk_project" };
    in_order(kernel(lowering, name, "prefill/project", config, false), copies)
        .matrix("Weights", "WEIGHTS", product.matrix)
        .float("SCALE", scale)
        .read("INPUT", input.buffer)
        .write("OUTPUT", product.output)
        .launch(tiles(shape).div_ceil(2 * config.warps), lowering.blocks(copies, config.tokens), 1)
}

/// Its output has the format of its input.
pub fn swiglu(
    lowering: &Lowering,
    input: Activations,
    SwiGlu { gate, up, output }: SwiGlu,
) -> Result<Call, Unsupported> {
    let config = lowering.tuning.swiglu_gemm(input.format, [gate.shape, up.shape]);
    let name = if input.format == Format::Int8 { "chunk_gate_up_int8" } else { "chunk_gate_up" };
    in_order(kernel(lowering, name, "prefill/gate_up", config, false), 1)
        .matrix("Gate", "WEIGHTS", gate)
        .matrix("Up", "UP_WEIGHTS", up)
        .read("INPUT", input.buffer)
        .write("OUTPUT", output.buffer)
        .launch(tiles(gate.shape).div_ceil(config.warps), lowering.blocks(1, config.tokens), 1)
}
