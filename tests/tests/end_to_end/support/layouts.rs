//! Plans straight from the planner, for tests that run nothing and so need neither kernels nor weights.

use super::{DRAFT, MODEL};
use std::path::Path;
use strata_plan::op::KvFormat;
use strata_plan::{Cpu, Device, Host, Os, Plan, Precision, Rule, Target};
use stratac::layout::{Options, Placement, layout, place_experts};
use stratac::model::Model;

fn plan(devices: Vec<Device>, placement: Placement, slots: u32) -> Plan {
    let host = Host {
        os: Os::Linux,
        cpu: Cpu::X86_64,
        budget_bytes: 1 << 32,
        pinned_budget_bytes: 1 << 30,
        overhead_bytes: 1,
    };
    let target =
        Target { devices, host, precision: Precision::Fast, checked: false, nvrtc: None, build_command: String::new() };
    let model = Model::open(Path::new(MODEL), Some(Path::new(DRAFT))).unwrap();
    let options =
        Options { context: 4096, kv: KvFormat::F16, chunk: Some(100), conversation_bytes: 1 << 20, placement };
    let mut plan = layout(&model, &target, &options).unwrap().plan;
    place_experts(&mut plan, Some(slots));
    for (index, kernel) in plan.kernels.iter_mut().enumerate() {
        kernel.image = [b"\x7fELF\x02\x01".as_slice(), &[0; 58], &index.to_le_bytes()].concat();
    }
    strata_plan::verify(&plan).unwrap();
    plan
}

pub fn cpu_plan() -> Plan {
    placed_plan(&[], Placement::default())
}

pub fn gpu_plan(arch: u32) -> Plan {
    placed_plan(&[arch], Placement::default())
}

pub fn offloaded_plan(slots: u32) -> Plan {
    plan(vec![gpu(120)], Placement { offloading: vec![0], ..Placement::default() }, slots)
}

pub fn paged_plan(resident: u32) -> Plan {
    placed_plan(&[86], Placement { kv_resident: Some(resident), ..Placement::default() })
}

pub fn placed_plan(archs: &[u32], placement: Placement) -> Plan {
    plan(archs.iter().copied().map(gpu).collect(), placement, 3)
}

#[track_caller]
pub fn assert_refused(sound: &Plan, rule: Rule, words: &str, spoil: impl FnOnce(&mut Plan)) {
    let mut plan = sound.clone();
    spoil(&mut plan);
    let error = strata_plan::verify(&plan).expect_err(words);
    assert!(error.rule == rule && error.message.contains(words), "{words}: {error:?}");
}

fn gpu(arch: u32) -> Device {
    Device {
        name: "a GPU".into(),
        arch,
        cubin_arch: arch,
        multiprocessors: 48,
        shared_bytes_per_block: 99 << 10,
        gigabytes_per_second: 500,
        unified: false,
        budget_bytes: 1 << 34,
        overhead_bytes: 1 << 28,
    }
}
