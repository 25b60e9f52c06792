//! `--tune` reaches the kernels.

use super::Subject;
use crate::fit::Fitter;
use crate::layout::{Options, Placement, layout};
use crate::machine;
use strata_cuda::{KernelSource, TUNING_ENTRIES};
use strata_plan::op::KvFormat;
use strata_plan::{Action, Count, Kernel};

const MACHINE: &str = "--gpu h100 --os linux --ram 128GB";

fn dense() -> Subject {
    Subject::new("../tests/fixtures/transformers/qwen3-tiny.gguf".into(), None, None)
}

#[test]
fn an_override_reaches_its_kernel_and_the_build_command() {
    let subject = dense();
    let fitted = |flags: &str| {
        let request = subject.request(&format!("{MACHINE} --ctx 256 {flags}"));
        Fitter::new(&subject.model, &request).unwrap().fit().unwrap().trial.layout
    };
    let (usual, tuned) = (fitted(""), fitted("--tune narrow_flash_warps=2"));
    let changed: Vec<_> = tuned.sources.iter().filter(|kernel| !usual.sources.contains(kernel)).collect();
    assert_eq!(
        changed.iter().map(|kernel| (kernel.name, kernel.threads)).collect::<Vec<_>>(),
        [("attend_causally", 64)]
    );
    assert!(changed[0].source.contains("THREADS = 64;"));
    assert_eq!(tuned.plan.target.build_command, usual.plan.target.build_command + " --tune narrow_flash_warps=2");
}

#[test]
fn gemms_take_int8_only_where_that_is_allowed_and_faster() {
    let subject = Subject::new("../tests/fixtures/qwen4exp-tiny-mixed-00001-of-00002.gguf".into(), None, None);
    for (flags, expected) in [
        ("--gpu gtx1660ti", false),
        ("--gpu rtx2060:6GB", true),
        ("--gpu rtx3060", true),
        ("--gpu rtx4070", true),
        ("--gpu rtx5070", true),
        ("--gpu rtx5070 --precision float", false),
        ("--gpu rtx5070 --cubin-arch sm_90", false),
        ("--gpu v100:32GB --tune int8_gemms=1", false),
        ("--gpu h100", false),
        ("--gpu h100 --tune int8_gemms=1", true),
    ] {
        let request = subject.request(&format!("{flags} --os linux --ram 64GB --ctx 256 --sequences 1"));
        let plan = Fitter::new(&subject.model, &request).unwrap().fit().unwrap().trial.layout.plan;
        assert_eq!(plan.kernels.iter().any(Kernel::multiplies_int8), expected, "{flags}");
    }
}

/// `None` if the kernels cannot be laid out so.
fn launches(subject: &Subject, placement: &Placement, flags: &str) -> Option<(Vec<KernelSource>, Vec<[Count; 3]>)> {
    let settings = subject.request(flags).settings;
    let target = machine::target(&settings, subject.model.vocabulary(), "").unwrap();
    let options = Options {
        context: 262_144,
        sequences: 1,
        pool: 262_144,
        kv: KvFormat::F16,
        chunk: Some(2048),
        conversation_bytes: 0,
        placement: placement.clone(),
        tuning: settings.tune.unwrap_or_default(),
    };
    let layout = layout(&subject.model, &target, &options).ok()?;
    let steps = layout.plan.programs.iter().flat_map(|program| &program.steps);
    let grids =
        steps.filter_map(|step| if let Action::Launch(launch) = &step.action { Some(launch.grid) } else { None });
    Some((layout.sources, grids.collect()))
}

#[test]
#[ignore = "slow, and needs numpy"]
fn every_entry_changes_some_launch() {
    let offloaded = Placement { offloading: vec![0], kv_resident: Some(16_384), ..Placement::default() };
    let geforce = "--gpu rtx5090 --os linux --ram 64GB";
    let in_f16 = &*format!("{geforce} --precision float");
    let cases = [
        (Subject::standin("--layers 4 --ple-rows 1000", None), offloaded, MACHINE),
        (Subject::standin("--tier iq3_s --layers 4 --ple-rows 1000", None), Placement::default(), MACHINE),
        (Subject::standin("--model qwen3.6-35b-a3b --layers 4", None), Placement::default(), MACHINE),
        (dense(), Placement::default(), MACHINE),
        (Subject::standin("--layers 4 --ple-rows 1000", None), Placement::default(), geforce),
        (Subject::standin("--layers 4 --ple-rows 1000", None), Placement::default(), in_f16),
        (Subject::standin("--tier iq3_s --layers 4 --ple-rows 1000", None), Placement::default(), in_f16),
    ];
    let mut unused: Vec<_> = TUNING_ENTRIES.iter().collect();
    for (subject, placement, machine) in &cases {
        let usual = launches(subject, placement, machine).unwrap();
        unused.retain(|entry| {
            let tuned = |value| launches(subject, placement, &format!("{machine} --tune {}={value}", entry.name));
            entry.values.extremes().into_iter().filter_map(tuned).all(|tuned| tuned == usual)
        });
    }
    assert_eq!(unused.iter().map(|entry| entry.name).collect::<Vec<_>>(), [""; 0]);
}
