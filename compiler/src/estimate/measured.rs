//! The estimate beside runs that have been measured, and beside what is published for GeForce cards.

use super::hardware::Host;
use super::{CostModel, Estimate, Hardware};
use crate::commands::tests::Subject;
use crate::fit::Fitter;
use crate::machine;
use std::collections::BTreeMap;
use strata_plan::{Cpu, Os};

const RESIDENT: &str = "--gpu h100 --ram 128GB --ctx 256k --kv f16 --chunk 8192";
const IN_11_GIB: &str = "--gpu h100:11GiB --ram 128GB --ctx 33280 --kv int8 --kv-resident 33280 --chunk 8192";
const IN_6_GIB: &str = "--gpu h100:6.5GiB --ram 128GB --ctx 32k";
const DESKTOP: &str = "--gpu rtx5070 --ram 64GB --ctx 128k --kv int8 --kv-resident 16k --cubin-arch sm_90";

/// The H100's multiprocessors and the Xeon's threads that a run had.
type Share = (u32, u32, Cpu);
const ALL: Share = (132, 16, Cpu::X86_64V4);
const AS_A_DESKTOP: Share = (48, 6, Cpu::X86_64V3);

/// The file, the plan, the machine, and the speeds of decode and prefill.
type Measured = (&'static str, [&'static str; 2], Share, f64, f64);

#[rustfmt::skip]
const FITTED: &[Measured] = &[
    ("q2_0", [RESIDENT, ""], ALL, 382.0, 23_171.0),
    ("q2_0", [RESIDENT, ""], (48, 16, Cpu::X86_64V4), 227.0, 9858.0),
    ("q2_0", [RESIDENT, ""], (28, 16, Cpu::X86_64V4), 155.0, 6247.0),
    ("iq3_xxs", [RESIDENT, ""], ALL, 329.0, 21_733.0),
    ("iq3_s", [RESIDENT, ""], ALL, 311.0, 21_582.0),
    ("q2_0", [IN_11_GIB, ""], ALL, 190.0, 14_268.0),
    ("q2_0", [IN_11_GIB, ""], ALL, 185.0, 14_140.0),
    ("iq3_xxs", [IN_11_GIB, ""], ALL, 147.0, 12_416.0),
    ("iq3_s", [IN_11_GIB, ""], ALL, 132.0, 11_219.0),
    ("iq3_s", [IN_11_GIB, ""], ALL, 116.0, 10_287.0),
    ("iq3_s", [IN_6_GIB, ""], ALL, 99.5, 6354.0),
    ("iq3_s", [DESKTOP, "--expert-slots 52"], AS_A_DESKTOP, 84.6, 6798.0),
    ("q2_0", [DESKTOP, "--expert-slots 90"], AS_A_DESKTOP, 150.0, 7547.0),
    ("granite", ["--gpu none --ram 128GB", "--ctx 512"], ALL, 130.0, 2100.0),
    ("granite", ["--gpu none --ram 128GB", "--ctx 4096"], ALL, 94.0, 1360.0),
];

/// From three other hosts. No constant was fitted to these.
#[rustfmt::skip]
const HELD_OUT: &[Measured] = &[
    ("iq3_s", [DESKTOP, ""], AS_A_DESKTOP, 89.4, 6881.0),
    ("iq3_s", [DESKTOP, "--pin 25.6GiB"], AS_A_DESKTOP, 69.1, 6183.0),
    ("iq3_s", [IN_11_GIB, ""], ALL, 114.3, 10_717.0),
    ("iq3_s", [IN_6_GIB, ""], ALL, 74.0, 5683.0),
    ("iq3_xxs", [IN_11_GIB, ""], ALL, 148.5, 11_978.0),
    ("q2_0", [DESKTOP, ""], AS_A_DESKTOP, 145.4, 7804.0),
    ("q2_0", [IN_11_GIB, ""], ALL, 216.7, 14_908.0),
    ("q2_0", [RESIDENT, ""], (48, 16, Cpu::X86_64V4), 226.4, 10_703.0),
    ("q2_0", [RESIDENT, ""], (28, 16, Cpu::X86_64V4), 155.4, 6540.0),
    ("iq3_s", [DESKTOP, ""], AS_A_DESKTOP, 97.5, 7049.0),
    ("iq3_s", [IN_11_GIB, ""], ALL, 136.2, 12_240.0),
    ("iq3_s", [IN_6_GIB, ""], ALL, 101.2, 6276.0),
    ("q2_0", [DESKTOP, ""], AS_A_DESKTOP, 158.8, 7784.0),
];

/// The file, the card, another engine's published speeds with speculation, and the card's ceiling for prefill in f16.
const PUBLISHED: [(&str, &str, f64, f64, f64); 4] = [
    ("iq3_xxs", "rtx3060", 42.0, 1050.0, 2000.0),
    ("iq3_xxs", "rtx4070tisuper", 76.0, 2500.0, 6600.0),
    ("q2_0", "rtx5070", 94.0, 2650.0, 4900.0),
    ("iq3_s", "rtx5090", 178.0, 5400.0, 16_500.0),
];

/// The default's request may take this much longer than that of the best flags.
const SLACK: f64 = 1.05;

fn subject(file: &str) -> Subject {
    match file {
        "granite" => Subject::new("../models/granite-3.1-1b-a400m-instruct-Q8_0.gguf".into(), None, None),
        tier => Subject::standin(&format!("--tier {tier} --mtp"), Some("mtp-standin.gguf")),
    }
}

fn model_on_the_h100(subject: &Subject, [plan, more]: [&str; 2], (multiprocessors, cores, cpu): Share) -> CostModel {
    let draft = if plan == DESKTOP { "" } else { "--draft none" };
    let request = subject.request(&format!("{plan} {more} {draft} --os linux"));
    let model = request.open_model().unwrap();
    let fit = Fitter::new(&model, &request).unwrap().fit().unwrap();
    assert!(fit.fits, "{plan} {more}");
    let plan = &fit.trial.layout.plan;

    let h100 = machine::target(&subject.request("--gpu h100 --ram 128GB").settings, 0, "").unwrap();
    let Hardware { mut gpus, host } = Hardware::of(&h100, Some(cores));
    gpus[0].multiprocessors = multiprocessors.into();
    gpus.truncate(plan.target.devices.len());
    let shares = crate::layout::Placement::default().shares(model.layers());
    CostModel::new(plan, shares, Hardware { gpus, host: Host { cpu, os: Os::Linux, ..host } })
}

fn estimate(report: &serde_json::Value) -> Estimate {
    let speed = |key| report["estimate"][key].as_f64().unwrap();
    Estimate { decode: speed("decode"), prefill: speed("prefill") }
}

/// In percent.
fn worst_error(runs: &[Measured]) -> f64 {
    let (mut subjects, mut worst) = (BTreeMap::new(), 0.0);
    for &(file, plan, share, decode, prefill) in runs {
        let subject = subjects.entry(file).or_insert_with(|| subject(file));
        let found = model_on_the_h100(subject, plan, share).estimate();
        let errors = [found.decode / decode - 1.0, found.prefill / prefill - 1.0].map(|error| 100.0 * error);
        println!("{file} {plan:?} {share:?}: {:?}, off by {errors:+.0?}%", found.rounded());
        worst = errors.into_iter().map(f64::abs).fold(worst, f64::max);
    }
    worst
}

#[test]
#[ignore = "slow, and needs numpy and the model"]
fn every_fitted_run_is_within_15_percent() {
    assert!(worst_error(FITTED) <= 15.0);
}

/// One offloaded plan differs by as much from host to host.
#[test]
#[ignore = "slow, and needs numpy"]
fn every_held_out_run_is_within_25_percent() {
    assert!(worst_error(HELD_OUT) <= 25.0);
}

/// Another engine's figures can show only that the estimate is of the right order.
#[test]
#[ignore = "slow, and needs numpy"]
fn geforce_cards_are_within_a_factor_of_2_of_what_is_published_and_below_their_ceilings() {
    for (file, card, decode, prefill, ceiling) in PUBLISHED {
        let flags = format!("--gpu {card} --os linux --cpu x86-64-v3 --ram 64GB");
        let subject = Subject::standin(&format!("--tier {file}"), None);
        let [found, in_int8] =
            ["float", "fast"].map(|each| estimate(&subject.assert_fits(&format!("{flags} --precision {each}"))));
        println!("{file} on {card}: {found:?}, and in int8 {in_int8:?}");
        assert!([found.decode / decode, found.prefill / prefill].iter().all(|ratio| (0.5..2.0).contains(ratio)));
        assert!(found.prefill < ceiling);
        assert!((1.0..2.0).contains(&(in_int8.prefill / found.prefill)));
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn no_flag_beats_the_default_by_more_than_a_step() {
    let subject = Subject::standin("--tier iq3_s --layers 12", None);
    // The experts are offloaded; the chunk must shrink too; and they only just fit in VRAM.
    for gpu in ["rtx5070:6GiB", "rtx4070:3.5GiB", "rtx5090:14.5GiB"] {
        let machine = format!("--gpu {gpu} --os linux --cpu x86-64-v3 --ram 64GB --ctx 128k");
        let default = subject.assert_fits(&machine);
        let chunk = default["chunk"].as_u64().unwrap();
        println!("{gpu}: chunks of {chunk}, {} on the GPU, {}", default["kv_resident"], default["expert_tiers"]);
        let chunks = [chunk / 2, chunk + 100, 2 * chunk].map(|chunk| format!("--chunk {chunk}"));
        let others = ["--kv-resident 8k", "--kv-resident 128k", "--kv int8", "--expert-slots 64", "--expert-slots all"];
        for flag in chunks.iter().map(String::as_str).chain(others) {
            let (request, model) = (subject.request(&format!("{machine} {flag}")), &subject.model);
            let Some(other) = Fitter::new(model, &request).unwrap().fit().ok().filter(|fit| fit.fits) else { continue };
            let ratio = estimate(&default).request_seconds() / other.estimate.request_seconds();
            assert!(ratio <= SLACK, "{flag} is {ratio} times as fast on {gpu}");
        }
    }
}
