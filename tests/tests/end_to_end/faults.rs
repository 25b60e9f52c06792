//! Whatever goes wrong on a GPU ends in a refusal or in an error that names its cause.

use crate::support::*;
use std::collections::HashSet;
use std::path::Path;
use strata_cuda::KernelSource;
use strata_plan::op::{KvFormat, Op};
use strata_plan::{Action, Plan, ProgramKind};
use strata_tests::emulator::HostAssembler;
use stratac::Assembler;
use stratac::layout::{Options, Placement, layout};
use stratac::model::Model;

fn small_plan() -> Built {
    fixture(&format!("{AMPERE} --kv f16"))
}

/// The source of each of the plan's kernels.
fn sources_of(plan: &Plan) -> Vec<KernelSource> {
    let peer = plan.target.devices.len() > 1;
    let placement = Placement { peer, offloading: if peer { vec![0, 1] } else { Vec::new() }, ..Placement::default() };
    let options = Options {
        context: plan.model.context,
        sequences: 1,
        pool: plan.model.pool,
        kv: KvFormat::F16,
        chunk: Some(300),
        conversation_bytes: 0,
        tuning: Default::default(),
        placement,
    };
    layout(&Model::open(Path::new(MODEL), None).unwrap(), &plan.target, &options).unwrap().sources
}

/// Recompiles the kernels of one name that run on the last GPU, with a macro that spoils their bodies.
fn break_kernels(built: &Built, name: &str, definition: &str) {
    let mut plan = built.plan();
    let (sources, peer) = (sources_of(&plan), plan.target.devices.len() > 1);
    let programs = plan.programs.iter().filter(|program| !peer || program.kind == ProgramKind::Peer);
    let used: Vec<_> = programs
        .flat_map(|program| &program.steps)
        .filter_map(|step| if let Action::Launch(launch) = &step.action { Some(launch.kernel) } else { None })
        .collect();
    let assembler = HostAssembler::default();
    for ((index, kernel), mut source) in (0..).zip(&mut plan.kernels).zip(sources) {
        if kernel.name == name && used.contains(&index) {
            let body = source.source.rfind("#include").unwrap();
            source.source.insert_str(body, &format!("#include \"math.cuh\"\n#define {definition}\n"));
            kernel.image = assembler.assemble(&source, kernel.arch).unwrap().0;
        }
    }
    built.replace_plan(&plan);
}

#[test]
#[ignore = "slow"]
fn a_kernel_without_its_shared_memory_does_not_compile() {
    let (assembler, mut tried) = (HostAssembler::default(), HashSet::new());
    for KernelSource { name, source, .. } in sources_of(&small_plan().plan()) {
        for line in source.lines() {
            let size = line.strip_prefix("constexpr u32 ").and_then(|rest| rest.split_once("_BYTES = "));
            let Some((region, bytes)) = size else { continue };
            if bytes != "0;" && source.contains(&format!("u32 {region}_AT")) && tried.insert((name, region.to_owned()))
            {
                let starved = source.replace(line, &format!("constexpr u32 {region}_BYTES = 0;"));
                let log = assembler.compile(&starved).err().unwrap_or_default();
                assert!(log.contains("static assertion failed"), "{region} in {name}: {log}");
            }
        }
    }
    assert!(tried.len() > 30, "{tried:?}");
}

/// Each of these mistakes changes nothing until attention has to leave blocks out, or has more than one tile of keys.
#[test]
#[ignore = "slow"]
fn kernels_that_go_wrong_only_at_depth_fail_their_known_answer_tests() {
    for (kernel, mistake) in [
        ("score_blocks", "max_f32(a, b) (-(a))"),
        ("select_blocks", "SCORE_STRIDE (SCORE_STRIDE / 2)"),
        ("attend", "guard(argument, index, limit) guard(argument, index, limit) && (index) < KEPT"),
    ] {
        let built = small_plan();
        break_kernels(&built, kernel, mistake);
        built.assert_scores(32, "--step 8 --skip-checks", "float");
        built.try_score(&TOKENS[..1], "").failed(5, &["known-answer test failed", kernel]);
    }
}

#[test]
#[ignore = "slow"]
fn a_peers_kernel_with_wrong_arithmetic_fails_its_known_answer_test() {
    let built = fixture(&format!("{PAIR} --kv f16 --split peer --expert-slots 5"));
    break_kernels(&built, "take", "load_halves(argument, index) load_halves(argument, (index) ^ 8)");
    built.try_score(&TOKENS[..1], "").failed(5, &["known-answer test failed", "peer GPU", "take"]);
}

#[test]
#[ignore = "slow"]
fn a_kernel_with_wrong_arithmetic_fails_its_known_answer_test() {
    let built = small_plan();
    break_kernels(&built, "experts_up", "silu(x) sigmoid(x)");
    built.try_score(&TOKENS[..1], "").failed(5, &["known-answer test failed", "experts_up"]);
    let report = run(built.runtime().args(["--self-test", "--tokens", "9"]));
    report.failed(5, &[]);
    assert!(report.stdout.contains("experts_up"), "{}", report.stdout);
}

/// The residual is right, and the first hyper-connection, which proves the others' kernels, takes its own norm.
#[test]
#[ignore = "slow"]
fn a_wrong_norm_in_the_update_before_a_hyper_connection_fails_its_known_answer_test() {
    let built = small_plan();
    break_kernels(&built, "combine", "inverse_root(x) (2 * inverse_root(x))");
    built.try_score(&TOKENS[..1], "").failed(5, &["known-answer test failed", "combine", "chunk_mix_up"]);
}

#[test]
#[ignore = "slow"]
fn the_self_test_does_not_blame_a_hyper_connection_for_a_wrong_update_before_it() {
    let built = small_plan();
    break_kernels(&built, "combine", "UPDATE_SCALE (2 * UPDATE_SCALE)");
    let report = run(built.runtime().args(["--self-test", "--tokens", "9", "--depths", "9"]));
    report.failed(5, &[]);
    assert!(report.stdout.contains("combine") && !report.stdout.contains("chunk_mix_up"), "{}", report.stdout);
}

#[test]
#[ignore = "slow"]
fn a_kernel_that_passes_its_declaration_is_named_with_the_buffer() {
    let built = small_plan();
    break_kernels(
        &built,
        "experts_up",
        "store_half(argument, index, value) store_half(argument, (index) + 100000, value)",
    );
    let naming = ["past its declared limit", "expert hidden", "experts_up", "layer 0", "position 0"];
    built.try_score(&TOKENS[..1], "--step 1 --skip-checks").failed(5, &naming);
}

/// The kernel that leaves a window's choice of experts, and which of its arguments that is.
fn chooser(plan: &Plan) -> String {
    let program = &plan.programs[0];
    let found = program.steps.iter().find_map(|step| {
        let (Op::FeedForward(op), Action::Launch(launch)) =
            (&program.operations[step.operation? as usize].op, &step.action)
        else {
            return None;
        };
        let chosen = op.routed.as_ref()?.chosen;
        let argument = step.accesses.iter().position(|access| access.buffer == chosen)?;
        Some(format!("{}:{argument}", plan.kernels[launch.kernel as usize].name))
    });
    found.unwrap()
}

#[test]
#[ignore = "slow"]
fn a_corrupted_expert_index_trips_its_guard() {
    let built = small_plan();
    let options = format!("--step 1 --skip-checks --emulate-corruption={}", chooser(&built.plan()));
    let naming = [&format!("index {}", 0x7f7f_7f7f), "limit of 16", "experts_down", "layer 0", "position 0"];
    built.try_score(&TOKENS[..1], &options).failed(5, &naming);
}

#[test]
fn a_token_past_the_vocabulary_is_refused_on_the_cpu() {
    use strata_generate::Model;
    let built = fixture("--gpu none");
    built.try_score(&[1, 384], "").failed(3, &["tokens.npy", "384"]);
    let fault = built.session().decode_one(0, &[1, 999]).unwrap_err().to_string();
    assert!(fault.contains("index 999") && fault.contains("limit of 384"), "{fault}");
}

#[test]
#[ignore = "slow"]
fn crashes_and_hangs_name_their_step_layer_and_position() {
    let built = small_plan();
    // With one launch in each of four layers, the tenth is in layer 1 at position 2.
    for (fault, cause) in [("crash", "ILLEGAL_ADDRESS"), ("hang", "deadline")] {
        let options = format!("--step 1 --skip-checks --deadline 0.2 --emulate-{fault}=experts_down:10");
        let naming = [cause, "experts_down", "layer 1", "position 2"];
        built.try_score(&TOKENS[..4], &options).failed(5, &naming);
        built.try_score(&TOKENS[..4], &format!("{options} --step-by-step")).failed(5, &naming);
    }
}

#[test]
#[ignore = "slow"]
fn every_driver_call_may_fail() {
    let built = small_plan();
    let at_start = "cuDeviceGet cuDriverGetVersion cuDevicePrimaryCtxRetain cuStreamCreate cuModuleLoadData cuFuncSetAttribute cuMemAlloc cuMemHostAlloc";
    let later = "cuMemcpyAsync cuStreamQuery cuStreamBeginCapture cuLaunchKernelEx cuStreamEndCapture cuGraphLaunch";
    for (calls, code) in [(at_start, 4), (later, 5)] {
        for call in calls.split(' ') {
            let options = format!("--step 1 --skip-checks --emulate-error={call}:1");
            built.try_score(&TOKENS[..2], &options).failed(code, &[call, "injected"]);
        }
    }
}

#[test]
#[ignore = "slow"]
fn the_wrong_card_is_refused_and_the_right_one_found() {
    let built = small_plan();
    let on = |gpus: &str| built.try_score(&TOKENS[..2], &format!("--step 1 --skip-checks --emulate-gpus={gpus}"));
    on("89:12000000000").failed(4, &["sm_86", "sm_89", "stratac build"]);
    on("86:1000000").failed(4, &["VRAM", "1000000"]);
    let second = on("75:12000000000,86:12000000000").succeeded();
    assert!(second.stderr.contains("GPU 1"), "{}", second.stderr);
}

#[test]
#[ignore = "slow"]
fn a_driver_older_than_the_cubins_is_refused() {
    let built = small_plan();
    let mut plan = built.plan();
    plan.target.nvrtc = Some((13, 0));
    built.replace_plan(&plan);
    let with = |driver| built.try_score(&TOKENS[..1], &format!("--step 1 --skip-checks --emulate-driver={driver}"));
    with(12_090).failed(4, &["NVRTC 13.0", "CUDA 12.9", "update the driver"]);
    with(13_000).succeeded();
}
