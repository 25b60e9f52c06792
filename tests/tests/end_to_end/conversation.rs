//! What generation does with a model: greedy text, drafts, taking tokens back and snapshots.

use crate::support::*;
use serde_json::{Value, json};
use strata_generate::Model;
use strata_run::Session;
use strata_text::{ChatTemplate, Tokenizer};

const FLOAT: &str = "--gpu none --precision float";

pub fn row(session: &mut Session, row: u32) -> Vec<f32> {
    let mut logits = vec![0.0; session.capacities().vocabulary as usize];
    session.logits(row, &mut logits).unwrap();
    assert_eq!(session.shortlist(row).tokens[0], argmax(&logits));
    logits
}

fn assert_greedy(session: &mut Session, prompt: &[u32], expected: &Value, stable: &str) {
    session.reset().unwrap();
    let (&(mut token), earlier) = prompt.split_last().unwrap();
    session.feed(earlier).unwrap();
    for (index, &next) in
        numbers(&expected["tokens"]).iter().take(expected[stable].as_u64().unwrap() as usize).enumerate()
    {
        session.window(&[token]).unwrap();
        token = session.shortlist(0).tokens[0];
        assert_eq!(token, next, "token {index}");
    }
}

#[test]
fn greedy_tokens_follow_the_sequence_and_the_chat() {
    for (options, stable) in [(FLOAT, "stable_float"), ("--gpu none", "stable_int8")] {
        let mut session = fixture(options).session();
        assert_greedy(&mut session, &TOKENS, &MANIFEST["greedy"], stable);
        assert_greedy(&mut session, &numbers(&MANIFEST["chat"]["prompt"]), &MANIFEST["chat"]["greedy"], stable);
    }
}

#[test]
fn the_plans_own_tokenizer_and_template_give_the_prompts() {
    let (text, chat) = (fixture(FLOAT).plan().text, &MANIFEST["chat"]);
    let tokenizer = Tokenizer::new(&text.vocabulary).unwrap();
    for (input, tokens) in MANIFEST["tokenizer"].as_object().unwrap() {
        assert_eq!(tokenizer.encode(input), numbers(tokens), "{input:?}");
    }
    let template = ChatTemplate::new(&text.chat_template.unwrap(), &tokenizer).unwrap();
    let prompt =
        template.render(&tokenizer, json!({"messages": chat["messages"], "add_generation_prompt": true})).unwrap();
    assert_eq!(
        (prompt.text().as_str(), prompt.tokens(&tokenizer)),
        (chat["text"].as_str().unwrap(), numbers(&chat["prompt"]))
    );
}

/// Windows of every size, whose later tokens are wrong and taken back, between chunks and after drafts.
pub fn check_taking_back(options: &str, count: usize) {
    let (mut session, mut random) = (fixture_with_draft(options).session(), Random(1));
    let (mut found, mut wanted, all) = (Table::default(), Table::default(), expected("logits"));
    while session.position() < count as u32 {
        let at = session.position() as usize;
        if random.below(8) == 0 {
            session.chunk(&TOKENS[at..at + 1 + random.below(10)]).unwrap();
            continue;
        }
        (0..random.below(3) as u32).for_each(|ahead| session.draft(random.below(384) as u32, ahead).unwrap());
        let size = 1 + random.below(8);
        let kept = random.below(size + 1);
        let window = (0..size).map(|index| if index < kept { TOKENS[at + index] } else { random.below(384) as u32 });
        session.window(&window.collect::<Vec<_>>()).unwrap();
        found.0.extend((0..kept as u32).map(|index| row(&mut session, index)));
        wanted.0.extend(all.rows(at..at + kept).0);
        session.keep(kept as u32);
    }
    found.assert_near(&wanted, &MANIFEST["tolerances"]["float"], options);
}

#[test]
fn rejected_tokens_leave_no_trace_on_the_cpu() {
    check_taking_back(FLOAT, 290);
}

#[test]
#[ignore = "slow"]
fn rejected_tokens_leave_no_trace_on_the_emulator() {
    check_taking_back(AMPERE, 120);
}

pub fn check_snapshots(options: &str) {
    let mut session = fixture_with_draft(options).session();
    session.feed(&TOKENS[..66]).unwrap();
    // The snapshot falls inside a key block, and after a window that was partly taken back.
    session.window(&[&TOKENS[66..69], &[1, 2]].concat()).unwrap();
    session.keep(3);
    let records_at = session.capacities().state_bytes.next_multiple_of(256);
    session.save_state(0).unwrap();
    session.save_records(0..69, records_at).unwrap();
    let go_on = |session: &mut Session| {
        session.draft(TOKENS[69], 0).unwrap();
        let guess = row(session, 0);
        session.window(&TOKENS[69..77]).unwrap();
        (guess, Table((0..8).map(|index| row(session, index)).collect()))
    };
    let first = go_on(&mut session);
    first.1.assert_near(&expected("logits").rows(69..77), &MANIFEST["tolerances"]["float"], options);

    session.resume(&TOKENS[..69], 0).unwrap();
    assert!(go_on(&mut session) == first, "going back changed the logits");

    session.reset().unwrap();
    session.feed(&TOKENS[200..290]).unwrap();
    session.load_records(0..69, records_at).unwrap();
    session.resume(&TOKENS[..69], 0).unwrap();
    assert!(go_on(&mut session) == first, "another conversation in between changed the logits");
}

#[test]
fn snapshots_resume_exactly_on_the_cpu() {
    check_snapshots(FLOAT);
}

#[test]
#[ignore = "slow"]
fn snapshots_resume_exactly_on_the_emulator() {
    check_snapshots(AMPERE);
}

/// Drafts at each position from `first` on, then follows the chain.
pub fn check_drafts(options: &str, tier: &str, first: usize) {
    let (mut session, mut found) = (fixture_with_draft(options).session(), Table::default());
    session.feed(&TOKENS[..first]).unwrap();
    for &token in &TOKENS[first..] {
        session.draft(token, 0).unwrap();
        found.0.push(row(&mut session, 0));
        session.window(&[token]).unwrap();
    }
    for (ahead, token) in (0..).zip(numbers(&MANIFEST["mtp"]["chain_tokens"])) {
        session.draft(token, ahead).unwrap();
        found.0.push(row(&mut session, 0));
    }
    found.assert_near(&expected("mtp-logits").rows(first..303), &MANIFEST["mtp"]["tolerances"][tier], options);
}

#[test]
fn draft_logits_on_the_cpu() {
    check_drafts(FLOAT, "float", 0);
    check_drafts(FLOAT, "float", 250);
    check_drafts("--gpu none", "int8", 0);
}

#[test]
#[ignore = "slow"]
fn draft_logits_on_the_emulator() {
    check_drafts(AMPERE, "float", 270);
}
