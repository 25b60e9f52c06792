//! Products with dense matrices, and what every product kernel has in common.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::tuning::{Panel, Split};
use super::{Call, Calls, Unsupported, require_multiple};
use crate::weights::layout::{Layout, tiles};
use strata_plan::op::{Matrix, Product, Update};
use strata_plan::{BufferId, Extent};

/// `silu(gate input) * (up input)`, as f16.
#[derive(Clone, Copy)]
pub struct Gated {
    pub gate: Matrix,
    pub up: Matrix,
    pub output: BufferId,
}

/// With `copies` above 1, each token has that many rows of input and of output.
pub fn project(lowering: &Lowering, input: BufferId, products: &[Product], scale: f32, copies: u32) -> Calls {
    if lowering.pass.chunk {
        products.iter().map(|product| chunk_project(lowering, input, *product, scale, copies)).collect()
    } else {
        Ok(vec![window_project(lowering, input, products, None, scale, copies)?])
    }
}

pub fn project_add(lowering: &mut Lowering, input: BufferId, matrix: Matrix, update: Update) -> Calls {
    require_multiple("the residual's width", update.residual.width, 32)?;
    if lowering.pass.chunk {
        let output = lowering.scratch("result", Extent::per_token(4 * matrix.shape.rows));
        let product = chunk_project(lowering, input, Product { matrix, output }, 1.0, 1)?;
        return Ok(vec![product, combine(lowering, update, Some(output), None, None)?]);
    }
    let split = lowering.tuning.split(&[matrix.shape], 1, tiles(matrix.shape), 1);
    let staged_bytes = lowering.tuning.staged_bytes(&[matrix.shape]);
    let call = window_kernel(lowering, "project_add", "window/project_add", split)
        .matrix("Weights", "WEIGHTS", matrix)
        .read("INPUT", input)
        .updates(update)
        .constant("STAGED", staged_bytes > 0)
        .shared("STAGED_AT", staged_bytes)
        .shared("SUMS_AT", 64 * split.warps * lowering.window_tokens())
        .call([tiles(matrix.shape), 1, 1])?;
    Ok(vec![call])
}

pub fn window_kernel<'a>(lowering: &'a Lowering, name: &'static str, file: &'static str, split: Split) -> Kernel<'a> {
    lowering
        .kernel(name, file, 32 * split.warps)
        .registers(split.registers)
        .constant("WEIGHT_REGISTERS", split.weight_registers)
        .constant("TOKENS", lowering.window_tokens())
        .note(format_args!("window {}", lowering.window_tokens()))
}

pub fn window_project(
    lowering: &Lowering,
    input: BufferId,
    products: &[Product],
    gated: Option<Gated>,
    scale: f32,
    copies: u32,
) -> Result<Call, Unsupported> {
    // Blocks start in order, so those that run longest go first.
    let mut products = products.to_vec();
    products.sort_by_key(|product| std::cmp::Reverse(Layout::of(product.matrix.shape.format).code_lines));
    let plain_shapes = products.iter().map(|product| product.matrix.shape);
    let shapes: Vec<_> =
        plain_shapes.clone().chain(gated.iter().flat_map(|gated| [gated.gate.shape, gated.up.shape])).collect();
    let all_tiles: u32 = plain_shapes.chain(gated.map(|gated| gated.gate.shape)).map(tiles).sum();
    let mut split = lowering.tuning.split(&shapes, 1, all_tiles * copies, lowering.window_tokens());
    if gated.is_some() {
        split.weight_registers /= 2;
    }
    let name = if gated.is_some() {
        "route_and_gate_up"
    } else if all_tiles > 4096 {
        "project_head"
    } else {
        "project"
    };
    let mut kernel = window_kernel(lowering, name, "window/project", split)
        .constant("COPIES", copies)
        .float("SCALE", scale)
        .read("INPUT", input)
        .shared("SUMS_AT", (1 + u32::from(gated.is_some())) * 64 * split.warps * lowering.window_tokens());
    let mut parts = Vec::new();
    for (i, product) in products.iter().enumerate() {
        kernel = kernel
            .matrix(&format!("Matrix{i}"), &format!("MATRIX_{i}"), product.matrix)
            .write(&format!("OUTPUT_{i}"), product.output);
        parts.push(format!("plain<Matrix{i}>(memory, block, MATRIX_{i}, OUTPUT_{i})"));
    }
    if let Some(Gated { gate, up, output }) = gated {
        kernel = kernel.matrix("Gate", "GATE", gate).matrix("Up", "UP", up).write("HIDDEN", output);
        parts.push("gated<Gate, Up>(memory, block, GATE, UP, HIDDEN)".into());
    }
    kernel.line(format_args!("#define EACH_PART {}", parts.join(" || "))).call([all_tiles, copies, 1])
}

pub fn panel_kernel<'a>(
    lowering: &'a Lowering,
    name: &'static str,
    file: &'static str,
    panel: Panel,
    ragged: bool,
) -> Kernel<'a> {
    lowering
        .kernel(name, file, 32 * panel.warps)
        .registers(panel.registers)
        .constant("TOKENS", panel.tokens)
        .constant("STAGES", panel.stages)
        .constant("RAGGED", ragged)
}

/// The arguments of `chunk/batch.cuh` where tokens come in order.
fn in_order(kernel: Kernel, panel: Panel, copies: u32) -> Kernel {
    kernel
        .shared("STAGES_AT", panel.stage_bytes())
        .constant("COPIES", copies)
        .line("constexpr u32 BATCHES = ABSENT, ORDER = ABSENT, EXPERT_WEIGHTS = ABSENT;")
        .line("constexpr u32 EXPERTS = 0, USED = 1, EXPERT_BYTES = 0, MATRIX_AT = 0, UP_AT = 0, PICKS_AT = 0;")
}

pub fn chunk_project(
    lowering: &Lowering,
    input: BufferId,
    product: Product,
    scale: f32,
    copies: u32,
) -> Result<Call, Unsupported> {
    let shape = product.matrix.shape;
    let panel = lowering.tuning.dense_panel(&[shape], tiles(shape).div_ceil(2));
    in_order(panel_kernel(lowering, "chunk_project", "chunk/project", panel, false), panel, copies)
        .matrix("Weights", "WEIGHTS", product.matrix)
        .float("SCALE", scale)
        .read("INPUT", input)
        .write("OUTPUT", product.output)
        .launch(tiles(shape).div_ceil(2 * panel.warps), lowering.blocks(copies, panel.tokens), 1)
}

pub fn chunk_gated(
    lowering: &Lowering,
    input: BufferId,
    Gated { gate, up, output }: Gated,
) -> Result<Call, Unsupported> {
    let panel = lowering.tuning.dense_panel(&[gate.shape, up.shape], tiles(gate.shape));
    in_order(panel_kernel(lowering, "chunk_gate_up", "chunk/gate_up", panel, false), panel, 1)
        .matrix("Gate", "WEIGHTS", gate)
        .matrix("Up", "UP_WEIGHTS", up)
        .read("INPUT", input)
        .write("OUTPUT", output)
        .launch(tiles(gate.shape).div_ceil(panel.warps), lowering.blocks(1, panel.tokens), 1)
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
    lowering
        .kernel("combine", "chunk/combine", 256)
        .updates(update)
        .read("DENSE", dense)
        .read("DENSE_GATE", dense_gate)
        .read("ROUTED", routed.map(|(buffer, _)| buffer))
        .constant("USED", routed.map_or(0, |(_, used)| used))
        .float("ROUTED_SCALE", ROUTED_SCALE)
        .note(if routed.is_some() { "with experts" } else { "dense" })
        .launch(lowering.blocks(update.residual.width / 4, 256), 1, 1)
}
