//! What each layer of a plan does for one decode step and for one prefill chunk, whichever GPU has it.

use super::DEPTH;
use crate::explain::traffic;
use std::collections::BTreeMap;
use strata_plan::op::{Attention, Op, Routed, Shape};
use strata_plan::{Action, BufferId, Place, Plan, Program, ProgramKind, Queue, Role, Step, WeightType};
use strata_quant::layout::expert_bytes;

#[derive(Clone, Default)]
pub(super) struct Layer {
    pub decode: Run,
    pub prefill: Run,
    /// Absent from a dense layer.
    pub experts: Option<Experts>,
}

#[derive(Clone, Default)]
pub(super) struct Run {
    pub kernels: Vec<Kernel>,
    /// Operations that the CPU runs whole.
    pub on_cpu: Vec<Kernel>,
    /// On the GPU, with the heads padded to whole tiles, and on the CPU.
    pub attention_flops: f64,
    pub cpu_attention_flops: f64,
    /// Of a paged KV cache, and of what the host looks up.
    pub link_bytes: f64,
}

/// A launch, or a whole operation on the CPU.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub bytes: f64,
    pub flops: f64,
    pub dependent: bool,
    pub instruction: Instruction,
    /// On the CPU, the share of its weights that are looked up in a codebook, which is slow.
    pub codebook_share: f64,
}

/// What a GEMM multiplies with.
#[derive(Clone, Copy)]
pub(super) enum Instruction {
    F16,
    Int8,
    Wgmma,
}

#[derive(Clone, Copy)]
pub(super) struct Experts {
    pub count: f64,
    /// For each token.
    pub used: f64,
    pub bytes_each: f64,
    pub codebook_share: f64,
    /// Where they are if they are offloaded, and the share of them that is pinned there.
    pub home: Place,
    pub pinned: f64,
    /// The share of them that is cached beyond that of the GPU's layer with the fewest slots.
    pub extra_cached: f64,
}

/// The trunk's `layers`, and then the head with the draft block.
pub(super) fn survey(plan: &Plan, layers: usize) -> Vec<Layer> {
    let mut all = vec![Layer::default(); layers + 1];
    let program = |kind| plan.programs.iter().find(|each| each.kind == kind).expect("every plan has one");
    let (depth, extra_cached) = (DEPTH.min(plan.model.context), extra_cached(plan));
    for program in [ProgramKind::Decode, ProgramKind::Prefill].map(program) {
        let prefill = program.kind == ProgramKind::Prefill;
        // A prompt's middle chunk stands for them all.
        let tokens = if prefill { program.capacity.min(depth) } else { 1 };
        let position = if prefill { (depth - tokens) / 2 } else { depth - 1 };
        let mut last = None;
        for step in &program.steps {
            let Some(index) = step.operation else { continue };
            let operation = &program.operations[index as usize];
            let layer = &mut all[operation.layer.map_or(layers, |layer| layers.min(layer as usize))];
            let run = if prefill { &mut layer.prefill } else { &mut layer.decode };
            match &step.action {
                Action::Copy => run.link_bytes += step.accesses[0].extent.at(position, tokens) as f64,
                Action::Host => run.on_cpu.extend(kernel(plan, program, step, position, tokens)),
                _ => run.kernels.extend(kernel(plan, program, step, position, tokens)),
            }
            if last.replace(index) == Some(index) {
                continue;
            }
            if let Op::Attention(op) = &operation.op {
                let (tile, flops) = match step.queue {
                    Queue::Host => (1, &mut run.cpu_attention_flops),
                    // FlashAttention fills its tiles with neighbouring tokens.
                    Queue::Gpu { .. } if prefill && op.indexer.is_none() => (1, &mut run.attention_flops),
                    Queue::Gpu { .. } => (16, &mut run.attention_flops),
                };
                *flops += f64::from(tokens) * attention_flops(op, position + tokens / 2 + 1, tile);
                run.link_bytes += if prefill { 0.0 } else { missing_page_bytes(op, depth) };
            }
            layer.experts = layer.experts.or(operation.op.routed().map(|routed| experts(plan, routed, &extra_cached)));
        }
    }
    all
}

fn kernel(plan: &Plan, program: &Program, step: &Step, position: u32, tokens: u32) -> Option<Kernel> {
    match &step.action {
        Action::Launch(launch) => {
            // What is read more than once comes from the GPU's own caches.
            let reach: u64 = step.accesses.iter().map(|access| access.extent.at(position, tokens)).sum();
            let bytes = launch.traffic.at(position, tokens).min(2 * reach) as f64;
            let flops = launch.flops_per_token as f64 * f64::from(tokens);
            let instruction = match &plan.kernels[launch.kernel as usize] {
                kernel if kernel.multiplies_int8() => Instruction::Int8,
                kernel if kernel.uses_wgmma() => Instruction::Wgmma,
                _ => Instruction::F16,
            };
            Some(Kernel { bytes, flops, dependent: launch.dependent, instruction, codebook_share: 0.0 })
        }
        Action::Host => {
            let matrices = matrices(&program.operations[step.operation? as usize].op);
            let bytes = match program.kind {
                ProgramKind::Prefill => {
                    let is_weight = |id: usize| matches!(&plan.buffers[id].role, Role::Weight(each) if !each.in_place);
                    let weights = step.accesses.iter().filter(|access| is_weight(access.buffer.index()));
                    weights.map(|access| access.extent.fixed).sum()
                }
                _ => traffic(plan, program, step, position),
            };
            let flops = 2.0 * f64::from(tokens) * matrices.iter().map(weights).sum::<f64>();
            Some(Kernel {
                bytes: bytes as f64,
                flops,
                dependent: false,
                instruction: Instruction::F16,
                codebook_share: codebook_share(&matrices),
            })
        }
        _ => None,
    }
}

/// What a token is multiplied by, and how many times.
fn matrices(op: &Op) -> Vec<(Shape, u32)> {
    match op {
        Op::Linear(op) => op.projections.iter().map(|each| (each.matrix.shape, 1)).collect(),
        Op::LinearAdd(op) => vec![(op.matrix.shape, 1)],
        Op::HyperConnection(op) => vec![(op.down.shape, 1), (op.up.shape, 1)],
        Op::FeedForward(op) => {
            let dense = op.dense.iter().flat_map(|dense| [dense.gate, dense.up, dense.down]);
            dense.map(|matrix| (matrix.shape, 1)).chain(op.routed.iter().flat_map(routed_matrices)).collect()
        }
        _ => Vec::new(),
    }
}

fn routed_matrices(routed: &Routed) -> [(Shape, u32); 3] {
    [routed.gate, routed.up, routed.down].map(|shape| (shape, routed.used))
}

fn weights(&(shape, times): &(Shape, u32)) -> f64 {
    f64::from(times) * f64::from(shape.rows) * f64::from(shape.columns)
}

fn codebook_share(matrices: &[(Shape, u32)]) -> f64 {
    use WeightType::*;
    let is_looked_up = |format| matches!(format, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S);
    let looked_up = matrices.iter().filter(|(shape, _)| is_looked_up(shape.format));
    looked_up.map(weights).sum::<f64>() / matrices.iter().map(weights).sum::<f64>().max(1.0)
}

/// By each offloaded weight.
fn extra_cached(plan: &Plan) -> BTreeMap<BufferId, f64> {
    let caches = plan.buffers.iter().filter_map(|buffer| {
        let Role::Slots { experts, .. } = buffer.role else { return None };
        Some((experts, buffer.arena, buffer.bytes as f64 / plan.buffers[experts.index()].bytes as f64))
    });
    let (caches, mut extra): (Vec<_>, _) = (caches.collect(), BTreeMap::new());
    for &(experts, arena, share) in &caches {
        let least = caches.iter().filter(|other| other.1 == arena).map(|other| other.2).fold(share, f64::min);
        *extra.entry(experts).or_default() += share - least;
    }
    extra
}

fn experts(plan: &Plan, routed: &Routed, extra_cached: &BTreeMap<BufferId, f64>) -> Experts {
    let arena = &plan.arenas[plan.buffers[routed.experts.index()].arena as usize];
    Experts {
        count: routed.router.shape.rows.into(),
        used: routed.used.into(),
        bytes_each: expert_bytes(routed) as f64,
        codebook_share: codebook_share(&routed_matrices(routed)),
        home: arena.place,
        pinned: if let Place::Gpu { .. } = arena.place { 1.0 } else { arena.pinned_share() },
        extra_cached: extra_cached.get(&routed.experts).copied().unwrap_or(0.0),
    }
}

/// The positions that a token attends to, of the `seen` up to its own.
fn attended(op: &Attention, seen: u32) -> u32 {
    let Some(queries) = &op.queries else { return 0 };
    let selection = queries.selection.as_ref().zip(op.indexer.as_ref());
    selection.map_or(seen, |(selection, indexer)| seen.min(selection.kept * indexer.block))
}

/// For one token. The query heads that share a key head are computed `tile` at a time.
fn attention_flops(op: &Attention, seen: u32, tile: u32) -> f64 {
    let heads = op.queries.as_ref().map_or(0, |queries| queries.heads);
    let padded = op.kv_heads * (heads / op.kv_heads).next_multiple_of(tile);
    4.0 * f64::from(padded) * f64::from(op.head_width) * f64::from(attended(op, seen))
}

/// For one token, if it were as likely to select any block as another.
fn missing_page_bytes(op: &Attention, depth: u32) -> f64 {
    let Some((paging, indexer)) = op.paging.zip(op.indexer.as_ref()) else { return 0.0 };
    let missing = depth.saturating_sub(paging.pages * indexer.block);
    f64::from(missing) / f64::from(depth) * f64::from(attended(op, depth)) * f64::from(op.entry_bytes())
}
