use super::*;
use crate::model::ENTRY_BYTES;
use crate::sequence::mix;

fn read(outcome: &Outcome) -> u32 {
    outcome.prompt_tokens - outcome.cached_tokens
}

#[test]
fn a_short_request_moves_only_what_it_overwrites() {
    let mut model = Scripted::new(SHAPE);
    let mut engine = engine(&mut model, Speculation::Off);
    let long = "long ".repeat(4000);
    let (answer, _) = say(&mut engine, &[&long]);
    say(&mut engine, &["A title, please."]);
    assert!(read(&say(&mut engine, &[&long, &answer, "More."]).1) < 40);
    assert!(model.counts.moved_entries <= 3 * 512, "{}", model.counts.moved_entries);
}

#[test]
fn many_short_requests_do_not_evict_a_long_conversation() {
    let mut model = Scripted::new(Shape { conversation_bytes: 64 << 10, ..SHAPE });
    let mut engine = engine(&mut model, Speculation::Off);
    let long = "long ".repeat(4000);
    let (answer, _) = say(&mut engine, &[&long]);
    for index in 0..60 {
        let question = format!("Title {index}?");
        let (title, _) = say(&mut engine, &[&question]);
        say(&mut engine, &["Something else."]);
        assert!(say(&mut engine, &[&question, &title, "Again."]).1.cached_tokens > 0, "{index}");
    }
    assert!(read(&say(&mut engine, &[&long, &answer, "More."]).1) < 100);
}

#[test]
fn two_conversations_alternate_in_room_for_little_more_than_one() {
    let mut model = Scripted::new(Shape { conversation_bytes: 13_000 * ENTRY_BYTES, ..SHAPE });
    let mut engine = engine(&mut model, Speculation::Off);
    let mut conversations = ["a", "b"].map(|letter| vec![letter.repeat(10_000)]);
    for round in 0..4 {
        for turns in &mut conversations {
            let (answer, outcome) = say(&mut engine, &turns.iter().map(String::as_str).collect::<Vec<_>>());
            assert!(round == 0 || read(&outcome) < 200, "round {round}: {outcome:?}");
            turns.extend([answer, "Go on.".into()]);
        }
    }
}

#[test]
fn a_model_without_state_resumes_anywhere_and_needs_no_room_for_it() {
    let mut model = Scripted::new(Shape { state_bytes: 0, conversation_bytes: 0, ..SHAPE });
    let mut engine = engine(&mut model, Speculation::Off);
    say(&mut engine, &["The same up to here, then this."]);
    let (_, outcome) = say(&mut engine, &["The same up to here, and now that."]);
    assert_eq!(outcome.cached_tokens as usize, 1 + "user\nThe same up to here, ".len());
}

/// Follow-ups, retries, edits and disconnects at random. The model itself faults on a wrong KV entry or state.
#[test]
fn nothing_that_the_cache_holds_changes_an_answer() {
    let rooms = [0, 1024, 3000, 9000, 40_000, 1 << 20];
    for (case, (state_bytes, conversation_bytes)) in
        [0, 1000].into_iter().flat_map(|state| rooms.map(|room| (state, room))).enumerate()
    {
        let shape =
            Shape { context: 1024, chunk: 64, state_bytes, conversation_bytes, draft_accuracy: Some(0.7), ..SHAPE };
        let (mut model, mut fresh_model) =
            (Scripted::new(shape), Scripted::new(Shape { conversation_bytes: 0, ..shape }));
        let mut cached = engine(&mut model, Speculation::Auto);
        let chat_format = engine(&mut fresh_model, Speculation::Off).chat_format().clone();
        let mut state = case as u64;
        let mut below = |limit: usize| {
            state = mix(state, 1);
            state as usize % limit
        };
        let (mut conversations, mut hits) = (vec![Vec::<String>::new()], 0);
        for step in 0..60 {
            let mut turns = conversations[conversations.len() - 1 - below(conversations.len().min(6))].clone();
            turns.truncate(if below(3) == 0 || turns.len() > 9 { below(4) } else { usize::MAX });
            if turns.len().is_multiple_of(2) {
                turns.push(["x", "y"][below(2)].repeat(1 + below(90)));
            }
            let texts: Vec<_> = turns.iter().map(String::as_str).collect();
            let patience = if below(4) == 0 { below(12) as u32 } else { u32::MAX };
            let request = chat(&cached, &texts);
            let (answer, outcome) = run_for(&mut cached, request, patience);
            let (expected, _) = say(&mut Engine::new(&mut fresh_model, chat_format.clone()), &texts);
            assert!(answer == expected || (patience < 12 && expected.starts_with(&answer)), "case {case}, step {step}");
            hits += u32::from(outcome.cached_tokens > 0);
            turns.extend((!answer.is_empty()).then_some(answer));
            conversations.push(turns);
        }
        assert!(hits > if conversation_bytes < 40_000 { 1 } else { 36 }, "case {case}: {hits} hits");
    }
}

#[test]
fn a_snapshot_costs_a_short_prompt_no_step_of_its_own() {
    let mut model = Scripted::new(SHAPE);
    let mut engine = engine(&mut model, Speculation::Off);
    let mut complete = |tokens: &[u32]| {
        let mut request = chat_format(Speculation::Off).completion(tokens.into()).unwrap();
        request.max_tokens = Some(1);
        run_for(&mut engine, request, u32::MAX).1.cached_tokens
    };
    assert_eq!([complete(&[97, 98, 99, 100, 101, 102]), complete(&[97, 98, 99, 100, 101, 120, 121])], [0, 5]);
    drop(engine);
    assert_eq!(model.counts.steps, [((1, 6), 1), ((1, 2), 1)].into());
}
