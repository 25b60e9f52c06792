//! Nothing is tied to the fixture's sizes: random models agree across back ends, and trained ones with transformers.

use crate::support::*;
use serde_json::json;
use strata_plan::{Action, ProgramKind};
use strata_text::{ChatTemplate, Tokenizer};

fn check_agreement(family: &str, sizes: &str) {
    let (model, mut random) = (random_model(family, sizes), Rng::with_seed(3));
    let tokens: Vec<_> = (0..52).map(|_| random.u32(..1003)).collect();
    let build = |options| Built::new(&model, &format!("{options} --ctx 52 --chunk 45"));
    let (reference, emulated) = (build(FLOAT).score(&tokens, ""), build(AMPERE));
    for step in ["--step 5", "--step 45 --skip-checks"] {
        emulated.score(&tokens, step).assert_near(
            &reference,
            &MANIFEST["tolerances"]["float"],
            &format!("{family} {step}"),
        );
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn qwen4exp_with_other_counts() {
    check_agreement("qwen4exp", "");
}

/// The gates of a hyper-connection take a chunk in runs of 512 tokens, and in shorter turns when the rank is large.
#[test]
#[ignore = "slow, and needs numpy"]
fn a_long_chunk_through_hyper_connections_of_a_large_rank() {
    let sizes =
        "--layers 1 --width 64 --rank 544 --ffn 32 --delta-value-heads 1 --delta-width 32 --ple-heads 1 --type Q4_0";
    let (model, mut random) = (random_model("qwen4exp", sizes), Rng::with_seed(4));
    let tokens: Vec<_> = (0..550).map(|_| random.u32(..1003)).collect();
    let score = |machine| {
        Built::new(&model, &format!("{machine} --ctx 550 --chunk 550")).score(&tokens, "--every 11 --skip-checks")
    };
    score(AMPERE).assert_near(&score(FLOAT), &MANIFEST["tolerances"]["float"], "rank 544");
}

#[test]
#[ignore = "slow, and needs numpy"]
fn two_layers_of_granites_shape() {
    check_agreement("granite", "--layers 2 --vocabulary 1003");
}

#[test]
#[ignore = "slow, and needs numpy"]
fn two_layers_of_smollm2s_shape() {
    check_agreement("smollm2", "--layers 2 --vocabulary 1003");
}

/// With 16 multiprocessors these sizes give blocks several tiles, and some last blocks fewer.
#[test]
#[ignore = "slow, and needs numpy"]
fn a_decode_steps_blocks_take_several_tiles_on_a_small_card() {
    let experts = [("project", 127), ("experts_up", 8 * 3 * 10)];
    let cases = [
        ("qwen4exp", "--layers 2 --vocabulary 2019 --ffn 160 --type Q4_0", &experts[..]),
        ("smollm2", "--layers 1 --vocabulary 300 --width 384 --heads 6 --ffn 1824", &[("route_and_gate_up", 114)]),
    ];
    for (family, sizes, kernels) in cases {
        let options = "--gpu rtx3050laptop:4GB --os linux --ctx 64 --chunk 16 --sequences 1 --checked";
        let built = Built::with(Programs::Emulated, random_model(family, sizes), options);
        run(built.runtime().args(["--self-test", "--tokens", "12"])).succeeded();

        let plan = built.session().executor.plan.clone();
        let widest = plan.programs.iter().rfind(|program| program.kind == ProgramKind::Decode).unwrap();
        for &(name, tiles) in kernels {
            let blocks = widest.steps.iter().rev().find_map(|step| match &step.action {
                Action::Launch(launch) if plan.kernels[launch.kernel as usize].name == name => {
                    Some(launch.grid.iter().map(|count| count.at(1)).product::<u64>())
                }
                _ => None,
            });
            assert!(blocks.unwrap() < tiles, "{name} has {blocks:?} blocks for {tiles} tiles");
        }
    }
}

/// Three heads share a key head, so blocks of query rows end in the middle of a token.
#[test]
#[ignore = "slow, and needs numpy"]
fn dense_attention_with_wide_heads_over_each_cache_format() {
    let sizes = "--layers 1 --vocabulary 300 --width 64 --ffn 32 --heads 6 --kv-heads 2 --head-width 256";
    let model = random_model("smollm2", sizes);
    for kv in ["f16", "int8", "q4"] {
        let built = Built::new(&model, &format!("{AMPERE} --ctx 160 --kv {kv} --sequences 2"));
        run(built.runtime().args(["--self-test", "--depths", "70"])).succeeded();
    }
}

/// The limit is one and a half times llama.cpp's mean difference from transformers, on the same Q8_0 weights.
fn check_trained(name: &str, programs: Programs, gpu: &str, options: &str) -> Built {
    let built = Built::with(programs, trained_model(name), &format!("{gpu} --ctx 512"));
    let reference = json(&format!("fixtures/real/{name}.json"));
    let text = built.plan().text;
    let tokenizer = Tokenizer::new(&text.vocabulary).unwrap();
    let template = ChatTemplate::new(&text.chat_template.unwrap(), &tokenizer).unwrap();
    let mut differences = Vec::new();
    for case in reference["cases"].as_array().unwrap() {
        let prompt =
            template.render(&tokenizer, json!({"messages": case["messages"], "add_generation_prompt": true})).unwrap();
        assert_eq!(prompt.text(), case["text"].as_str().unwrap());
        let prompt = prompt.tokens(&tokenizer);
        assert_eq!(prompt, numbers(&case["prompt"]));

        let logits = built.score(&[prompt.clone(), numbers(&case["greedy"])].concat(), options);
        let best = case["top5_ids"].as_array().unwrap().iter().zip(case["top5_logprobs"].as_array().unwrap());
        for ((ids, wanted), row) in best.zip(&logits.0[prompt.len() - 1..]) {
            let found = log_softmax(row);
            let pairs = numbers(ids).into_iter().zip(wanted.as_array().unwrap());
            differences.extend(pairs.map(|(id, wanted)| (found[id as usize] - wanted.as_f64().unwrap()).abs()));
        }
    }
    let peer = &reference["llama.cpp f5e6915 on the same tokens"][format!("{name}-Q8_0.gguf")];
    let limit = 1.5 * peer["top5_logprob_mean_abs_diff"].as_f64().unwrap();
    let mean = differences.iter().sum::<f64>() / differences.len() as f64;
    println!("{name}: the mean difference is {mean:.3} over {} log-probabilities", differences.len());
    assert!(mean <= limit, "the mean difference is {mean}, and its limit {limit}");
    built
}

const GRANITE: &str = "granite-3.1-1b-a400m-instruct";
const SMOLLM2: &str = "SmolLM2-135M-Instruct";

fn check_answer(built: &Built) {
    let mut ask = built.runtime();
    ask.args(["--prompt", "What is the capital of France?", "--temperature", "0", "--max-tokens", "16"]);
    let answer = run(&mut ask).succeeded().stdout;
    assert!(answer.contains("Paris"), "{answer}");
}

#[test]
#[ignore = "needs the model"]
fn trained_granite() {
    check_answer(&check_trained(GRANITE, Programs::Shipped, "--gpu none", ""));
}

/// Layer 21 cancels the first token's massive activations, so correct rounding to 8 bits changes its update by a tenth.
#[test]
#[ignore = "needs the model"]
fn trained_granite_passes_its_self_test() {
    let built = Built::new(trained_model(GRANITE), "--gpu none --ctx 64 --chunk 16 --sequences 1");
    run(built.runtime().args(["--self-test", "--tokens", "12"])).succeeded();
}

#[test]
#[ignore = "needs the model"]
fn trained_smollm2() {
    check_answer(&check_trained(SMOLLM2, Programs::Shipped, "--gpu none", ""));
}

/// In chunks, with logits from the head program. The start-up checks then cover the decode steps.
#[test]
#[ignore = "slow, and needs the model"]
fn trained_smollm2_on_the_emulator() {
    let built = check_trained(SMOLLM2, Programs::Emulated, "--gpu rtx3060:12GB", "--skip-checks");
    built.score(&[1], "");
}

#[test]
#[ignore = "needs a GPU, NVRTC and the models"]
fn trained_models_on_a_real_gpu() {
    for name in [SMOLLM2, GRANITE] {
        check_trained(name, Programs::Shipped, REAL_GPU, "--step 1");
        check_answer(&check_trained(name, Programs::Shipped, REAL_GPU, ""));
    }
}
