//! A dense model that is too large for its card keeps its last layers on the CPU.

use crate::support::*;
use serde_json::Value;
use strata_generate::Model;
use strata_plan::{ProgramKind, Queue};

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
#[ignore = "needs numpy"]
fn the_fewest_layers_move_and_only_when_the_model_itself_is_too_large() {
    let model = random_model("smollm2", "--layers 8 --vocabulary 1003");
    let try_fit = |options: &str| {
        run(stratac().arg("fit").arg(&model).args(["--json", "--ram", "8GB", "--os", "linux"]).args(options.split(' ')))
    };
    let fit = |options: &str| try_fit(options).json();
    let whole = fit("--gpu rtx3060 --ctx 4k --kv int8 --chunk 512");
    let (gpu, planned) = (&whole["devices"][0], number(&whole["devices"][0]["planned_bytes"]));
    assert_eq!(whole["cpu_layers"], 0);

    let small = format!("--gpu rtx3060:{}", planned - number(&gpu["parts"]["weights"]) / 2);
    let split = fit(&format!("{small} --ctx 4k --kv int8"));
    let count = number(&split["cpu_layers"]);
    assert!((2..=4).contains(&count) && split["max_ctx"].as_u64() > Some(4096), "{split}");
    assert!(split["estimate"]["decode"].as_f64() < whole["estimate"]["decode"].as_f64(), "{split}");
    assert!(split["notes"].to_string().contains("run on the CPU. That slows decode from"), "{split}");
    for fewer in [0, count - 1] {
        try_fit(&format!("{small} --ctx 4k --kv int8 --cpu-layers {fewer}"))
            .failed(4, &[&format!("--cpu-layers {count}")]);
    }
    let most = number(&split["max_ctx"]);
    assert_eq!(fit(&format!("{small} --ctx max --kv int8"))["ctx"], most);
    try_fit(&format!("{small} --ctx {} --kv int8", most + 1)).failed(4, &["does not fit"]);

    let just_enough = format!("--gpu rtx3060:{planned}");
    assert_eq!(fit(&format!("{just_enough} --ctx max"))["cpu_layers"], 0);
    try_fit(&format!("{just_enough} --ctx 8k")).failed(4, &["--cpu-layers"]);
    try_fit("--gpu rtx3060 --cpu-layers 8").failed(2, &["--gpu none"]);
    try_fit("--gpu rtx3060,rtx3060 --cpu-layers 1").failed(2, &["one GPU"]);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn the_logits_are_those_of_the_cpu_alone_on_the_emulator() {
    let (model, mut random) = (random_model("smollm2", "--layers 2 --vocabulary 1003"), Rng::with_seed(5));
    let tokens: Vec<_> = (0..52).map(|_| random.u32(..1003)).collect();
    let build = |options: &str| Built::new(&model, &format!("{options} --ctx 52 --chunk 45"));
    let (reference, split) = (build(FLOAT).score(&tokens, ""), build(&format!("{AMPERE} --cpu-layers 1")));
    for program in split.plan().programs.iter().filter(|program| program.kind != ProgramKind::Head) {
        let layers =
            program.steps.iter().filter_map(|step| Some((program.operations[step.operation? as usize].layer?, step)));
        assert!(layers.into_iter().all(|(layer, step)| (layer == 1) == (step.queue == Queue::Host)));
    }
    for step in ["--step 5", "--step 1 --skip-checks", "--step 45 --skip-checks"] {
        split.score(&tokens, step).assert_near(&reference, &MANIFEST["tolerances"]["float"], step);
    }
}

/// Its layers have recurrent state, and its draft block reads the embeddings that the first layer does.
#[test]
#[ignore = "slow"]
fn a_hybrid_model_drafts_and_takes_tokens_back_as_the_cpu_alone_does_on_the_emulator() {
    let rows = |machine: &str| {
        let options = format!("{machine} --ctx 64 --chunk 32");
        let built = Built::new("fixtures/transformers/qwen35-tiny.gguf", &options);
        let (mut session, mut rows) = (built.session(), Table::default());
        session.chunk(&[3, 1, 4, 1, 5, 9, 2, 6, 5, 3]).unwrap();
        session.decode_one(0, &[5, 8, 9, 7]).unwrap();
        session.keep(0, 2);
        session.draft(0, 11, 0).unwrap();
        rows.0.push(row(&mut session, 0));
        session.decode_one(0, &[11]).unwrap();
        rows.0.push(row(&mut session, 0));
        rows
    };
    rows(&format!("{AMPERE} --cpu-layers 1")).assert_near(&rows(FLOAT), &MANIFEST["tolerances"]["float"], "split");
}
