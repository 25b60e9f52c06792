//! Plans straight from the planner, for tests that run nothing and so need neither kernels nor weights.

use super::{DRAFT, MODEL};
use std::path::Path;
use strata_plan::op::KvFormat;
use strata_plan::{Cpu, Device, Host, Os, Plan, Precision, Rule, Target};
use stratac::layout::{Options, Placement, layout};
use stratac::model::Model;

fn plan(devices: Vec<Device>, placement: Placement, slots: u32) -> Plan {
    model_plan(&Model::open(Path::new(MODEL), Some(Path::new(DRAFT))).unwrap(), devices, placement, slots, |_| ())
}

/// A verified plan. `limit` sees a plan with memory to spare, and may lower the host's budgets for the real one.
pub fn model_plan(model: &Model, devices: Vec<Device>, placement: Placement, slots: u32, limit: fn(&mut Plan)) -> Plan {
    let host = Host {
        os: Os::Linux,
        cpu: Cpu::X86_64,
        budget_bytes: 1 << 32,
        pinned_budget_bytes: 1 << 30,
        overhead_bytes: 1,
    };
    let mut target =
        Target { devices, host, precision: Precision::Fast, checked: false, nvrtc: None, build_command: String::new() };
    let placement = Placement { slots: Some(slots), ..placement };
    let options = Options {
        context: 4096,
        sequences: 1,
        pool: 4096,
        kv: KvFormat::F16,
        chunk: Some(100),
        conversation_bytes: 1 << 20,
        tuning: Default::default(),
        placement,
    };
    let mut plan = layout(model, &target, &options).unwrap().plan;
    let roomy = plan.target.host.clone();
    limit(&mut plan);
    if plan.target.host != roomy {
        target.host = Host { overhead_bytes: target.host.overhead_bytes, ..plan.target.host };
        plan = layout(model, &target, &options).unwrap().plan;
    }
    for (index, kernel) in plan.kernels.iter_mut().enumerate() {
        kernel.image = strata_tests::emulator::cubin(&kernel.name, kernel.arch, kernel.resources, &index.to_le_bytes());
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

pub fn gpu(arch: u32) -> Device {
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
