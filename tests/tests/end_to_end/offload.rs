//! Experts that live on the host. The fixture has 16 in each of 4 layers, and a chunk of 64 tokens fetches them all.

use crate::support::*;
use serde_json::{Value, json};
use strata_generate::{Idle, Model};
use strata_plan::*;

fn offloaded(options: &str) -> Built {
    fixture(&format!("{AMPERE} {options}"))
}

fn homes(plan: &Plan) -> Vec<Place> {
    plan.offloaded_experts().map(|id| plan.arenas[plan.buffers[id.index()].arena as usize].place).collect()
}

#[test]
#[ignore = "slow"]
fn no_slots_on_the_emulator() {
    assert_eq!(converse(&offloaded("--expert-slots 0")), (0, 45 * 4 * 4));
}

#[test]
#[ignore = "slow"]
fn few_slots_on_the_emulator() {
    let built = offloaded("--expert-slots 5");
    assert_eq!(homes(&built.plan()), [Place::Pinned; 4]);
    let (hits, picks) = converse(&built);
    assert!(0 < hits && hits < picks, "{hits} of {picks}");
    built.assert_scores(24, "--step 1 --link-share 1 --skip-checks", "float");
    built.assert_scores(24, "--step 7 --link-share 0.5 --skip-checks --step-by-step", "float");
}

#[test]
#[ignore = "slow"]
fn the_cpu_takes_the_experts_of_a_chunk_that_few_tokens_pick_on_the_emulator() {
    let built = offloaded("--expert-slots 2");
    let score = |share: &str| built.score(&TOKENS[..27], &format!("--step 9 --skip-checks --link-share {share}"));
    let (on_gpu, halved, on_cpu) = (score("1"), score("0.5"), score("0"));
    for found in [&on_gpu, &halved, &on_cpu] {
        found.assert_near(&expected("logits").rows(0..27), &MANIFEST["tolerances"]["float"], "short chunks");
    }
    assert!(on_gpu != halved && halved != on_cpu, "the CPU rounds differently, so it took nothing");
}

/// There are just enough slots for one token, and the emulator carries out a copy only when it is waited for.
#[test]
#[ignore = "slow"]
fn prefetched_experts_arrive_before_they_are_used_on_the_emulator() {
    let built = offloaded("--expert-slots 4");
    assert!(built.plan().features().contains(&"expert-prefetch"));
    built.assert_scores(24, "--step 1 --link-share 1 --skip-checks", "float");
    built.assert_scores(24, "--step 8 --link-share 1 --skip-checks", "float");

    let held_back = "--step 1 --link-share 1 --skip-checks --emulate-one-queue=true";
    built.assert_scores(8, held_back, "float");
    let log = built.try_score(&TOKENS[..8], held_back).stderr;
    assert_eq!(["experts are not prefetched", "runs again"].map(|line| log.matches(line).count()), [1, 4], "{log}");
}

/// Otherwise the refill waits for an answer's second token, and a server that gives only first ones would never get it.
#[test]
#[ignore = "slow"]
fn idle_time_refills_the_slots_that_a_chunk_has_emptied_on_the_emulator() {
    let built = offloaded("--expert-slots 5");
    let hits = |idles: &[Idle]| {
        let mut session = built.session();
        session.chunk(&TOKENS[..100]).unwrap();
        idles.iter().for_each(|&idle| session.idle(idle).unwrap());
        session.decode_one(0, &TOKENS[100..101]).unwrap();
        let found = Table(vec![row(&mut session, 0)]);
        found.assert_near(&expected("logits").rows(100..101), &MANIFEST["tolerances"]["float"], "after a chunk");
        session.gauges().expert_hits.unwrap().0
    };
    let (partly, wholly) = (hits(&[Idle::Briefly]), hits(&[Idle::Briefly, Idle::Lastingly]));
    assert!(partly < wholly, "{partly} hits after a moment, and {wholly} after lasting idle time");
}

#[test]
#[ignore = "slow"]
fn the_start_up_checks_and_8_bit_activations_on_the_emulator() {
    fixture(&format!("{FAST_AMPERE} --expert-slots 5")).assert_scores(64, "--step 8 --link-share 0.3", "int8");
}

#[test]
#[ignore = "slow"]
fn pageable_on_the_emulator() {
    let built = offloaded("--expert-slots 5 --pin 1MiB");
    assert_eq!(homes(&built.plan()), [Place::Host; 4]);
    assert!(converse(&built).0 > 0);
}

/// The compiler pins in part only what is larger than the relay, so the plan is changed by hand.
fn partly_pinned(options: &str) -> Built {
    let built = fixture(&format!("{options} --expert-slots 5"));
    let mut plan = built.plan();
    let arena = plan.arenas.iter_mut().find(|arena| arena.name == "experts").unwrap();
    arena.place = Place::PartlyPinned { bytes: arena.bytes / 16 * 9 };
    assert!(plan.features().contains(&"partly-pinned"));
    built.replace_plan(&plan);
    built
}

fn check_partly_pinned(built: &Built, tokens: usize) {
    assert!(converse(built).0 > 0);
    built.assert_scores(tokens, "--step 8 --link-share 1", "float");
    let score = |share: &str| built.score(&TOKENS[..8], &format!("--step 1 --skip-checks --link-share {share}"));
    assert!(score("1") != score("0"), "the CPU rounds differently, so nothing was pulled");
}

#[test]
#[ignore = "slow"]
fn partly_pinned_on_the_emulator() {
    check_partly_pinned(&partly_pinned(AMPERE), 24);
}

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn partly_pinned_on_a_real_gpu() {
    check_partly_pinned(&partly_pinned(REAL_GPU), 300);
}

#[test]
#[ignore = "slow"]
fn from_disk_on_the_emulator() {
    let roomy = offloaded("--expert-slots 5").plan();
    let experts: u64 = roomy.offloaded_experts().map(|id| roomy.buffers[id.index()].bytes).sum();
    // The OS keeps an eighth of so little RAM.
    let built = offloaded(&format!("--expert-slots 5 --ram {}", (roomy.host_bytes() - experts / 5) / 7 * 8));
    let homes = homes(&built.plan());
    assert!(homes.contains(&Place::Mapped { file: 0 }) && homes[0] != Place::Mapped { file: 0 }, "{homes:?}");
    assert!(converse(&built).0 > 0);
}

/// The cache that a chunk stages lies over the slots too.
#[test]
#[ignore = "slow"]
fn with_a_paged_cache_on_the_emulator() {
    assert!(converse(&offloaded("--expert-slots 5 --kv-resident 64")).0 > 0);
}

#[test]
#[ignore = "slow"]
fn drafts_and_rejected_tokens_on_the_emulator() {
    check_taking_back(&format!("{AMPERE} --expert-slots 5"), 40);
}

#[test]
#[ignore = "slow"]
fn a_draft_blocks_experts_are_offloaded_too_on_the_emulator() {
    let options = format!("{AMPERE} --expert-slots 5");
    let built = fixture_with_draft(&options);
    assert_eq!(homes(&built.plan()), [Place::Pinned; 5]);
    check_drafts(&options, "float", 290);

    let mut session = built.session();
    session.decode_one(0, &TOKENS[..1]).unwrap();
    session.draft(0, TOKENS[1], 0).unwrap();
    assert_eq!(session.gauges().expert_hits.unwrap().1, 4 * 4);

    let path = built.folder.path().join("routing.json");
    offloaded("--expert-slots 5").score(&TOKENS[..1], &format!("--skip-checks --save-routing {}", path.display()));
    built.assert_scores(1, &format!("--routing {}", path.display()), "float");
}

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn few_slots_on_a_real_gpu() {
    let options = format!("{REAL_GPU} --expert-slots 5");
    let built = fixture(&options);
    for steps in [
        "--step 1 --link-share 1",
        "--step 7 --link-share 0.5",
        "--step 7 --link-share 0",
        "--step 9 --link-share 0.5",
        "--step 300",
    ] {
        built.assert_scores(300, steps, "float");
    }
    assert!(converse(&fixture(&format!("{options} --kv-resident 64"))).0 > 0);
    check_taking_back(&options, 290);
}

#[test]
#[ignore = "slow"]
fn a_routing_profile_is_saved_added_to_and_checked_on_the_emulator() {
    let built = offloaded("--expert-slots 5");
    let path = built.folder.path().join("routing.json");
    let (load, save) = (format!("--routing {}", path.display()), format!("--save-routing {}", path.display()));
    let read = || json(path.to_str().unwrap());
    let totals = |profile: Value| -> Vec<u32> {
        profile["picks"].as_object().unwrap().values().map(|counts| numbers(counts).iter().sum()).collect()
    };
    built.score(&TOKENS[..10], &format!("--skip-checks {save}"));
    assert_eq!(totals(read()), [40; 4]);
    built.assert_scores(3, &format!("--skip-checks --step 1 {load} {save}"), "float");
    assert_eq!(totals(read()), [52; 4]);

    let mut short = read();
    short["picks"].as_object_mut().unwrap().values_mut().for_each(|counts| *counts = json!([1, 2]));
    let later = json!({"routing_profile": 2, "picks": 0});
    for (text, cause) in [(short.to_string(), "2 counts"), (later.to_string(), "version 2"), ("[".into(), "not a")] {
        std::fs::write(&path, text).unwrap();
        built.try_score(&TOKENS[..1], &load).failed(3, &["routing.json", cause]);
    }
    fixture("--gpu none").try_score(&TOKENS[..1], &save).failed(2, &["--expert-slots"]);
}

#[test]
#[ignore = "slow"]
fn a_host_that_never_answers_is_a_named_fault_on_the_emulator() {
    let built = offloaded("--expert-slots 5");
    let options = "--step 1 --skip-checks --deadline 5";
    built.try_score(&TOKENS[..2], &format!("{options} --emulate-crash=post:2")).failed(5, &["ILLEGAL_ADDRESS"]);
    let mut plan = built.plan();
    let steps = &mut plan.programs[0].steps;
    let last_serve = |steps: &[Step]| steps.iter().rposition(|step| step.action == Action::Experts(ExpertStep::Serve));
    steps.remove(last_serve(steps).unwrap());
    let prefetching = last_serve(steps).unwrap();
    steps[prefetching].accesses.truncate(3);
    built.replace_plan(&plan);
    built.try_score(&TOKENS[..2], options).failed(5, &["waited for the host", "500 ms", "kernel receive", "layer 3"]);
}

#[test]
#[ignore = "needs numpy"]
fn the_real_models_experts_move_only_when_they_do_not_fit_and_slots_take_what_is_spare() {
    let folder = hollow_standin("--tier q2_0");
    let try_fit = |options: &str| {
        run(stratac().current_dir(folder.path()).args(["fit", "--json", "--ram", "64GB"]).args(options.split(' ')))
    };
    let fit = |options: &str| try_fit(options).json();
    let number = |value: &Value| value.as_u64().unwrap();
    assert!(fit("--gpu h100")["expert_tiers"].is_null());
    try_fit("--gpu h100:11GiB --expert-slots all").failed(4, &["does not fit"]);

    let is_paged = |gpu: &str| fit(&format!("--gpu {gpu} --os linux --ctx 128k"))["kv_resident"].is_u64();
    assert!(is_paged("rtx5070") && !is_paged("rtx3090"));

    let small = fit("--gpu h100:11GiB");
    let (gpu, tiers) = (&small["devices"][0], &small["expert_tiers"]);
    assert!(small["ctx"] == 131_072 && small["max_ctx"] == 262_144 && small["chunk"] == 8192, "{small}");
    let expert_bytes = number(&tiers["pinned_bytes"]) / number(&tiers["experts"]);
    assert!(number(&gpu["budget_bytes"]) - number(&gpu["planned_bytes"]) < 2 * expert_bytes, "{small}");
    assert!(number(&tiers["slots"]) > 4500 && number(&small["host"]["planned_bytes"]) < 40 << 30, "{small}");
}

fn step(plan: &mut Plan, kind: ExpertStep) -> (&mut Vec<Step>, usize) {
    let place = |program: &Program| program.steps.iter().position(|step| step.action == Action::Experts(kind));
    plan.programs.iter_mut().find_map(|program| place(program).map(|index| (&mut program.steps, index))).unwrap()
}

fn slots(plan: &mut Plan, layer: usize) -> &mut Buffer {
    plan.buffers.iter_mut().filter(|buffer| matches!(buffer.role, Role::Slots { .. })).nth(layer).unwrap()
}

#[test]
fn the_verifier_refuses_unsound_tiers() {
    type Mutation = fn(&mut Plan);
    let mutations: [(Rule, &str, Mutation); 19] = [
        (Rule::Bounds, "divide", |plan| slots(plan, 0).bytes -= 16),
        (Rule::Overlap, "starts at byte", |plan| slots(plan, 1).offset -= 512),
        (Rule::Overlap, "only a chunk may borrow", |plan| slots(plan, 0).offset = 0),
        (Rule::Overlap, "only a chunk may borrow", |plan| {
            let (slots, logits) = (slots(plan, 3).clone(), plan.ports.logits.index());
            let arena = &mut plan.arenas[slots.arena as usize];
            let offset = arena.bytes.next_multiple_of(BUFFER_ALIGNMENT);
            arena.bytes = offset + slots.bytes.max(plan.buffers[logits].bytes);
            (plan.buffers[logits].arena, plan.buffers[logits].offset) = (slots.arena, offset);
            self::slots(plan, 3).offset = offset;
        }),
        (Rule::Role, "no weight", |plan| {
            slots(plan, 0).role = Role::Slots { experts: plan.ports.history, slot_bytes: 16 };
        }),
        (Rule::Order, "begun its fetch", |plan| {
            let (steps, index) = step(plan, ExpertStep::Fetch);
            steps.remove(index);
        }),
        (Rule::Order, "still being filled", |plan| {
            let (steps, index) = step(plan, ExpertStep::Stage);
            steps.remove(index);
        }),
        (Rule::Overlap, "is live until", |plan| {
            let (steps, index) = step(plan, ExpertStep::Fetch);
            let [first, second] = [index, index + 1].map(|index| steps[index].accesses[2].buffer.index());
            let start = plan.buffers[first].offset.min(plan.buffers[second].offset);
            (plan.buffers[first].offset, plan.buffers[second].offset) = (start, start);
        }),
        (Rule::Operation, "expert mailbox", |plan| {
            let (steps, index) = step(plan, ExpertStep::Serve);
            steps[index].accesses[2].extent.fixed -= 1;
        }),
        (Rule::Order, "still being filled", |plan| {
            let (steps, index) = step(plan, ExpertStep::Serve);
            steps[index].accesses[4] = Access { mode: Mode::Update, ..steps[index].accesses[1] };
        }),
        (Rule::Role, "prefetches into", |plan| {
            let (steps, index) = step(plan, ExpertStep::Serve);
            steps[index].accesses[4] = steps[index].accesses[2];
        }),
        (Rule::Operation, "predicted picks", |plan| {
            let (steps, index) = step(plan, ExpertStep::Serve);
            steps[index].accesses[3].extent.fixed -= 4;
        }),
        (Rule::Operation, "expert handover", |plan| {
            let (steps, index) = step(plan, ExpertStep::Share);
            steps[index].accesses[2].extent.fixed -= 4;
        }),
        (Rule::Order, "picks of an earlier layer", |plan| {
            let (steps, index) = step(plan, ExpertStep::Share);
            steps.insert(index, steps[index].clone());
        }),
        (Rule::Order, "picks of another layer", |plan| {
            let (steps, index) = step(plan, ExpertStep::Share);
            let last = steps.iter().rposition(|step| step.action == Action::Experts(ExpertStep::Share)).unwrap();
            steps.swap(index, last);
        }),
        (Rule::Owner, "GPU's queue", |plan| {
            let (steps, index) = step(plan, ExpertStep::Serve);
            (steps[index].queue, steps[index].accesses) = (Queue::Host, Vec::new());
        }),
        (Rule::Owner, "Host memory", |plan| {
            let experts = plan.offloaded_experts().next().unwrap();
            plan.arenas[plan.buffers[experts.index()].arena as usize].place = Place::Host;
        }),
        (Rule::Bounds, "it pins", |plan| {
            let arena = plan.arenas.iter_mut().find(|arena| arena.name == "experts").unwrap();
            arena.place = Place::PartlyPinned { bytes: arena.bytes + 1 };
        }),
        (Rule::Owner, "is partly pinned", |plan| {
            let arena = plan.buffers[plan.ports.control.index()].arena;
            plan.arenas[arena as usize].place = Place::PartlyPinned { bytes: 0 };
        }),
    ];
    let sound = offloaded_plan(5);
    for (rule, cause, mutate) in mutations {
        assert_refused(&sound, rule, cause, mutate);
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn experts_are_staged_in_groups_on_the_emulator() {
    let sizes =
        "--layers 2 --vocabulary 1003 --width 256 --heads 4 --kv-heads 2 --ffn 256 --experts 11 --used 4 --type F32";
    let (model, tokens) = (random_model("granite", sizes), Vec::from_iter((0..110).map(|index| index * 9)));
    let build = |options: &str| Built::new(&model, &format!("{options} --ctx 128 --chunk 50"));
    let expected = build(FLOAT).score(&tokens, "");
    for machine in [format!("{AMPERE} --expert-slots 4"), format!("{PAIR} --split layers --expert-slots 2 --pin 2MiB")]
    {
        let built = build(&machine);
        let steps = built.plan().programs.into_iter().flat_map(|program| program.steps);
        assert_eq!(steps.filter(|step| step.action == Action::Experts(ExpertStep::Stage)).count(), 2 * 6);
        // Two chunks fetch ahead of their routing, and the last only what it picks.
        for share in ["--link-share 1", "--link-share 0.4"] {
            built.score(&tokens, share).assert_near(&expected, &MANIFEST["tolerances"]["float"], &machine);
        }
    }
}

#[test]
fn the_verifier_refuses_groups_that_are_out_of_turn_or_not_whole() {
    let mut sound = offloaded_plan(5);
    let (steps, first) = step(&mut sound, ExpertStep::Fetch);
    let (group, slots) = (steps[first].accesses[0], steps[first].accesses[1].buffer);
    let expert_bytes = group.extent.fixed / 16;
    let shrink = |offset: u64, by: u64| {
        move |plan: &mut Plan| {
            let (steps, _) = step(plan, ExpertStep::Fetch);
            steps.retain(|step| step.action != Action::Experts(ExpertStep::Share));
            for step in steps.iter_mut().filter(|step| step.accesses.get(1).is_some_and(|each| each.buffer == slots)) {
                step.accesses[0].offset += offset;
                [0, 2].into_iter().for_each(|access| step.accesses[access].extent.fixed -= by);
            }
        }
    };
    assert_refused(&sound, Rule::Operation, "whole experts", shrink(0, 16));
    assert_refused(&sound, Rule::Order, "byte 0 is next", shrink(expert_bytes, expert_bytes));
    assert_refused(&sound, Rule::Order, "only some", shrink(0, expert_bytes));
}
