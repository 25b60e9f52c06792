//! Linear layers, and a decode step's GEMVs with dense matrices.

use super::gemm::{self, Activations, Input};
use super::kernel::Kernel;
use super::lowering::Lowering;
use super::tuning::{GemvConfig, is_float};
use super::{Call, Calls, Lower, Unsupported, require_multiple};
use strata_plan::op::{Linear, LinearAdd, Matrix, Projection, Residual, Shape, Update};
use strata_plan::{BufferId, Extent};
use strata_quant::layout::{Layout, tiles};

/// `silu(gate input) * (up input)`.
#[derive(Clone, Copy)]
pub struct SwiGlu {
    pub gate: Matrix,
    pub up: Matrix,
    pub output: Activations,
}

/// With `copies` above 1, each token has that many rows of input and of output.
///
/// These never take int8. Their input is the normalised residual, whose outliers would set the scale, and they feed
/// routing and recurrent state, where errors last.
pub fn linear(
    lowering: &mut Lowering,
    input: &mut Input,
    projections: &[Projection],
    scale: f32,
    copies: u32,
) -> Calls {
    if !lowering.pass.prefill {
        return Ok(vec![gemv(lowering, input.halves, projections, None, scale, copies)?]);
    }
    let mut calls = Vec::new();
    for &product in projections {
        let input = input.read_as(lowering, lowering.tuning.f16_format(&[product.matrix.shape]), &mut calls)?;
        calls.push(gemm::linear(lowering, input, product, scale, copies)?);
    }
    Ok(calls)
}

pub fn linear_add(lowering: &mut Lowering, input: Activations, matrix: Matrix, update: Update) -> Calls {
    require_multiple("the residual's width", update.residual.width, 32)?;
    if lowering.pass.prefill {
        let output = lowering.scratch("result", Extent::per_token(4 * matrix.shape.rows));
        let product = gemm::linear(lowering, input, Projection { matrix, output }, 1.0, 1)?;
        return Ok(vec![product, combine(lowering, update, Some(output), None, None)?]);
    }
    let config = lowering.tuning.update_gemv(matrix.shape, lowering.decode_tokens());
    let staged_bytes = lowering.tuning.staged_bytes(&[matrix.shape]);
    let call = gemv_kernel(lowering, "project_add", "decode/project_add", config)
        .matrix("Weights", "WEIGHTS", matrix)
        .read("INPUT", input.buffer)
        .updates(update)
        .constant("STAGED", staged_bytes > 0)
        .shared("STAGED", staged_bytes)
        .shared("SUMS", 64 * config.warps * lowering.decode_tokens())
        .call([tiles(matrix.shape), 1, 1])?;
    Ok(vec![call])
}

pub fn gemv_kernel<'a>(
    lowering: &'a Lowering,
    name: &'static str,
    file: &'static str,
    config: GemvConfig,
) -> Kernel<'a> {
    lowering
        .kernel(name, file, 32 * config.warps)
        .registers(config.registers)
        .constant("WEIGHT_REGISTERS", config.weight_registers)
        .constant("TOKENS", lowering.decode_tokens())
        .note(format_args!("window {}", lowering.decode_tokens()))
}

pub fn gemv(
    lowering: &Lowering,
    input: BufferId,
    projections: &[Projection],
    swiglu: Option<SwiGlu>,
    scale: f32,
    copies: u32,
) -> Result<Call, Unsupported> {
    // Blocks start in order, so those that run longest go first.
    let mut projections = projections.to_vec();
    projections.sort_by_key(|product| std::cmp::Reverse(Layout::of(product.matrix.shape.format).code_lines));
    let linear_shapes = projections.iter().map(|product| product.matrix.shape);
    let shapes: Vec<_> =
        linear_shapes.clone().chain(swiglu.iter().flat_map(|swiglu| [swiglu.gate.shape, swiglu.up.shape])).collect();
    let part_shapes = linear_shapes.chain(swiglu.map(|swiglu| swiglu.gate.shape));
    let all_tiles: u32 = part_shapes.clone().map(tiles).sum();
    let mut config = lowering.tuning.gemv(&shapes, 1, all_tiles * copies, lowering.decode_tokens());
    if swiglu.is_some() {
        config.weight_registers /= 2;
    }
    // One tile of floats has as many bytes as several others.
    let share = |shape: Shape, most: u32| if is_float(&shape) { 1 } else { most };
    let blocks = |most| part_shapes.clone().map(|shape| tiles(shape).div_ceil(share(shape, most))).sum::<u32>();
    let sums_bytes = (1 + u32::from(swiglu.is_some())) * 64 * config.warps * lowering.decode_tokens();
    let config = lowering.tuning.with_tiles(config, sums_bytes, |most| blocks(most) * copies);
    let name = if swiglu.is_some() {
        "route_and_gate_up"
    } else if all_tiles > 4096 {
        "project_head"
    } else {
        "project"
    };
    let mut kernel = gemv_kernel(lowering, name, "decode/project", config)
        .constant("COPIES", copies)
        .float("SCALE", scale)
        .read("INPUT", input)
        .shared("SUMS", config.tiles * sums_bytes);
    let mut parts = Vec::new();
    for (i, product) in projections.iter().enumerate() {
        kernel = kernel
            .matrix(&format!("Matrix{i}"), &format!("MATRIX_{i}"), product.matrix)
            .write(&format!("OUTPUT_{i}"), product.output);
        let tiles = share(product.matrix.shape, config.tiles);
        parts.push(format!("linear<Matrix{i}, {tiles}>(memory, block, MATRIX_{i}, OUTPUT_{i})"));
    }
    if let Some(SwiGlu { gate, up, output }) = swiglu {
        kernel = kernel.matrix("Gate", "GATE", gate).matrix("Up", "UP", up).write("HIDDEN", output.buffer);
        parts.push(format!("swiglu<Gate, Up, {}>(memory, block, GATE, UP, HIDDEN)", share(gate.shape, config.tiles)));
    }
    kernel.line(format_args!("#define EACH_PART {}", parts.join(" || "))).call([blocks(config.tiles), copies, 1])
}

/// The experts' results are stored as f16, divided by this so that a trained model's outliers stay in range.
pub const ROUTED_SCALE: f32 = 16.0;

/// `routed` is the experts' results and how many each token has.
pub fn combine(
    lowering: &Lowering,
    update: Update,
    dense: Option<BufferId>,
    dense_gate: Option<BufferId>,
    routed: Option<(BufferId, u32)>,
) -> Result<Call, Unsupported> {
    let (Residual { streams, width, .. }, norm) = (update.residual, lowering.pass.next_norm);
    let threads = lowering.tuning.row_threads(width);
    let held = 4 * streams * width.div_ceil(4 * threads);
    let kernel = lowering
        .kernel("combine", "prefill/combine", threads)
        // Unasked, the compiler takes so many that a block is alone, and nothing loads while it sums.
        .registers((held + lowering.tuning.table.combine_extra_registers).next_multiple_of(8))
        .shared("ROOM", threads / 8)
        .updates(update)
        .read("DENSE", dense)
        .read("DENSE_GATE", dense_gate)
        .read("ROUTED", routed.map(|(buffer, _)| buffer))
        .constant("USED", routed.map_or(0, |(_, used)| used))
        .float("ROUTED_SCALE", ROUTED_SCALE)
        .read("NORM_WEIGHT", norm.map(|norm| norm.norm_weight))
        .write("NORMALISED", norm.map(|norm| norm.output))
        .float("EPSILON", norm.map_or(0.0, |norm| norm.epsilon))
        .note(if routed.is_some() { "with experts" } else { "dense" });
    if norm.is_some() { kernel.note("with the next norm") } else { kernel }.launch(lowering.blocks(1, 1), 1, 1)
}

impl Lower for Linear {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let columns = self.projections.first().map_or(0, |product| product.matrix.shape.columns);
        linear(lowering, &mut Input::new(self.input, columns), &self.projections, self.scale, 1)
    }
}

impl Lower for LinearAdd {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let (shape, mut calls) = (self.matrix.shape, Vec::new());
        let format = lowering.tuning.format(&[shape]);
        let input = Input::new(self.input, shape.columns).read_as(lowering, format, &mut calls)?;
        calls.extend(linear_add(lowering, input, self.matrix, self.update)?);
        Ok(calls)
    }
}
