//! Conversations with the fixture that every back end and placement must get right.

use super::*;
use strata_generate::Model;
use strata_run::Session;

pub fn row(session: &mut Session, row: u32) -> Vec<f32> {
    let mut logits = vec![0.0; session.capacities().vocabulary as usize];
    session.logits(row, &mut logits).unwrap();
    assert_eq!(session.top_k(row).tokens[0], argmax(&logits));
    logits
}

/// Windows of every size, whose later tokens are wrong and taken back, between chunks and after drafts.
pub fn check_taking_back(options: &str, count: usize) {
    let (mut session, mut random) = (fixture_with_draft(options).session(), Rng::with_seed(1));
    let (mut found, mut wanted, all) = (Table::default(), Table::default(), expected("logits"));
    while session.position(0) < count as u32 {
        let at = session.position(0) as usize;
        if random.usize(..8) == 0 {
            session.chunk(&TOKENS[at..at + 1 + random.usize(..10)]).unwrap();
            continue;
        }
        (0..random.u32(..3)).for_each(|ahead| session.draft(0, random.u32(..384), ahead).unwrap());
        let size = 1 + random.usize(..8);
        let kept = random.usize(..size + 1);
        let window = (0..size).map(|index| if index < kept { TOKENS[at + index] } else { random.u32(..384) });
        session.decode_one(0, &window.collect::<Vec<_>>()).unwrap();
        found.0.extend((0..kept as u32).map(|index| row(&mut session, index)));
        wanted.0.extend(all.rows(at..at + kept).0);
        session.keep(0, kept as u32);
    }
    found.assert_near(&wanted, &MANIFEST["tolerances"]["float"], options);
}

/// Going back to a snapshot changes no bit, nor does parking the conversation.
pub fn check_snapshots(options: &str) {
    let mut session = fixture_with_draft(options).session();
    session.prefill(0, &TOKENS[..66]).unwrap();
    // The snapshot falls inside a key block, and inside a step whose further tokens are taken back after it.
    session.decode_one(0, &[&TOKENS[66..69], &[1, 2, 3, 4, 5]].concat()).unwrap();
    let records_at = session.capacities().state_bytes.next_multiple_of(256);
    session.save_state(0, 0).unwrap();
    session.save_kv(0..69, records_at).unwrap();
    session.resume(0, &TOKENS[..69], 0).unwrap();
    let go_on = |session: &mut Session| {
        session.draft(0, TOKENS[69], 0).unwrap();
        let guess = row(session, 0);
        session.decode_one(0, &TOKENS[69..77]).unwrap();
        (guess, Table((0..8).map(|index| row(session, index)).collect()))
    };
    let first = go_on(&mut session);
    first.1.assert_near(&expected("logits").rows(69..77), &MANIFEST["tolerances"]["float"], options);

    session.resume(0, &TOKENS[..69], 0).unwrap();
    assert!(go_on(&mut session) == first, "going back changed the logits");

    session.reset(0).unwrap();
    session.prefill(0, &TOKENS[200..290]).unwrap();
    session.load_kv(0..69, records_at).unwrap();
    session.resume(0, &TOKENS[..69], 0).unwrap();
    assert!(go_on(&mut session) == first, "another conversation in between changed the logits");
}

/// Drafts at each position from `first` on, then follows the chain.
pub fn check_drafts(options: &str, tier: &str, first: usize) {
    let (mut session, mut found) = (fixture_with_draft(options).session(), Table::default());
    session.prefill(0, &TOKENS[..first]).unwrap();
    for &token in &TOKENS[first..] {
        session.draft(0, token, 0).unwrap();
        found.0.push(row(&mut session, 0));
        session.decode_one(0, &[token]).unwrap();
    }
    for (ahead, token) in (0..).zip(numbers(&MANIFEST["mtp"]["chain_tokens"])) {
        session.draft(0, token, ahead).unwrap();
        found.0.push(row(&mut session, 0));
    }
    found.assert_near(&expected("mtp-logits").rows(first..303), &MANIFEST["mtp"]["tolerances"][tier], options);
}

/// Chunks that fetch ahead and that wait for their picks, each followed by windows. Gives the hits and the picks.
pub fn converse(built: &Built) -> (u64, u64) {
    let (mut session, all) = (built.session(), expected("logits"));
    let (mut found, mut wanted) = (Table::default(), Table::default());
    for chunk in [3, 64, 9] {
        let at = session.position(0) as usize;
        session.chunk(&TOKENS[at..at + chunk]).unwrap();
        for size in [1, 8, 1, 3, 1, 1] {
            let at = session.position(0) as usize;
            session.decode_one(0, &TOKENS[at..at + size]).unwrap();
            found.0.extend((0..size as u32).map(|index| row(&mut session, index)));
            wanted.0.extend(all.rows(at..at + size).0);
        }
    }
    found.assert_near(&wanted, &MANIFEST["tolerances"]["float"], "a conversation");
    session.gauges().expert_hits.unwrap()
}
