//! The real kernels assemble for every architecture, within its limits.

use crate::support::*;
use strata_plan::cubin::{self, CubinError};

#[test]
#[ignore = "slow, and needs NVRTC and numpy"]
fn each_kernel_variant_fits_its_gpu() {
    check_four_real_layers_at_the_longest_context(&["v100:32GB", "rtx2080ti", "rtx3090", "sm_121"]);
}

#[test]
#[ignore = "slow, and needs NVRTC and numpy"]
fn the_remaining_gpus_fit_too() {
    check_four_real_layers_at_the_longest_context(&["a100:40GB", "rtx4090", "h200", "rtx5090"]);
}

/// A dry run ends in the verifier, which reads each cubin's architecture, registers and shared memory.
fn check_four_real_layers_at_the_longest_context(gpus: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    python("standin.py", [folder.path().to_str().unwrap(), "--hollow", "--layers", "4"]);
    for &gpu in gpus {
        let mut build = product("stratac");
        build.current_dir(folder.path()).args(["build", "--gpu", gpu, "--ctx", "262144", "--dry-run", "--json"]);
        let report = run(build.arg("--cache").arg(kernel_cache())).succeeded().stdout;
        assert_eq!(serde_json::from_str::<serde_json::Value>(&report).unwrap()["fits"], true, "{gpu}");
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2, "a dry run writes nothing");
}

#[test]
#[ignore = "slow, and needs NVRTC"]
fn every_weight_type_of_the_fixture_assembles_and_its_cubins_speak_for_themselves() {
    let plan = Built::with(product("stratac"), MODEL, "--gpu rtx5090 --ctx 4096 --chunk 512").plan();
    for kernel in &plan.kernels {
        assert_eq!(cubin::arch(&kernel.image), Ok(120));
        assert!(kernel.resources.registers > 0, "{}", kernel.name);
        assert_eq!(kernel.resources.static_shared_bytes, 0, "{} may use only dynamic shared memory", kernel.name);
    }

    let mut understated = plan.clone();
    understated.kernels[0].resources.registers -= 1;
    assert_eq!(strata_plan::verify(&understated).unwrap_err().rule, strata_plan::Rule::Limit);

    let (kernel, mut random) = (&plan.kernels[0], Random(1));
    assert!(matches!(cubin::resources(&kernel.image, "absent"), Err(CubinError::Missing(_))));
    let refused = (0..2000).filter(|_| {
        let mut image = kernel.image.clone();
        (0..8).for_each(|_| image[random.below(kernel.image.len())] = random.below(256) as u8);
        cubin::resources(&image, &kernel.name).is_err()
    });
    assert!(refused.count() > 0);
}
