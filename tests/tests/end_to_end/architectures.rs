//! The real kernels assemble for every architecture, within its limits.

use crate::support::*;
use strata_plan::cubin::{self, CubinError};

/// Building runs the verifier, which reads each cubin's registers and shared memory and holds them to the limits.
fn check(gpu: &str, arch: u32) {
    let plan = Built::with(product("stratac"), MODEL, &format!("--gpu {gpu} --ctx 262144 --chunk 512")).plan();
    assert!(!plan.kernels.is_empty());
    for kernel in &plan.kernels {
        assert_eq!(cubin::arch(&kernel.image), Ok(arch));
        assert!(kernel.resources.registers > 0, "{}", kernel.name);
        assert_eq!(kernel.resources.static_shared_bytes, 0, "{} may use only dynamic shared memory", kernel.name);
    }

    let mut understated = plan.clone();
    understated.kernels[0].resources.registers -= 1;
    assert_eq!(strata_plan::verify(&understated).unwrap_err().rule, strata_plan::Rule::Limit);

    let (kernel, mut random) = (&plan.kernels[0], Random(arch.into()));
    assert!(matches!(cubin::resources(&kernel.image, "absent"), Err(CubinError::Missing(_))));
    let refused = (0..2000).filter(|_| {
        let mut image = kernel.image.clone();
        (0..8).for_each(|_| image[random.below(kernel.image.len())] = random.below(256) as u8);
        cubin::resources(&image, &kernel.name).is_err()
    });
    assert!(refused.count() > 0);
}

macro_rules! architectures {
    ($($name:ident: $gpu:literal, $arch:literal;)+) => {$(
        #[test]
        #[ignore = "slow, and needs NVRTC"]
        fn $name() {
            check($gpu, $arch);
        }
    )+};
}

architectures! {
    sm_70: "v100:32GB", 70;
    sm_75: "rtx2080ti", 75;
    sm_80: "a100:40GB", 80;
    sm_86: "rtx3090", 86;
    sm_89: "rtx4090", 89;
    sm_90: "h200", 90;
    sm_120: "rtx5090", 120;
    sm_121: "sm_121", 121;
}
