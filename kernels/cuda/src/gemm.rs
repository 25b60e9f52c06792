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

/// Rows that a GEMM reads, or that a SwiGLU writes.
#[derive(Clone, Copy)]
pub struct Activations {
    pub buffer: BufferId,
    /// Otherwise they are f16.
    pub is_int8: bool,
}

impl Activations {
    pub fn f16(buffer: BufferId) -> Self {
        Self { buffer, is_int8: false }
    }

    /// Scratch for `rows` rows of each token.
    pub fn scratch(lowering: &mut Lowering, name: &str, rows: u32, columns: u32, is_int8: bool) -> Self {
        let row_bytes = if is_int8 { columns.div_ceil(128) * INT8_STEP_BYTES } else { 2 * columns };
        Self { buffer: lowering.scratch(name, Extent::per_token(rows * row_bytes)), is_int8 }
    }
}

/// An operation's f16 input, which is quantised once for all its GEMMs that want that.
pub struct Input {
    halves: BufferId,
    columns: u32,
    quantised: Option<Activations>,
}

impl Input {
    pub fn new(halves: BufferId, columns: u32) -> Self {
        Self { halves, columns, quantised: None }
    }

    /// Adds the launch that quantises it to `calls`, if this is the first to need it.
    pub fn read_as(
        &mut self,
        lowering: &mut Lowering,
        is_int8: bool,
        calls: &mut Vec<Call>,
    ) -> Result<Activations, Unsupported> {
        if !is_int8 {
            return Ok(Activations::f16(self.halves));
        }
        if let Some(quantised) = self.quantised {
            return Ok(quantised);
        }
        let (threads, rounds) = (256, 4);
        let quantised = Activations::scratch(lowering, "int8 input", 1, self.columns, true);
        calls.push(
            lowering
                .kernel("quantise", "prefill/quantise", threads)
                .read("INPUT", self.halves)
                .write("OUTPUT", quantised.buffer)
                .constant("COLUMNS", self.columns)
                .constant("ROUNDS", rounds)
                .note(self.columns)
                .launch(lowering.blocks(self.columns.div_ceil(128), rounds * threads / 16), 1, 1)?,
        );
        Ok(*self.quantised.insert(quantised))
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
        .line(format_args!("#define INT8 {}", u32::from(config.is_int8)))
        .constant("TOKENS", config.tokens)
        .constant("STAGES", config.stages)
        .shared("STAGES", config.stage_bytes());
    if config.is_int8 {
        return kernel
            .constant("RAGGED_TOKENS", if ragged { 16 } else { config.tokens / 2 })
            .shared("TRANSPOSE", config.warps * TRANSPOSE_BYTES);
    }
    // Ragged loops lack the registers to wait midway.
    kernel.constant("RAGGED", ragged).constant("WAITS_MIDWAY", config.can_wait_midway && !ragged)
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
    let config = match input.is_int8 {
        true => lowering.tuning.int8_linear(shape),
        false => lowering.tuning.dense_gemm(&[shape], tiles(shape).div_ceil(2)),
    };
    let name = if input.is_int8 { "chunk_project_int8" } else { "chunk_project" };
    in_order(kernel(lowering, name, "prefill/project", config, false), copies)
        .matrix("Weights", "WEIGHTS", product.matrix)
        .float("SCALE", scale)
        .read("INPUT", input.buffer)
        .write("OUTPUT", product.output)
        .launch(tiles(shape).div_ceil(2 * config.warps), lowering.blocks(copies, config.tokens), 1)
}

/// Its output has the type of its input.
pub fn swiglu(
    lowering: &Lowering,
    input: Activations,
    SwiGlu { gate, up, output }: SwiGlu,
) -> Result<Call, Unsupported> {
    let config = match input.is_int8 {
        true => lowering.tuning.int8_swiglu(&[gate.shape, up.shape]),
        false => lowering.tuning.dense_gemm(&[gate.shape, up.shape], tiles(gate.shape)),
    };
    let name = if input.is_int8 { "chunk_gate_up_int8" } else { "chunk_gate_up" };
    in_order(kernel(lowering, name, "prefill/gate_up", config, false), 1)
        .matrix("Gate", "WEIGHTS", gate)
        .matrix("Up", "UP_WEIGHTS", up)
        .read("INPUT", input.buffer)
        .write("OUTPUT", output.buffer)
        .launch(tiles(gate.shape).div_ceil(config.warps), lowering.blocks(1, config.tokens), 1)
}
