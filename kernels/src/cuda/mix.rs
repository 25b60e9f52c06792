//! Hyper-connections.

use super::kernel::staged_codebook_bytes;
use super::lowering::Lowering;
use super::products::{panel_kernel, window_kernel};
use super::tuning::{GATE_RUN_TOKENS, Split};
use super::{Calls, require_at_most, require_multiple, rows};
use crate::weights::layout::tiles;
use strata_plan::Extent;
use strata_plan::op::{Mix, Residual};

pub fn lower(lowering: &mut Lowering, op: &Mix) -> Calls {
    require_multiple("the residual's width", op.input.width, 32)?;
    require_multiple("the hyper-connection's rank", op.down.shape.rows, 32)?;
    require_at_most("the number of residual streams", op.input.streams, 8)?;
    if lowering.pass.chunk { chunk(lowering, op) } else { window(lowering, op) }
}

fn window(lowering: &mut Lowering, op: &Mix) -> Calls {
    let Residual { buffer: residual, streams, width } = op.input;
    let (tokens, rank) = (lowering.window_tokens(), op.down.shape.rows);
    let inject = op.inject.map(|product| product.matrix);
    let down_tiles = tiles(op.down.shape) + u32::from(inject.is_some());
    let down_shapes: Vec<_> = [op.down].into_iter().chain(inject).map(|matrix| matrix.shape).collect();
    let steps = width.div_ceil(128);
    let slices = lowering.tuning.stream_slices(steps);
    let partial = lowering.scratch("low-rank sums", Extent::per_token(streams * slices * down_tiles * 64));
    let squares = lowering.scratch("squares", Extent::per_token(streams * slices * 4));
    let kernel = |name, file, split| {
        window_kernel(lowering, name, file, split)
            .read("RESIDUAL", residual)
            .constant("STREAMS", streams)
            .constant("WIDTH", width)
            .constant("SLICES", slices)
            .constant("PARTIAL_ROWS", 16 * down_tiles)
            .shared("SUMS_AT", 64 * split.warps * tokens)
    };

    let mut split = Split { warps: steps.div_ceil(slices), ..lowering.tuning.split(&down_shapes, 1, 1, 1) };
    split.registers += 4 * (tokens - 1);
    let down = kernel("mix_down", "window/mix_down", split)
        .read("GAIN", op.gain)
        .matrix("Down", "DOWN", op.down)
        .optional_matrix("Inject", "INJECT", inject, "Down")
        .write("PARTIAL", partial)
        .write("SQUARES", squares)
        .shared("STAGED_AT", split.warps * tokens * 2 * (128 + 8))
        .shared("SQUARES_AT", 4 * split.warps * tokens)
        .call([down_tiles, streams * slices, 1])?;

    let parts = rank.div_ceil(128).min(16 / streams).max(tokens.div_ceil(2 * streams));
    let mut split = Split { warps: streams * parts, ..lowering.tuning.split(&[op.up.shape], 1, 1, 1) };
    split.registers += 8;
    let up = kernel("mix_up", "window/mix_up", split)
        .read("GAIN", op.gain)
        .matrix("Up", "UP", op.up)
        .float("EPSILON", op.epsilon)
        .read("PARTIAL", partial)
        .read("SQUARES", squares)
        .write("STREAM_WEIGHTS", op.inject.map(|product| product.output))
        .write("OUTPUT", op.output)
        .shared("STAGED_AT", tokens * 2 * (rank + 8))
        .shared("NORMS_AT", 4 * tokens * streams)
        .call([width / 16, 1, 1])?;
    Ok(vec![down, up])
}

fn chunk(lowering: &mut Lowering, op: &Mix) -> Calls {
    let Residual { streams, width, .. } = op.input;
    let rank = op.down.shape.rows;
    let normalised = lowering.scratch("normalised residual", Extent::per_token(2 * streams * width));
    let low_rank = lowering.scratch("low-rank values", Extent::per_token(2 * rank));
    let norm = rows::norm(lowering, op.input, op.gain, op.epsilon, normalised)?;

    let inject = op.inject.map(|product| product.matrix);
    let shapes: Vec<_> = [op.down].into_iter().chain(inject).map(|matrix| matrix.shape).collect();
    let warps = rank / 32 + u32::from(inject.is_some());
    let panel = lowering.tuning.flat_panel(&shapes, warps);
    let down = panel_kernel(lowering, "chunk_mix_down", "chunk/mix_down", panel, false)
        .shared("STAGES_AT", panel.stage_bytes())
        .matrix("Down", "DOWN", op.down)
        .optional_matrix("Inject", "INJECT", inject, "Down")
        .constant("STREAMS", streams)
        .read("NORMALISED", normalised)
        .write("LOW_RANK", low_rank)
        .write("STREAM_WEIGHTS", op.inject.map(|product| product.output))
        .launch(warps.div_ceil(panel.warps), lowering.blocks(1, panel.tokens), 1)?;

    let parts = 8 / streams;
    let warps = streams * parts;
    let stage_bytes = |tokens| 2 * rank.div_ceil(128) * 256 * tokens;
    let gate_bytes = |tokens| 4 * tokens * (32 * warps + 8);
    let input_bytes = |tokens: u32| (4 * parts * tokens).next_multiple_of(32 * warps) * streams * 16;
    let codebook_bytes = staged_codebook_bytes(op.up.shape.format);
    let tokens = lowering
        .tuning
        .gate_turn(|tokens| stage_bytes(tokens) + gate_bytes(tokens) + input_bytes(tokens) + codebook_bytes);
    let up = lowering
        .kernel("chunk_mix_up", "chunk/mix_up", 32 * warps)
        .constant("TOKENS", tokens)
        .constant("RUN_TOKENS", GATE_RUN_TOKENS)
        .shared("STAGES_AT", stage_bytes(tokens))
        .shared("GATES_AT", gate_bytes(tokens))
        .shared("INPUTS_AT", input_bytes(tokens))
        .matrix("Up", "UP", op.up)
        .constant("STREAMS", streams)
        .constant("WIDTH", width)
        .read("NORMALISED", normalised)
        .read("LOW_RANK", low_rank)
        .write("OUTPUT", op.output)
        .launch(width.div_ceil(32 * parts), lowering.blocks(1, GATE_RUN_TOKENS), 1)?;
    Ok(vec![norm, down, up])
}
