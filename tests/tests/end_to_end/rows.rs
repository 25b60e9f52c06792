//! The table of rows: several sequences in one step, and rope positions that are not the cache index.

use crate::support::*;
use strata_generate::{Model, Segment};
use strata_plan::ProgramKind;
use strata_run::Session;

/// The sequence that reads the fixture's text.
const SUBJECT: u32 = 1;
/// Past the position from which attention is sparse.
const LENGTH: usize = 80;

/// The subject's logits, with what they should be, and its drafts. `neighbours` seeds the others' tokens, if they run.
fn converse_among(session: &mut Session, neighbours: Option<u64>) -> (Table, Table, Table) {
    let (mut script, mut text) = (Rng::with_seed(3), Rng::with_seed(neighbours.unwrap_or(0)));
    let (mut found, mut wanted, mut drafts) = (Table::default(), Table::default(), Table::default());
    let mut noise = |count: usize| (0..count).map(|_| text.u32(..384)).collect::<Vec<_>>();
    for (sequence, base) in [(0, 248), (SUBJECT, 200), (2, 0)] {
        session.set_base(sequence, base).unwrap();
        session.reset(sequence).unwrap();
    }
    session.prefill(SUBJECT, &TOKENS[..41]).unwrap();
    session.copy_kv(200..244, 100).unwrap();
    session.set_base(SUBJECT, 100).unwrap();
    if neighbours.is_some() {
        session.chunk(&noise(50)).unwrap();
    }
    while let at @ ..LENGTH = session.position(SUBJECT) as usize {
        // The subject's last tokens are wrong, and are rolled back.
        let (kept, wrong, before, after) =
            (1 + script.usize(..4), script.usize(..2), script.usize(..2), script.usize(..3));
        let (own, others) = ([&TOKENS[at..at + kept], &[7; 1][..wrong]].concat(), [noise(before), noise(after)]);
        let mut segments =
            vec![Segment { sequence: 0, tokens: &others[0] }, Segment { sequence: SUBJECT, tokens: &own }];
        segments.push(Segment { sequence: 2, tokens: &others[1] });
        segments.retain(|each| each.sequence == SUBJECT || (neighbours.is_some() && !each.tokens.is_empty()));
        session.decode(&segments).unwrap();
        let first = if neighbours.is_some() { before } else { 0 };
        found.0.extend((first..first + kept).map(|index| row(session, index as u32)));
        wanted.0.extend(expected("logits").rows(at..at + kept).0);
        session.keep(SUBJECT, kept as u32);
        if script.usize(..3) == 0 {
            session.draft(SUBJECT, TOKENS[at + kept], 0).unwrap();
            drafts.0.push(row(session, 0));
        }
    }
    (found, wanted, drafts)
}

/// Gives the subject's logits and drafts.
fn check_among_others(session: &mut Session, tier: &str) -> (Table, Table) {
    let (found, wanted, drafts) = converse_among(session, Some(1));
    found.assert_near(&wanted, &MANIFEST["tolerances"][tier], "among others");
    (found, drafts)
}

fn three_sequences(options: &str) -> Built {
    fixture_with_draft(&format!("--sequences 3 {options}"))
}

#[test]
fn on_the_cpu_a_sequence_gets_the_very_logits_that_it_gets_alone() {
    for (precision, tier) in [("float", "float"), ("fast", "int8")] {
        let session = &mut three_sequences(&format!("--gpu none --precision {precision}")).session();
        let (among_others, (alone, _, drafts)) = (check_among_others(session, tier), converse_among(session, None));
        assert!(among_others == (alone, drafts), "{precision}");
    }
}

/// How many guesses a step has depends on the other requests.
#[test]
fn on_the_cpu_the_size_of_a_step_changes_no_bit() {
    for options in ["--precision float", "--precision fast --kv int8"] {
        let session = &mut fixture(&format!("--gpu none {options}")).session();
        let mut in_steps_of = |size: usize| {
            session.reset(0).unwrap();
            session.chunk(&TOKENS[..35]).unwrap();
            let mut logits = Vec::new();
            for tokens in TOKENS[35..130].chunks(size) {
                session.decode_one(0, tokens).unwrap();
                logits.extend((0..tokens.len() as u32).map(|index| row(session, index)));
            }
            logits
        };
        let singly = in_steps_of(1);
        assert!(in_steps_of(5) == singly && in_steps_of(8) == singly, "{options}");
    }
}

fn check_neighbours_change_no_bit(options: &str) {
    let built = three_sequences(options);
    let session = &mut built.session();
    let (first, (second, _, drafts)) = (check_among_others(session, "float"), converse_among(session, Some(2)));
    assert!(first == (second, drafts));
    // The start-up checks run two sequences in a step.
    built.assert_scores(4, "--step 4", "float");
}

#[test]
#[ignore = "slow"]
fn on_the_emulator_the_neighbours_change_no_bit() {
    check_neighbours_change_no_bit(&format!("{AMPERE} --kv f16"));
}

#[test]
#[ignore = "slow"]
fn sequences_share_a_step_with_offloaded_experts_a_paged_cache_and_two_gpus() {
    let options = format!("{PAIR} --split layers --kv f16 --kv-resident 96 --expert-slots 3");
    check_among_others(&mut three_sequences(&options).session(), "float");
}

/// Every sequence reads the fixture's text from its start, each at a depth of its own.
fn check_sixteen_rows(options: &str, rounds: usize) {
    let built = fixture_with_draft(&format!("--sequences 12 {options}"));
    let (session, all) = (&mut built.session(), expected("logits"));
    let capacities = session.capacities();
    assert_eq!((capacities.rows, capacities.rows_per_sequence, capacities.pool), (16, 8, 12 * 320));
    session.set_base(0, 11 * 320).unwrap();
    session.chunk(&TOKENS[..53]).unwrap();
    (1..12).for_each(|sequence| session.set_base(sequence, (sequence - 1) * 320).unwrap());
    let (mut found, mut wanted) = (Table::default(), Table::default());
    for round in 0..rounds {
        // Twelve sequences have 13 to 16 rows.
        let range = |sequence: u32| {
            let at = session.position(sequence) as usize;
            at..at + if (sequence as usize + round).is_multiple_of(5) { 2 } else { 1 } + usize::from(sequence == 7)
        };
        let ranges: Vec<_> = (0..12).rev().map(|sequence| (sequence, range(sequence))).collect();
        let segments =
            ranges.iter().map(|(sequence, range)| Segment { sequence: *sequence, tokens: &TOKENS[range.clone()] });
        session.decode(&segments.collect::<Vec<_>>()).unwrap();
        for (index, position) in (0..).zip(ranges.into_iter().flat_map(|(_, range)| range)) {
            found.0.push(row(session, index));
            wanted.0.push(all.0[position].clone());
        }
    }
    found.assert_near(&wanted, &MANIFEST["tolerances"]["float"], options);
    built.assert_scores(9, "--step 9", "float");
}

#[test]
fn twelve_sequences_share_a_step_on_the_cpu() {
    check_sixteen_rows("--gpu none --ram 8GB --precision float", 10);
}

/// Deep in the context too, two sequences must share the rows that one cannot take.
#[test]
fn the_self_test_fills_a_step_of_sixteen_rows() {
    let built = fixture("--sequences 12 --gpu none --ram 8GB");
    let printed = run(built.runtime().args(["--self-test", "--tokens", "20"])).succeeded().stdout;
    assert!(printed.contains("attention"), "{printed}");
}

#[test]
#[ignore = "slow"]
fn twelve_sequences_share_a_step_on_the_emulator() {
    check_sixteen_rows(&format!("{AMPERE} --kv f16"), 3);
}

/// The logits of the last 16 of 76 tokens. A first chunk ends inside a key block, and the rest come `step` at a time.
fn rotated(session: &mut Session, rope: fn(u32) -> [u32; 3], step: usize) -> Table {
    let (positions, mut logits): (Vec<_>, _) = ((0..76).map(rope).collect(), Table::default());
    session.reset(2).unwrap();
    let starts: Vec<_> = [0, 29].into_iter().chain((60..76).step_by(step)).chain([76]).collect();
    for range in starts.windows(2).map(|ends| ends[0]..ends[1]) {
        let kind = if range.start < 60 { ProgramKind::Prefill } else { ProgramKind::Decode };
        let segment = strata_plan::Segment {
            sequence: 2,
            base: 240,
            position: range.start as u32,
            tokens: &TOKENS[range.clone()],
            rope_positions: Some(&positions[range.clone()]),
        };
        let run = session.executor.set_segments(kind, &[segment]).unwrap();
        session.executor.run(&run).unwrap();
        logits.0.extend((0..range.len() as u32).filter(|_| range.start >= 60).map(|index| row(session, index)));
    }
    logits
}

/// As for a picture six tokens wide. At widths of 4, 5 and 7 a token has a near-tie, which f16 decides differently.
fn as_a_picture(token: u32) -> [u32; 3] {
    [5, 5 + (token + 2) / 6, 5 + (token + 2) % 6]
}

fn check_rope_positions(options: &str) {
    let (tolerances, text) = (&MANIFEST["tolerances"]["float"], expected("logits").rows(60..76));
    let session = &mut three_sequences(options).session();
    // Attention sees only differences of positions.
    rotated(session, |token| [token + 1000, token + 77, token], 3).assert_near(&text, tolerances, "shifted");

    // In steps of 8 no block key needs a rope position of an earlier run, but for the one that the first chunk ends in.
    let on_cpu = rotated(&mut three_sequences(FLOAT).session(), as_a_picture, 8);
    assert!(std::panic::catch_unwind(|| on_cpu.assert_near(&text, tolerances, "as text")).is_err());
    rotated(session, as_a_picture, 3).assert_near(&on_cpu, tolerances, "as a picture");
}

#[test]
fn rope_positions_are_apart_from_cache_indices_on_the_cpu() {
    check_rope_positions(FLOAT);
}

#[test]
#[ignore = "slow"]
fn rope_positions_are_apart_from_cache_indices_on_the_emulator() {
    check_rope_positions(&format!("{AMPERE} --kv f16"));
}

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn neighbours_full_steps_and_rope_positions_on_a_real_gpu() {
    let options = format!("{REAL_GPU} --kv f16");
    check_neighbours_change_no_bit(&options);
    check_sixteen_rows(&options, 10);
    check_rope_positions(&options);
}
