//! What `fit` says is true, for any machine and options.

use super::Subject;
use crate::commands::build::{Tools, build};
use crate::{Assembler, Error, cli};
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::ops::Range;
use strata_cuda::KernelSource;
use strata_plan::Resources;

/// Gives machine code that is no cubin, as the emulator's is, and takes no time.
struct Blank;

impl Assembler for Blank {
    fn identity(&self) -> String {
        "blank".into()
    }

    fn assemble(&self, kernel: &KernelSource, arch: u32) -> Result<(Vec<u8>, Resources), String> {
        Ok((strata_tests::emulator::cubin(kernel.name, arch, Resources::default(), &[]), Resources::default()))
    }
}

/// Machines whose VRAM and RAM, in MiB, are about what the model needs.
fn flags(vram: Range<u32>, ram: Range<u32>) -> impl Strategy<Value = String> {
    let card = (select(&["v100", "sm_75", "rtx3090", "rtx4090", "rtx5090"][..]), vram);
    let cards = prop::collection::vec(card.prop_map(|(name, mib)| format!("{name}:{mib}MiB")), 1..=3);
    let gpus = prop_oneof![1 => Just("none".to_owned()), 9 => cards.prop_map(|cards| cards.join(","))];
    let flag = |name: &'static str, chance, values: &'static [&'static str]| {
        weighted(chance, select(values))
            .prop_map(move |value| value.map_or(String::new(), |v| format!(" --{name} {v}")))
    };
    let options = vec![
        flag("ctx", 0.7, &["8", "1000", "32k", "32769", "100000", "256k", "1m", "max"]),
        flag("kv", 0.4, &["f16", "int8", "q4"]),
        flag("sequences", 0.2, &["1", "3", "16"]),
        flag("kv-resident", 0.3, &["4k", "32k", "256k"]),
        flag("chunk", 0.4, &["1", "100", "2048", "8192", "32k"]),
        flag("expert-slots", 0.3, &["0", "3", "400", "all"]),
        flag("split", 0.3, &["auto", "layers", "peer"]),
        flag("conversations", 0.2, &["0", "100MB", "4GB"]),
        flag("pin", 0.2, &["0", "20MB", "200MB"]),
        flag("cubin-arch", 0.1, &["sm_120"]),
    ];
    (gpus, ram, select(&["linux", "windows"][..]), options)
        .prop_map(|(gpus, ram, os, options)| format!("--gpu {gpus} --ram {ram}MiB --os {os}{}", options.concat()))
}

fn check(subject: &Subject, flags: &str, tools: &Tools) {
    let report = match subject.fit(flags) {
        Err(Error::Usage(_)) => return,
        report => report.unwrap(),
    };
    let (fits, most) = (report["fits"] == true, report["max_ctx"].as_u64().unwrap());

    let built = build(&subject.request(flags), &subject.model, true, tools).unwrap();
    let built = serde_json::to_value(built).unwrap();
    assert_eq!(built["verified"] == true, fits);
    assert!(["ctx", "kv", "chunk", "devices", "host"].iter().all(|key| built[key] == report[key]));

    let longest = subject.fit(&format!("{flags} --ctx max")).unwrap();
    assert_eq!((longest["fits"] == true, longest["max_ctx"].as_u64()), (most > 0, Some(most)));
    if most > 0 {
        assert_eq!(longest["ctx"], most);
    }
    if (1..u64::from(subject.model.longest_context())).contains(&most) {
        assert_eq!(subject.fit(&format!("{flags} --ctx {}", most + 1)).unwrap()["fits"], false);
    }

    for remedy in report["suggestions"].as_array().unwrap() {
        subject.assert_fits(&format!("{flags} {}", remedy.as_str().unwrap()));
    }

    let (split, context) = (&report["split"], &report["ctx"]);
    let is_only_way = split["reason"] == "no other way fits this context";
    if is_only_way || !fits && split["candidates"].as_array().is_some_and(|ways| ways.len() > 1) {
        let cards = flags.split(' ').nth(1).unwrap().split(',');
        let alone = cards.map(|card| ("alone", format!("--gpu {card}")));
        for (way, change) in alone.chain(["layers", "peer"].map(|way| (way, format!("--split {way}")))) {
            let other = subject.fit(&format!("{flags} --ctx {context} {change}"));
            let fits_so = other.is_ok_and(|other| other["fits"] == true);
            assert!(!fits_so || is_only_way && split["chosen"] == way, "it fits with {change}");
        }
    }
}

fn check_many(subject: &Subject, cases: u32, flags: impl Strategy<Value = String>) {
    // Nothing can be cached in a file, which is quicker than caching.
    let cache = tempfile::NamedTempFile::new().unwrap();
    let kernels = cli::Kernels { nvrtc: None, cache: Some(cache.path().into()) };
    let tools = Tools { kernels, assembler: Some(Box::new(Blank)), may_install: || false };
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&flags, |flags| {
        check(subject, &flags, &tools);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
#[ignore = "slow"]
fn on_the_fixture() {
    let fixture = |name| format!("../tests/fixtures/qwen4exp-tiny-{name}.gguf").into();
    let subject = Subject::new(fixture("mixed-00001-of-00002"), Some(fixture("mtp")), None);
    check_many(&subject, 16, flags(400..1100, 1200..4000));
}

#[test]
#[ignore = "slow, and needs numpy"]
fn on_twelve_layers_of_the_real_model() {
    check_many(&Subject::standin("--tier iq3_s --layers 12", None), 5, flags(1500..12_000, 4000..32_000));
}

#[test]
#[ignore = "slow, and needs the model"]
fn on_a_dense_model_that_few_cards_hold() {
    let subject = Subject::new("../models/SmolLM2-135M-Instruct-Q8_0.gguf".into(), None, None);
    let contexts = select(&["", " --ctx 1000", " --ctx 8k", " --ctx max"][..]);
    let flags = (370..620, 1000..1500, contexts)
        .prop_map(|(vram, ram, ctx)| format!("--gpu rtx3060:{vram}MiB --ram {ram}MiB --os linux{ctx}"));
    check_many(&subject, 6, flags);
}
