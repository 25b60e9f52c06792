//! Trained models have activations that random ones lack: large ones, tiny decays and dead experts.

use crate::support::*;
use std::fs;
use std::path::PathBuf;
use strata_generate::Model;
use tempfile::TempDir;

const SIZES: &str = "--layers 2 --attention-interval 2 --width 64 --rank 32 --heads 2 --head-width 64 --indexer-width 64 \
    --delta-value-heads 2 --delta-width 32 --experts 4 --used 3 --ffn 32 --ple-heads 1 --type F32";

/// From a GGUF file's header: the tensor's offset and count of values, and where its entry ends.
fn entry(file: &[u8], name: &str) -> (usize, usize, usize) {
    let number = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap()) as usize;
    let name = [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat();
    let rank = file.windows(name.len()).position(|bytes| bytes == name).unwrap() + name.len();
    let offset = rank + 8 + 8 * number(rank);
    (number(offset), (0..number(rank)).map(|axis| number(rank + 4 + 8 * axis)).product(), offset + 8)
}

type Factor = fn(usize) -> f32;

/// A model whose named f32 tensors are multiplied by a factor for each of their values.
fn scaled(factors: &[(&str, Factor)]) -> (PathBuf, TempDir) {
    let (mut bytes, folder) = (fs::read(random_model("qwen4exp", SIZES)).unwrap(), tempfile::tempdir().unwrap());
    let data = entry(&bytes, "per_layer_token_embd.weight").2.next_multiple_of(32);
    for (name, factor) in factors {
        let (offset, count, _) = entry(&bytes, name);
        let values = bytes[data + offset..][..4 * count].as_chunks_mut().0;
        for (index, value) in values.iter_mut().enumerate() {
            *value = (f32::from_le_bytes(*value) * factor(index)).to_le_bytes();
        }
    }
    fs::write(folder.path().join("model.gguf"), bytes).unwrap();
    (folder.path().join("model.gguf"), folder)
}

/// The self-test's line for a tensor, from its largest value on.
fn range_of(report: &str, tensor: &str) -> Vec<String> {
    let line = report.lines().find_map(|line| line.split_once(&format!("  {tensor}  ")));
    line.unwrap_or_else(|| panic!("no {tensor} in {report}")).1.split_whitespace().map(String::from).collect()
}

fn self_test(built: &Built) -> String {
    run(built.runtime().args(["--self-test", "--tokens", "20"])).succeeded().stdout
}

#[test]
#[ignore = "slow, and needs numpy"]
fn the_trained_models_ranges_lose_nothing_on_the_emulator() {
    let (model, _folder) = scaled(&[
        ("blk.0.hc_attn_norm.weight", |index| if index % 64 == 3 { 130.0 } else { 1.0 }),
        ("blk.0.attn_qkv.weight", |_| 15.0),
        // The first head forgets at once.
        ("blk.0.ssm_a", |head| if head == 0 { 1000.0 } else { 1.0 }),
        ("blk.1.ffn_gate_exps.weight", |index| if index < 64 * 32 { 0.0 } else { 1.0 }),
        ("blk.1.ffn_up_exps.weight", |index| if index < 64 * 32 { 0.0 } else { 1.0 }),
    ]);
    let build = |machine: &str| Built::new(&model, &format!("{machine} --ctx 100 --chunk 40"));
    let tokens: Vec<_> = (0..60).map(|index| index * 13).collect();
    let (expected, built) = (build(FLOAT).score(&tokens, ""), build(AMPERE));
    for options in ["--step 40", "--step 3 --skip-checks"] {
        built.score(&tokens, options).assert_near(&expected, &MANIFEST["tolerances"]["float"], options);
    }
    let report = self_test(&built);
    for (tensor, least) in [("hc_attn", 100.0), ("attn_qkv", 400.0), ("delta net state", 32.0)] {
        assert!(range_of(&report, tensor)[0].parse::<f64>().unwrap() >= least, "{tensor} in {report}");
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn what_passes_f16s_range_saturates_wherever_it_is_computed_on_the_emulator() {
    let (model, _folder) = scaled(&[
        ("blk.0.ffn_gate_exps.weight", |_| 1e3),
        ("blk.0.ffn_up_exps.weight", |_| 1e3),
        ("blk.0.ffn_down_exps.weight", |_| 1e-3),
        ("blk.0.ffn_gate_shexp.weight", |_| 1e3),
        ("blk.0.ffn_up_shexp.weight", |_| 1e3),
        ("blk.0.ffn_down_shexp.weight", |_| 1e-3),
        ("blk.1.attn_v.weight", |_| 1e5),
        ("blk.1.attn_output.weight", |_| 1e-3),
    ]);
    for machine in [
        format!("{AMPERE} --expert-slots 1 --kv int8"),
        "--gpu rtx2080ti --precision float --kv f16".into(),
        FAST_AMPERE.into(),
    ] {
        let built = Built::new(&model, &format!("{machine} --ctx 100 --chunk 40"));
        let report = self_test(&built);
        for tensor in ["expert hidden", "dense hidden"] {
            assert_eq!(range_of(&report, tensor), ["65504.000", "0", "saturated"], "{report}");
        }
        for options in ["--step 20", "--step 1 --skip-checks"] {
            assert!(built.score(&TOKENS[..20], options).0.concat().iter().all(|logit| logit.is_finite()));
        }
    }
    let on_cpu = Built::new(&model, "--gpu none --ctx 100").score(&TOKENS[..20], "");
    assert!(on_cpu.0.concat().iter().all(|logit| logit.is_finite()));
}

/// From the delta net's state, NaNs spread to every buffer that a step writes.
fn check_no_trace(options: &str) {
    let mut session = fixture_with_draft(options).session();
    session.prefill(0, &TOKENS[..5]).unwrap();
    let buffers = session.executor.plan.buffers.iter().zip(session.executor.buffers());
    for (_, (_, region)) in buffers.filter(|(buffer, _)| buffer.name.ends_with("state")) {
        session.executor.memory.write(region, 0, &vec![f32::NAN; region.bytes() as usize / 4]).unwrap();
    }
    session.chunk(&TOKENS[5..70]).unwrap();
    for tokens in [8, 4, 1] {
        session.decode_one(0, &TOKENS[..tokens]).unwrap();
        assert!(!session.top_k(0).log_sum_exp.is_finite());
    }
    session.draft(0, 1, 0).unwrap();

    session.reset(0).unwrap();
    session.chunk(&TOKENS[..21]).unwrap();
    let mut found = Table::default();
    for tokens in [3, 1, 6] {
        session.decode_one(0, &TOKENS[session.position(0) as usize..][..tokens]).unwrap();
        found.0.extend((0..tokens as u32).map(|index| row(&mut session, index)));
    }
    found.assert_near(&expected("logits").rows(21..31), &MANIFEST["tolerances"]["float"], options);
}

#[test]
fn a_conversation_that_went_to_nan_leaves_no_trace_on_the_cpu() {
    check_no_trace(FLOAT);
}

#[test]
#[ignore = "slow"]
fn a_conversation_that_went_to_nan_leaves_no_trace_on_the_emulator() {
    check_no_trace(&format!("{AMPERE} --expert-slots 5 --kv-resident 64"));
}
