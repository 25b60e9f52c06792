//! What generation does with a model: greedy text, drafts, taking tokens back and snapshots.

use crate::support::*;
use serde_json::{Value, json};
use strata_generate::Model;
use strata_run::Session;
use strata_text::{ChatTemplate, Tokenizer};

fn assert_greedy(session: &mut Session, prompt: &[u32], expected: &Value, stable: &str) {
    session.reset(0).unwrap();
    let (&(mut token), earlier) = prompt.split_last().unwrap();
    session.prefill(0, earlier).unwrap();
    for (index, &next) in
        numbers(&expected["tokens"]).iter().take(expected[stable].as_u64().unwrap() as usize).enumerate()
    {
        session.decode_one(0, &[token]).unwrap();
        token = session.top_k(0).tokens[0];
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

#[test]
fn rejected_tokens_leave_no_trace_on_the_cpu() {
    check_taking_back(FLOAT, 290);
}

#[test]
#[ignore = "slow"]
fn rejected_tokens_leave_no_trace_on_the_emulator() {
    check_taking_back(AMPERE, 120);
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

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn drafts_rollback_and_snapshots_on_a_real_gpu() {
    check_drafts(REAL_GPU, "float", 0);
    check_taking_back(REAL_GPU, 290);
    check_snapshots(REAL_GPU);
}
