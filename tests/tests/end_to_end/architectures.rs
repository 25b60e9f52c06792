//! The real kernels assemble within their limits, for the architectures and weight types that no recipe has.

use crate::support::*;
use strata_plan::cubin::{self, CubinError};

fn check_four_real_layers_at_the_longest_context(gpu: &str, arch: &str) {
    let report = dry_run(&hollow_standin("--layers 4"), &["--gpu", gpu, "--ctx", "262144"]);
    assert_eq!(report["devices"][0]["arch"], arch);
}

#[test]
#[ignore = "slow, and needs NVRTC and numpy"]
fn turing() {
    check_four_real_layers_at_the_longest_context("rtx2080ti", "sm_75");
}

#[test]
#[ignore = "slow, and needs NVRTC and numpy"]
fn a100() {
    check_four_real_layers_at_the_longest_context("a100:40GB", "sm_80");
}

#[test]
#[ignore = "slow, and needs NVRTC and numpy"]
fn hopper() {
    check_four_real_layers_at_the_longest_context("h200", "sm_90");
}

#[test]
#[ignore = "slow, and needs NVRTC"]
fn every_weight_type_of_the_fixture_assembles_and_its_cubins_speak_for_themselves() {
    let plan = Built::with(Programs::Shipped, MODEL, "--gpu rtx5090 --ctx 4096 --chunk 512").plan();
    for kernel in &plan.kernels {
        assert_eq!(cubin::arch(&kernel.image), Ok(120));
        assert!(kernel.resources.registers > 0, "{}", kernel.name);
        assert_eq!(kernel.resources.static_shared_bytes, 0, "{} may use only dynamic shared memory", kernel.name);
    }

    let mut understated = plan.clone();
    understated.kernels[0].resources.registers -= 1;
    assert_eq!(strata_plan::verify(&understated).unwrap_err().rule, strata_plan::Rule::Limit);

    let (kernel, mut random) = (&plan.kernels[0], Rng::with_seed(1));
    assert!(matches!(cubin::resources(&kernel.image, "absent"), Err(CubinError::Missing(_))));
    let refused = (0..2000).filter(|_| {
        let mut image = kernel.image.clone();
        (0..8).for_each(|_| image[random.usize(..kernel.image.len())] = random.u8(..));
        cubin::resources(&image, &kernel.name).is_err()
    });
    assert!(refused.count() > 0);
}
