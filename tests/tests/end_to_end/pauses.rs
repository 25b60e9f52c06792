//! A host that stops in the middle of a step, so that kernels give up on it, changes nothing but the time.

use crate::support::*;
use std::sync::Arc;
use strata_generate::Model;
use strata_run::{Session, driver};
use strata_tests::emulator::{EmulatedDriver, Options, emulated_gpu};

fn check(built: &Built, step: usize, pauses: &str, options: &str) {
    let options = format!("--step {step} --skip-checks --emulate-pause={pauses} {options}");
    let log = built.try_score(&TOKENS[..8 * step], &options).succeeded().stderr;
    assert!(log.matches("runs again").count() >= pauses.split(',').count(), "{options}: {log}");
    let found = Table::read(built.folder.path().join("logits.npy"));
    found.assert_near(&expected("logits").rows(0..8 * step), &MANIFEST["tolerances"]["float"], &options);
}

/// A step launches `post` in each of four layers, and a step that runs again does so anew. The host wakes a layer later,
/// and answers the wrong request, or after the step has ended.
#[test]
#[ignore = "slow"]
fn in_any_layer_on_the_emulator() {
    let built = fixture(&format!("{AMPERE} --expert-slots 5 --kv-resident 64"));
    check(&built, 1, "post:1,post:14,post:28", "--link-share 1");
    check(&built, 5, "post:7,collect:17", "--link-share 0.5");
    check(&built, 8, "begin:3", "--link-share 0");
}

#[test]
#[ignore = "slow"]
fn with_two_gpus_on_the_emulator() {
    for split in ["layers", "peer"] {
        let built = fixture(&format!("{PAIR} --split {split} --expert-slots 5"));
        check(&built, 3, "post:5,post:23", "--link-share 0.5");
    }
}

/// The fifth `post` is the draft block's.
#[test]
#[ignore = "slow"]
fn in_a_draft_on_the_emulator() {
    fn pausing() -> driver::Result<Arc<dyn driver::Driver>> {
        let (gpus, pauses) = (vec![emulated_gpu(86, 12 << 30)], vec![("post".into(), 5)]);
        Ok(Arc::new(EmulatedDriver::new(Options { gpus, pauses, ..Options::default() })))
    }
    let built = fixture_with_draft(&format!("{AMPERE} --expert-slots 5"));
    let (mut session, mut found) = (Session::open(&built.path(), pausing).unwrap(), Table::default());
    for tokens in TOKENS[..4].windows(2) {
        session.decode_one(0, &tokens[..1]).unwrap();
        session.draft(0, tokens[1], 0).unwrap();
        found.0.push(row(&mut session, 0));
    }
    found.assert_near(&expected("mtp-logits").rows(1..4), &MANIFEST["mtp"]["tolerances"]["float"], "paused drafts");
}
