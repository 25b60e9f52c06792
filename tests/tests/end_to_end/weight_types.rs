//! Every weight type works in every placement.

use crate::support::*;
use strata_plan::{Place, Plan, WeightType};
use stratac::layout::Placement;
use stratac::model::Model;

#[test]
#[ignore = "needs numpy"]
fn each_verifies_in_each_placement() {
    let sizes = "--layers 2 --attention-interval 2 --width 256 --heads 2 --delta-value-heads 2 --ffn 256 --ple-heads 4";
    let offloaded = |offloading: &[u32]| Placement { offloading: offloading.to_vec(), ..Placement::default() };
    type Limit = fn(&mut Plan);
    let roomy: Limit = |_| ();
    let no_pinning: Limit = |plan| {
        let conversations = plan.buffers[plan.ports.conversations.index()].bytes;
        plan.target.host.pinned_budget_bytes = plan.pinned_bytes() - conversations - experts_bytes(plan) / 2;
    };
    let no_ram: Limit = |plan| plan.target.host.budget_bytes = plan.host_bytes() - experts_bytes(plan) / 2;
    let placements = [
        (0, Placement::default(), roomy, None),
        (1, Placement::default(), roomy, None),
        (1, offloaded(&[0]), roomy, Some(Place::Pinned)),
        (1, offloaded(&[0]), no_pinning, Some(Place::Host)),
        (1, offloaded(&[0]), no_ram, Some(Place::Mapped { file: 0 })),
        (1, Placement { kv_resident: Some(256), ..offloaded(&[0]) }, roomy, Some(Place::Pinned)),
        (2, Placement { cuts: vec![1], ..Placement::default() }, roomy, None),
        (2, Placement { cuts: vec![1], ..offloaded(&[0, 1]) }, roomy, Some(Place::Pinned)),
        (2, Placement { peer: true, ..offloaded(&[0]) }, roomy, Some(Place::Pinned)),
    ];
    for format in WeightType::ALL {
        let model =
            Model::open(&random_model("qwen4exp", &format!("{sizes} --hollow --type {format:?}")), None).unwrap();
        for (gpus, placement, limit, home) in &placements {
            let plan = model_plan(&model, vec![gpu(86); *gpus], placement.clone(), 3, *limit);
            let last =
                plan.offloaded_experts().last().map(|id| plan.arenas[plan.buffers[id.index()].arena as usize].place);
            assert_eq!(last, *home, "{format:?} in {placement:?}");
        }
    }
}

fn experts_bytes(plan: &Plan) -> u64 {
    plan.offloaded_experts().map(|id| plan.buffers[id.index()].bytes).sum()
}

/// One layer of experts for each type, NVFP4's with scales. The start-up checks compare each layer's kernels by themselves.
fn check_each_offloaded(gpu: &str, tier: &str, runs: &[&str]) {
    let types = WeightType::ALL.map(|format| format!("{format:?}")).join(" ");
    let sizes = "--vocabulary 1003 --width 256 --heads 1 --kv-heads 1 --ffn 256 --experts 4 --used 2";
    let model = random_model("granite", &format!("{sizes} --layers {} --ffn-types {types}", WeightType::ALL.len()));
    let build = |machine: &str| Built::new(&model, &format!("{machine} --ctx 40 --chunk 32"));
    let tokens: Vec<_> = (0..32).map(|index| index * 31).collect();
    let (expected, built) = (build(FLOAT).score(&tokens, ""), build(&format!("{gpu} --expert-slots 1")));
    for options in runs {
        built.score(&tokens, options).assert_near(&expected, &MANIFEST["tolerances"][tier], options);
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn each_runs_offloaded_on_the_emulator() {
    let runs = ["--step 32", "--step 4 --link-share 0.5 --skip-checks"];
    check_each_offloaded("--gpu rtx3060:12GB --precision float", "float", &runs);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn each_runs_in_int8_gemms_on_the_emulator() {
    check_each_offloaded("--gpu rtx3060:12GB", "int8", &["--step 32 --link-share 1"]);
}

/// The experts get batches for each width of `wgmma`: of 128 and 22 tokens, or of 90 and 60.
#[test]
#[ignore = "slow, and needs numpy"]
fn experts_run_in_wgmma_on_the_emulator() {
    let sizes = "--vocabulary 1003 --width 256 --heads 1 --kv-heads 1 --ffn 256 --experts 2 --used 2";
    let model = random_model("granite", &format!("{sizes} --layers 2 --ffn-types IQ3_S BF16"));
    let build = |machine: &str| Built::new(&model, &format!("{machine} --ctx 160 --chunk 150"));
    let (tokens, built) = (Vec::from_iter((0..150).map(|index| index * 5)), build("--gpu h100 --checked"));
    let kernels = &built.plan().kernels;
    assert!(kernels.iter().filter(|each| each.name.starts_with("chunk_experts")).all(|each| each.uses_wgmma()));
    let (expected, tolerances) = (build(FLOAT).score(&tokens, ""), &MANIFEST["tolerances"]["float"]);
    for options in ["--skip-checks", "--step 90 --skip-checks"] {
        built.score(&tokens, options).assert_near(&expected, tolerances, options);
    }
}

#[test]
#[ignore = "needs an sm_90 GPU, NVRTC and numpy"]
fn each_runs_in_wgmma_on_a_real_gpu() {
    check_each_offloaded(REAL_GPU, "float", &["--step 32 --link-share 1"]);
}

#[test]
#[ignore = "needs an sm_90 GPU, NVRTC and numpy"]
fn each_runs_in_int8_gemms_on_a_real_gpu() {
    check_each_offloaded(
        &format!("--gpu rtx5070 {ON_AN_H100} --tune int8_gemms=1"),
        "int8",
        &["--step 32 --link-share 1"],
    );
}
