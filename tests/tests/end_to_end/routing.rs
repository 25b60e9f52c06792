//! A GPU's choice of experts, from logits that tie, crowd into one lane or are not finite.

use crate::support::*;
use strata_plan::{Mode, ProgramKind};
use strata_run::Session;

/// Not a whole number of warps.
const EXPERTS: usize = 200;
const USED: usize = 10;

fn build(gpu: &str) -> Built {
    let model = random_model("qwen4exp", &format!("--layers 2 --experts {EXPERTS} --used {USED} --ffn 32"));
    Built::new(model, &format!("{gpu} --ctx 64 --chunk 16 --sequences 1 --conversations 1MiB"))
}

fn cases(random: &mut Rng) -> Vec<Vec<f32>> {
    let mut each = |logit: &mut dyn FnMut(usize, f32) -> f32| -> Vec<f32> {
        (0..EXPERTS).map(|expert| logit(expert, random.f32())).collect()
    };
    vec![
        each(&mut |_, draw| draw - 0.5),
        each(&mut |_, draw| (8.0 * draw).floor()),
        each(&mut |_, draw| if draw < 0.5 { 0.0 } else { -0.0 }),
        each(&mut |expert, draw| draw + if expert % 32 < 2 { 9.0 } else { 0.0 }),
        each(&mut |expert, draw| if expert % 70 == 69 { draw } else { f32::NEG_INFINITY }),
        each(&mut |expert, draw| if expert == 77 { f32::NAN } else { draw }),
        each(&mut |_, _| f32::NAN),
    ]
}

fn check(session: Session) {
    let (mut executor, mut random) = (session.executor, Rng::with_seed(11));
    let plan = executor.plan.clone();
    for (kind, tokens) in [(ProgramKind::Decode, 1), (ProgramKind::Decode, 2), (ProgramKind::Prefill, 3)] {
        let run = executor.set_tokens(kind, 0, &vec![0; tokens]).unwrap();
        let program = &plan.programs[run.program()];
        let chosen = program.operations.iter().find_map(|operation| operation.op.routed()).unwrap().chosen;
        let chooses = |step: &strata_plan::Step| {
            step.accesses.iter().any(|access| access.buffer == chosen && access.mode == Mode::Write)
        };
        let step = program.steps.iter().position(chooses).unwrap();
        let [logits, weights] = ["router logits", "expert weights"].map(|name| {
            let mut buffers = program.steps[step].accesses.iter().map(|access| access.buffer);
            executor.memory.buffer(buffers.find(|id| plan.buffers[id.index()].name.ends_with(name)).unwrap())
        });
        (0..step).for_each(|step| executor.run_step(&run, step).unwrap());

        for (case, row) in cases(&mut random).into_iter().enumerate() {
            executor.memory.write(logits, 0, &row.repeat(tokens)).unwrap();
            executor.run_step(&run, step).unwrap();
            let (mut found, mut shares) = (vec![0u32; tokens * USED], vec![0f32; tokens * USED]);
            executor.memory.read(executor.memory.buffer(chosen), &mut found).unwrap();
            executor.memory.read(weights, &mut shares).unwrap();

            // Adding 0 makes the two zeros equal, and this NaN sorts above all else.
            let mut best: Vec<u32> = (0..EXPERTS as u32).collect();
            best.sort_by(|&a, &b| (row[b as usize] + 0.0).total_cmp(&(row[a as usize] + 0.0)));
            assert_eq!(found, best[..USED].repeat(tokens), "case {case} in {kind:?} of {tokens}");
            let total = shares.iter().sum::<f32>() / tokens as f32;
            let is_sound =
                if row.iter().any(|logit| logit.is_nan()) { total.is_nan() } else { (total - 1.0).abs() < 1e-5 };
            assert!(is_sound, "case {case} in {kind:?} of {tokens} has weights that add up to {total}");
        }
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
