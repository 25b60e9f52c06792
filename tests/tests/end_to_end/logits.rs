//! The mixed fixture's logits, through `--score`.

use crate::support::*;
use strata_plan::Kernel;

fn check(options: &str, tier: &str, tokens: usize, steps: &[usize]) -> Built {
    let built = fixture(options);
    for &step in steps {
        // The start-up checks are the same for any step, and slow on the emulator.
        let checks = if step == steps[0] { "" } else { "--skip-checks" };
        built.assert_scores(tokens, &format!("--step {step} {checks}"), tier);
    }
    built
}

/// Single tokens have kernels of their own, and are the slowest to emulate.
fn check_variant(gpu: &str) {
    check(&format!("--gpu {gpu} --checked --precision float"), "float", 64, &[7, 64]).assert_scores(
        6,
        "--step 1 --skip-checks",
        "float",
    );
}

fn check_int8(options: &str, steps: &[usize]) {
    assert!(check(options, "int8", 300, steps).plan().kernels.iter().any(Kernel::multiplies_int8));
}

#[test]
fn float_on_the_cpu() {
    check("--gpu none --precision float --kv f16", "float", 300, &[1, 7, 300]);
    check("--gpu none --precision float --kv int8", "float", 300, &[1, 7, 300]);
}

#[test]
fn fast_on_the_cpu() {
    check("--gpu none --kv f16", "int8", 300, &[1, 7, 300]);
    check("--gpu none --kv int8", "int8", 300, &[1, 7, 300]);
}

#[test]
fn every_nth_row_is_that_row() {
    let found = fixture(FLOAT).score(&TOKENS[..50], "--step 33 --every 7");
    let wanted = Table(expected("logits").rows(6..50).0.into_iter().step_by(7).collect());
    found.assert_near(&wanted, &MANIFEST["tolerances"]["float"], "--every 7");
}

#[test]
#[ignore = "slow"]
fn ampere_on_the_emulator() {
    check(&format!("{AMPERE} --kv f16"), "float", 300, &[1, 7, 300]);
}

#[test]
#[ignore = "slow"]
fn ampere_with_an_int8_cache_on_the_emulator() {
    check(&format!("{AMPERE} --kv int8"), "float", 300, &[4, 77]);
}

#[test]
#[ignore = "slow"]
fn ampere_with_a_paged_cache_on_the_emulator() {
    check(&format!("{AMPERE} --kv f16 --kv-resident 96"), "float", 300, &[7, 77]);
}

#[test]
#[ignore = "slow"]
fn int8_gemms_on_the_emulator() {
    check_int8(FAST_AMPERE, &[300, 77]);
}

#[test]
#[ignore = "slow"]
fn volta_on_the_emulator() {
    check_variant("v100:32GB");
}

#[test]
#[ignore = "slow"]
fn turing_on_the_emulator() {
    check_variant("rtx2080ti");
}

/// Only its chunks differ from Blackwell's.
#[test]
#[ignore = "slow"]
fn hopper_on_the_emulator() {
    let plan = check("--gpu h100 --checked --precision float", "float", 150, &[150]).plan();
    assert!(plan.kernels.iter().any(Kernel::uses_wgmma));
}

#[test]
#[ignore = "slow"]
fn blackwell_on_the_emulator() {
    check_variant("rtx5070");
}

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn each_cache_on_a_real_gpu() {
    for cache in ["--kv f16", "--kv int8", "--kv f16 --kv-resident 96"] {
        check(&format!("{REAL_GPU} {cache}"), "float", 300, &[1, 7, 300]);
    }
}

#[test]
#[ignore = "needs an sm_90 GPU and NVRTC"]
fn each_variant_on_a_real_gpu() {
    for gpu in ["v100:32GB", "rtx2080ti", "rtx3060:12GB", "rtx5070"] {
        check(&format!("--gpu {gpu} {ON_AN_H100} --precision float --kv f16"), "float", 300, &[1, 7, 300]);
    }
}

#[test]
#[ignore = "needs an sm_90 GPU and NVRTC"]
fn int8_gemms_on_a_real_gpu() {
    for gpu in ["rtx2080ti", "rtx5070 --expert-slots 5"] {
        check_int8(&format!("--gpu {gpu} {ON_AN_H100} --tune int8_gemms=1"), &[77, 300]);
    }
}
