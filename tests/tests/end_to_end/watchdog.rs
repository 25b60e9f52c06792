//! No launch may outlast a display's watchdog.

use crate::support::*;
use std::collections::BTreeSet;
use strata_plan::op::KvFormat;
use strata_plan::{Action, Device, Target};
use stratac::layout::{Options, Placement, layout};
use stratac::model::Model;

const GRANITE: &str = "--layers 2 --vocabulary 1003";

#[test]
#[ignore = "needs numpy"]
fn the_estimate_for_every_launch_is_short_on_every_card() {
    let folder = hollow_standin("--tier iq3_s --layers 4");
    let qwen = folder.path().join("standin-iq3_s-00001-of-00002.gguf");
    let catalogue = run(stratac().args(["gpus", "--json"])).json();
    let figures = |card: &serde_json::Value| {
        ["multiprocessors", "gigabytes_per_second"].map(|key| card[key].as_u64().unwrap() as u32)
    };
    let cards: BTreeSet<_> = catalogue["catalogue"].as_array().unwrap().iter().map(figures).collect();
    for path in [qwen, random_model("granite", GRANITE)] {
        let model = Model::open(&path, None).unwrap();
        // The estimate only falls with more multiprocessors or more bandwidth.
        let weakest = cards
            .iter()
            .filter(|card| !cards.iter().any(|other| other != *card && other[0] <= card[0] && other[1] <= card[1]));
        for (&[multiprocessors, gigabytes_per_second], chunk) in weakest.flat_map(|card| [(card, 8192), (card, 65_536)])
        {
            let devices = vec![Device { multiprocessors, gigabytes_per_second, ..gpu(86) }];
            let (context, placement) = (model.longest_context(), Placement::default());
            let options = Options {
                context,
                sequences: 1,
                pool: context,
                kv: KvFormat::F16,
                chunk: Some(chunk),
                conversation_bytes: 0,
                tuning: Default::default(),
                placement,
            };
            let layout = layout(&model, &Target { devices, ..gpu_plan(86).target }, &options).unwrap();
            let (seconds, chunk) = (layout.longest_launch_seconds, layout.chunk);
            assert!(seconds <= 1.0 && chunk >= 2048, "{path:?} on {multiprocessors}: {seconds} s for {chunk} tokens");
        }
    }
}

#[test]
#[ignore = "needs numpy"]
fn the_default_chunk_shrinks_where_dense_attention_is_slow() {
    let model = random_model("granite", "--vocabulary 1003 --width 64 --ffn 32 --experts 2 --used 1");
    let chunk = |options: &str| {
        let report =
            run(stratac().arg("fit").arg(&model).args(["--json", "--ram", "32GB"]).args(options.split(' '))).json();
        report["chunk"].as_u64().unwrap()
    };
    assert_eq!(chunk("--gpu rtx3060:12GB"), 4096);
    assert_eq!(chunk("--gpu rtx3060:12GB --ctx 8k"), 8192);
    assert_eq!(chunk("--gpu rtx3060:12GB --chunk 8192"), 8192);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn attention_that_is_cut_into_launches_gives_the_same_logits_on_the_emulator() {
    let model = random_model(
        "granite",
        "--layers 1 --vocabulary 1003 --width 64 --ffn 32 --experts 2 --used 1 --heads 32 --kv-heads 1 --head-width 256",
    );
    let build = |machine: &str| Built::new(&model, &format!("{machine} --ctx 128k --chunk 240 --conversations 1MiB"));
    let (tokens, built) = (Vec::from_iter((0..240).map(|index| index * 7 % 1003)), build(AMPERE));
    let steps = built.plan().programs.into_iter().flat_map(|program| program.steps);
    assert!(steps.filter(|step| matches!(&step.action, Action::Launch(launch) if launch.scalars[0] > 0)).count() > 0);
    let options = "--every 10 --skip-checks";
    built.score(&tokens, options).assert_near(
        &build(FLOAT).score(&tokens, options),
        &MANIFEST["tolerances"]["float"],
        "cut",
    );
}
