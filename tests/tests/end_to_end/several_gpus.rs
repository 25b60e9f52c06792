//! The layer split, its pipeline, the peer tier, and the choice between them.

use crate::support::*;
use serde_json::Value;
use strata_generate::Model;
use strata_plan::*;
use stratac::layout::Placement;

const LAYERS: &str = "--gpu rtx3060:12GB,rtx3060:12GB --checked --precision float --split layers";

fn cut(cuts: &[u32]) -> Placement {
    Placement { cuts: cuts.to_vec(), ..Placement::default() }
}

fn program(plan: &mut Plan, kind: ProgramKind) -> &mut Program {
    plan.programs.iter_mut().find(|program| program.kind == kind).unwrap()
}

fn named(plan: &Plan, name: &str) -> BufferId {
    BufferId(plan.buffers.iter().position(|buffer| buffer.name.contains(name)).unwrap() as u32)
}

#[test]
fn every_cut_verifies_and_only_the_embeddings_are_stored_twice() {
    for cuts in [&[1][..], &[2], &[3], &[1, 3], &[1, 2, 3]] {
        let archs = &[120, 70, 89, 75][..=cuts.len()];
        placed_plan(
            archs,
            Placement { offloading: (0..archs.len() as u32).collect(), kv_resident: Some(1024), ..cut(cuts) },
        );
        let mut plan = placed_plan(archs, cut(cuts));
        assert_eq!(program(&mut plan, ProgramKind::Prefill).stages.len(), archs.len());
        let twins =
            plan.buffers.iter().filter(|each| matches!(each.role, Role::Weight(_)) && each.name.contains("GPU"));
        assert_eq!(twins.map(|twin| twin.name.as_str()).collect::<Vec<_>>(), ["token_embd.weight on GPU 0"]);
    }
}

#[test]
fn the_verifier_refuses_what_would_race_between_gpus() {
    let split = placed_plan(&[86, 89], cut(&[2]));
    assert_refused(&split, Rule::Order, "nothing makes it wait", |plan| {
        program(plan, ProgramKind::Decode).steps.retain(|step| !matches!(step.action, Action::Wait { .. }));
    });
    assert_refused(&split, Rule::Order, "a later chunk", |plan| {
        program(plan, ProgramKind::Prefill).stages[1].start -= 1
    });
    assert_refused(&split, Rule::Owner, "belongs to stage 0", |plan| {
        program(plan, ProgramKind::Prefill).stages[0].end += 1
    });
    assert_refused(&split, Rule::Structure, "must lead", |plan| program(plan, ProgramKind::Prefill).stages[1].end += 1);
    // The second GPU takes the residual within its stage, while the first may already send the next.
    assert_refused(&split, Rule::Order, "may run at once", |plan| {
        let chunk = program(plan, ProgramKind::Prefill);
        let start = chunk.stages[1].start as usize;
        chunk.steps.swap(start - 2, start - 1);
        chunk.stages[1].start -= 1;
    });

    let peer = placed_plan(&[86, 120], Placement { peer: true, offloading: vec![0], ..Placement::default() });
    assert_refused(&peer, Rule::Order, "has another use", |plan| {
        let (own, first) = (named(plan, "peer mailbox"), named(plan, "expert mailbox"));
        let accesses = program(plan, ProgramKind::Peer).steps.iter_mut().flat_map(|step| &mut step.accesses);
        accesses.filter(|access| access.buffer == own).for_each(|access| access.buffer = first);
    });
    assert_refused(&peer, Rule::Structure, "capacity", |plan| program(plan, ProgramKind::Peer).capacity = 4);
    assert_refused(&peer, Rule::Owner, "stream 0", |plan| {
        let steps = &mut program(plan, ProgramKind::Peer).steps;
        steps.iter_mut().for_each(|step| step.queue = Queue::Gpu { device: 1, stream: 1 });
    });
}

fn fit(options: &str) -> Value {
    let mut command = stratac();
    command.args(["fit", MODEL, "--ram", "16GB", "--ctx", "512", "--json"]).args(options.split(' '));
    run(&mut command).json()
}

#[test]
fn a_model_that_fits_the_best_card_stays_on_it_unless_a_split_is_asked_for() {
    let alone = fit("--gpu rtx3060:12GB,rtx5080");
    assert_eq!((&alone["split"]["chosen"], &alone["devices"][0]["arch"]), (&"alone".into(), &"sm_120".into()));
    assert_eq!(alone["devices"].as_array().unwrap().len(), 1);
    assert_eq!(alone["split"]["candidates"].as_array().unwrap().len(), 3);
    for split in ["layers", "peer"] {
        let shared = fit(&format!("--gpu rtx3060:12GB,rtx5080 --split {split}"));
        assert_eq!((&shared["split"]["chosen"], &shared["devices"][1]["arch"]), (&split.into(), &"sm_120".into()));
    }
}

#[test]
#[ignore = "needs numpy"]
fn the_real_model_is_split_over_equal_cards_and_not_over_very_unequal_ones() {
    let folder = hollow_standin("--tier q2_0");
    for (gpus, chosen) in [("rtx3090,rtx3090", "layers"), ("rtx3060:12GB,h100", "alone")] {
        let options = format!("fit --json --gpu {gpus} --os linux --cpu x86-64-v3 --ram 64GB --ctx 128k");
        let report = run(stratac().current_dir(&folder).args(options.split(' '))).json();
        assert_eq!(report["split"]["chosen"], chosen, "{gpus}");
    }
}

/// Only every twentieth row is wanted, so that most chunks are followed by another and not by the head.
fn check_logits(built: &Built, options: &str) {
    let wanted = Table(expected("logits").rows(19..60).0.into_iter().step_by(20).collect());
    let found = built.score(&TOKENS[..60], &format!("--every 20 {options}"));
    found.assert_near(&wanted, &MANIFEST["tolerances"]["float"], options);
}

#[test]
#[ignore = "slow"]
fn a_layer_split_over_two_architectures_on_the_emulator() {
    let built = fixture("--gpu rtx3060:12GB,rtx2080ti --checked --precision float --split layers");
    check_logits(&built, "--step 9 --skip-checks");
    check_logits(&built, "--step 4 --skip-checks");
}

#[test]
#[ignore = "slow"]
fn a_layer_split_on_one_card_passes_the_start_up_checks_on_the_emulator() {
    let built = fixture_with_draft(LAYERS);
    check_logits(&built, "--step 10 --devices 0,0 --emulate-gpus=86:12000000000");
    built.try_score(&TOKENS[..9], "--emulate-gpus=86:12000000000").failed(4, &["share a card with --devices"]);
    let crash = "--step 9 --every 40 --skip-checks --emulate-crash=chunk_experts_up:7";
    built.try_score(&TOKENS[..40], crash).failed(5, &["ILLEGAL_ADDRESS", "chunk program"]);
}

#[test]
#[ignore = "slow"]
fn speculation_and_snapshots_across_a_layer_split_on_the_emulator() {
    check_taking_back(LAYERS, 40);
    check_snapshots(LAYERS);
    check_drafts(LAYERS, "float", 296);
}

#[test]
#[ignore = "slow"]
fn a_snapshot_taken_inside_the_pipeline_is_the_one_taken_at_rest_on_the_emulator() {
    let mut session = fixture_with_draft(LAYERS).session();
    let mut resumed = |settles: bool| {
        session.reset(0).unwrap();
        for (index, tokens) in TOKENS[..30].chunks(10).enumerate() {
            session.chunk(tokens).unwrap();
            if settles {
                session.settle().unwrap();
            }
            // The second snapshot takes the place of the first.
            if index < 2 {
                session.save_state(0, 256 * index as u64).unwrap();
            }
        }
        session.resume(0, &TOKENS[..20], 256).unwrap();
        session.decode_one(0, &TOKENS[20..22]).unwrap();
        Table(vec![row(&mut session, 0), row(&mut session, 1)])
    };
    let (in_flight, at_rest) = (resumed(false), resumed(true));
    at_rest.assert_near(&expected("logits").rows(20..22), &MANIFEST["tolerances"]["float"], "at rest");
    assert!(in_flight == at_rest);
}

#[test]
#[ignore = "slow"]
fn a_layer_split_with_experts_and_the_cache_on_the_host_on_the_emulator() {
    let built = fixture(&format!("{LAYERS} --expert-slots 5 --kv f16 --kv-resident 96"));
    check_logits(&built, "--step 9 --skip-checks");
    let found = built.score(&TOKENS[..129], "--step 64 --every 129 --skip-checks");
    found.assert_near(&expected("logits").rows(128..129), &MANIFEST["tolerances"]["float"], "chunks that fetch ahead");
    assert!(converse(&built).0 > 0);
}

#[test]
#[ignore = "slow"]
fn a_peer_takes_the_picks_that_the_first_gpu_lacks_on_the_emulator() {
    // Each GPU has room for half of the experts, so only the first token after each of the three chunks can miss.
    let (hits, picks) = converse(&fixture(&format!("{PAIR} --split peer --expert-slots 8")));
    assert!(hits + 3 * picks / 45 >= picks, "{hits} of {picks}");

    let built = fixture(&format!("{PAIR} --split peer --expert-slots 4"));
    check_logits(&built, "--step 5 --devices 0,0 --emulate-gpus=86:12000000000");
    check_logits(&built, "--step 8 --skip-checks --link-share 0.5");
    let crash = "--step 8 --skip-checks --emulate-crash=take:2";
    built.try_score(&TOKENS[..8], crash).failed(5, &["ILLEGAL_ADDRESS", "window program"]);
}

#[test]
#[ignore = "slow"]
fn a_peer_with_a_paged_cache_on_the_emulator() {
    let built = fixture(&format!("{PAIR} --split peer --expert-slots 4 --kv f16 --kv-resident 96"));
    assert!(converse(&built).0 > 0);
}

#[test]
#[ignore = "needs an sm_90 GPU and NVRTC"]
fn both_splits_share_one_card_on_a_real_gpu() {
    for split in ["layers", "peer --expert-slots 4"] {
        let built = fixture(&format!("{PAIR} {ON_AN_H100} --split {split}"));
        ["--step 5 --devices 0,0", "--step 9 --devices 0,0"].into_iter().for_each(|steps| check_logits(&built, steps));
    }
}
