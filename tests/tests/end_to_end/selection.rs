//! Block selection at the end of the longest context, where every score is within 0.05% of every other.

use crate::support::*;
use half::f16;
use std::cmp::Reverse;
use strata_plan::op::Op;
use strata_plan::{BufferId, ProgramKind};
use strata_run::Session;

const CONTEXT: u32 = 262_144;

fn build(gpu: &str) -> Built {
    let model = random_model("qwen4exp", "--layers 2 --attention-interval 2 --attended 2048 --indexer-heads 4");
    Built::new(model, &format!("{gpu} --ctx {CONTEXT} --chunk 32 --conversations 1MiB"))
}

/// Each query is 8 in two components that rope leaves alone, and each key is 1 and `level / 2^22` there. So scores
/// are exact in any order of summation, neighbouring levels are two f32 apart, and about 32 blocks share each.
fn check(session: Session) {
    let (mut executor, mut random) = (session.executor, Rng::with_seed(7));
    let plan = executor.plan.clone();
    for (kind, tokens) in [(ProgramKind::Decode, 1), (ProgramKind::Decode, 8), (ProgramKind::Prefill, 19)] {
        let position = CONTEXT - tokens;
        let run = executor.set_tokens(kind, position, &vec![0; tokens as usize]).unwrap();
        let program = &plan.programs[run.program()];
        let attention = |step: &strata_plan::Step| match &program.operations[step.operation? as usize].op {
            Op::Attention(attention) => Some(attention),
            _ => None,
        };
        let (first, op) =
            program.steps.iter().enumerate().find_map(|(index, step)| Some((index, attention(step)?))).unwrap();
        let (indexer, selection) =
            (op.indexer.as_ref().unwrap(), op.queries.as_ref().unwrap().selection.as_ref().unwrap());
        (0..first).for_each(|step| executor.run_step(&run, step).unwrap());

        let (width, kept) = (indexer.width as usize, selection.kept as usize);
        let levels: Vec<_> = (0..position / indexer.block).map(|_| random.usize(..2048)).collect();
        let mut keys = vec![f16::ZERO; levels.len() * width];
        for (key, &level) in keys.chunks_mut(width).zip(&levels) {
            key[width - 2..].copy_from_slice(&[f16::ONE, f16::from_f32(level as f32 / (1 << 22) as f32)]);
        }
        let mut queries = vec![0f32; (tokens * selection.heads) as usize * width];
        queries.chunks_mut(selection.heads as usize * width).for_each(|heads| heads[width - 2..width].fill(1.0));
        let write =
            |buffer: BufferId, bytes: &[u8]| executor.memory.write(executor.memory.buffer(buffer), 0, bytes).unwrap();
        write(indexer.block_keys, bytemuck::cast_slice(&keys));
        write(selection.queries, bytemuck::cast_slice(&queries));
        write(selection.norm_weight, bytemuck::cast_slice(&vec![1f32; width]));
        // The blocks that this run completes get keys of zero, and lose.
        write(indexer.raw_keys, &vec![0; 4 * tokens as usize * width]);
        write(indexer.ring, &vec![0; 4 * indexer.ring_length() as usize * width]);

        let last =
            program.steps.iter().rposition(|step| step.accesses.iter().any(|access| access.buffer == selection.blocks));
        (first..=last.unwrap()).for_each(|step| executor.run_step(&run, step).unwrap());
        let mut found = vec![0u32; tokens as usize * kept];
        executor.memory.read(executor.memory.buffer(selection.blocks), &mut found).unwrap();

        let mut best: Vec<u32> = (0..levels.len() as u32).collect();
        best.sort_by_key(|&block| Reverse(levels[block as usize]));
        assert_eq!(levels[best[kept - 1] as usize], levels[best[kept] as usize], "the cut should fall among equals");
        best[..kept].sort();
        found.chunks(kept).for_each(|row| assert_eq!(row, &best[..kept], "{kind:?} of {tokens}"));
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn is_exact_on_the_emulator() {
    check(build(AMPERE).session());
}

#[test]
#[ignore = "needs a GPU, NVRTC and numpy"]
fn is_exact_on_a_real_gpu() {
    check(build(REAL_GPU).session());
}
