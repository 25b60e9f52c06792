//! Hyper-connections.

use super::gemm;
use super::kernel::staged_codebook_bytes;
use super::lowering::Lowering;
use super::matmul::gemv_kernel;
use super::tuning::GemvConfig;
use super::{Calls, Lower, NewScratch, Pass, require_at_most, require_multiple, rows};
use strata_plan::op::{FeedForward, HyperConnection, LinearAdd, Matrix, Op, Residual, RmsNorm, Shape};
use strata_plan::{BufferId, Extent};
use strata_quant::layout::tiles;

impl Lower for HyperConnection {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        require_multiple("the residual's width", self.input.width, 32)?;
        require_multiple("the hyper-connection's rank", self.down.shape.rows, 32)?;
        require_at_most("the number of residual streams", self.input.streams, 8)?;
        if lowering.pass.prefill { prefill(lowering, self) } else { decode(lowering, self) }
    }
}

fn decode(lowering: &mut Lowering, op: &HyperConnection) -> Calls {
    let Residual { buffer: residual, streams, width } = op.input;
    let (tokens, rank) = (lowering.decode_tokens(), op.down.shape.rows);
    let inject = op.inject.map(|product| product.matrix);
    let down_tiles = tiles(op.down.shape) + u32::from(inject.is_some());
    // A warp takes a single step.
    let one_step = |matrix: Matrix| Shape { columns: 128, ..matrix.shape };
    let down_shapes: Vec<_> = [op.down].into_iter().chain(inject).map(one_step).collect();
    let steps = width.div_ceil(128);
    let slices = lowering.tuning.stream_slices(steps);
    let partial = lowering.scratch("low-rank sums", Extent::per_token(streams * slices * down_tiles * 64));
    let squares = lowering.scratch("squares", Extent::per_token(streams * slices * 4));
    let kernel = |name, file, config| {
        gemv_kernel(lowering, name, file, config)
            .read("RESIDUAL", residual)
            .constant("STREAMS", streams)
            .constant("WIDTH", width)
            .constant("SLICES", slices)
            .constant("PARTIAL_ROWS", 16 * down_tiles)
            .shared("SUMS", 64 * config.warps * tokens)
    };

    let mut config = GemvConfig { warps: steps.div_ceil(slices), ..lowering.tuning.gemv(&down_shapes, 1, 1, 1) };
    config.registers += lowering.tuning.table.hyper_down_row_registers * (tokens - 1);
    let down = kernel("mix_down", "decode/hyper_down", config)
        .read("NORM_WEIGHT", op.norm_weight)
        .matrix("Down", "DOWN", op.down)
        .optional_matrix("Inject", "INJECT", inject, "Down")
        .write("PARTIAL", partial)
        .write("SQUARES", squares)
        .shared("STAGED", config.warps * tokens * 2 * (128 + 8))
        .shared("SQUARES", 8 * config.warps * tokens)
        .call([down_tiles, streams * slices, 1])?;

    let parts =
        rank.div_ceil(128).min(lowering.tuning.table.hyper_up_warps / streams).max(tokens.div_ceil(2 * streams));
    let mut config = GemvConfig { warps: streams * parts, ..lowering.tuning.gemv(&[op.up.shape], 1, 1, 1) };
    config.registers += lowering.tuning.table.hyper_up_extra_registers;
    let up = kernel("mix_up", "decode/hyper_up", config)
        .read("NORM_WEIGHT", op.norm_weight)
        .matrix("Up", "UP", op.up)
        .float("EPSILON", op.epsilon)
        .read("PARTIAL", partial)
        .read("SQUARES", squares)
        .write("STREAM_WEIGHTS", op.inject.map(|product| product.output))
        .write("OUTPUT", op.output)
        .shared("STAGED", tokens * 2 * (rank + 8))
        .shared("NORMS", 4 * tokens * streams)
        .call([width / 16, 1, 1])?;
    Ok(vec![down, up])
}

/// The norm of `next`, if that is a hyper-connection in a chunk, on the residual that `op` ends by updating.
pub fn fusable_norm(op: &Op, next: &Op, pass: &Pass, scratch: NewScratch) -> Option<RmsNorm> {
    let (Op::FeedForward(FeedForward { update, .. }) | Op::LinearAdd(LinearAdd { update, .. })) = op else {
        return None;
    };
    let Op::HyperConnection(next) = next else { return None };
    (pass.prefill && next.input == update.residual).then(|| norm_of(next, scratch(NORMALISED)))
}

const NORMALISED: &str = "normalised residual";

fn norm_of(&HyperConnection { input, norm_weight, epsilon, .. }: &HyperConnection, output: BufferId) -> RmsNorm {
    RmsNorm { input, norm_weight, epsilon, output, output_f32: false }
}

fn prefill(lowering: &mut Lowering, op: &HyperConnection) -> Calls {
    let Residual { streams, width, .. } = op.input;
    let rank = op.down.shape.rows;
    let (normalised, norm) = match lowering.pass.finished_norm {
        Some(norm) => (norm.output, None),
        None => {
            let output = lowering.scratch(NORMALISED, Extent::per_token(2 * streams * width));
            (output, Some(rows::norm(lowering, &norm_of(op, output))?))
        }
    };
    let low_rank = lowering.scratch("low-rank values", Extent::per_token(2 * rank));

    let inject = op.inject.map(|product| product.matrix);
    let shapes: Vec<_> = [op.down].into_iter().chain(inject).map(|matrix| matrix.shape).collect();
    let warps = rank / 32 + u32::from(inject.is_some());
    let config = lowering.tuning.flat_gemm(&shapes, warps);
    let down = gemm::kernel(lowering, "chunk_mix_down", "prefill/hyper_down", config, false)
        .matrix("Down", "DOWN", op.down)
        .optional_matrix("Inject", "INJECT", inject, "Down")
        .constant("STREAMS", streams)
        .read("NORMALISED", normalised)
        .write("LOW_RANK", low_rank)
        .write("STREAM_WEIGHTS", op.inject.map(|product| product.output))
        .launch(warps.div_ceil(config.warps), lowering.blocks(1, config.tokens), 1)?;

    let run_tokens = lowering.tuning.table.hyper_gate_run_tokens;
    let parts = lowering.tuning.table.hyper_gate_warps / streams;
    let warps = streams * parts;
    let stage_bytes = |tokens| 2 * rank.div_ceil(128) * 256 * tokens;
    let gate_bytes = |tokens| 4 * tokens * (32 * warps + 8);
    let input_bytes = |tokens: u32| (4 * parts * tokens).next_multiple_of(32 * warps) * streams * 16;
    let codebook_bytes = staged_codebook_bytes(op.up.shape.format);
    let tokens = lowering
        .tuning
        .gate_tile_tokens(|tokens| stage_bytes(tokens) + gate_bytes(tokens) + input_bytes(tokens) + codebook_bytes);
    let up = lowering
        .kernel("chunk_mix_up", "prefill/hyper_up", 32 * warps)
        .constant("TOKENS", tokens)
        .constant("RUN_TOKENS", run_tokens)
        .shared("STAGES", stage_bytes(tokens))
        .shared("GATES", gate_bytes(tokens))
        .shared("INPUTS", input_bytes(tokens))
        .matrix("Up", "UP", op.up)
        .constant("STREAMS", streams)
        .constant("WIDTH", width)
        .read("NORMALISED", normalised)
        .read("LOW_RANK", low_rank)
        .write("OUTPUT", op.output)
        .launch(width.div_ceil(32 * parts), lowering.blocks(1, run_tokens), 1)?;
    Ok(norm.into_iter().chain([down, up]).collect())
}
