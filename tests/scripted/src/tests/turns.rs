//! Taking turns on a plan for one sequence.

use super::clients::{Clients, solo};
use super::*;
use crate::model::ENTRY_BYTES;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
/// A chunk takes half a second, and a decode step 20 ms.
const SLOW: Shape = Shape { chunk_micros: 500_000, step_micros: 20_000, ..SHAPE };

#[test]
fn short_requests_interrupt_a_long_prompt_and_nothing_is_read_again() {
    let (mut model, long) = (Scripted::new(SLOW), "long ".repeat(6000));
    let mut clients = Clients::new(&mut model, Speculation::Off);
    let id = clients.ask(&long, 24);
    for index in 1..=5 {
        clients.run_until(|clients| clients.now() >= 5 * index * SECOND);
        let question = format!("Title {index}?");
        let short = clients.ask(&question, 24);
        clients.run_until(|clients| clients.all[&short].outcome.is_some());
        assert!(clients.now() - clients.all[&short].submitted < SECOND && clients.all[&id].text.is_empty());
        assert_eq!(clients.all[&short].text, solo(SLOW, clients.request(&question, 24)));
    }
    clients.finish();
    assert_eq!(clients.all[&id].text, solo(SLOW, clients.request(&long, 24)));
    let alone = clients.outcome(id).prompt_tokens.div_ceil(SLOW.chunk) * SECOND / 2;
    assert!(clients.outcome(id).prompt_time < alone * 6 / 5);
    let least = clients.least_read();
    assert_eq!(model.counts.read, least);
    assert!(model.counts.moved_entries <= 5 * 3 * 512, "{}", model.counts.moved_entries);
}

#[test]
fn long_answers_take_turns_in_slices() {
    let mut model = Scripted::new(SLOW);
    let mut clients = Clients::new(&mut model, Speculation::Off);
    let ids = ["a", "b", "c"].map(|question| (clients.ask(question, 500), question));
    clients.finish();
    for (id, question) in ids {
        assert_eq!(clients.all[&id].text, solo(SLOW, clients.request(question, 500)));
        assert!(clients.all[&id].first_token() < SECOND && clients.all[&id].longest_silence() < 5 * SECOND);
    }
    let least = clients.least_read();
    assert_eq!(model.counts.read, least);
    assert!(model.counts.resumes < 20, "{}", model.counts.resumes);
}

#[test]
fn a_flood_of_short_requests_starves_neither_a_prompt_nor_an_answer() {
    for (question, max_tokens) in [("long ".repeat(400), 1), ("Go on.".into(), 300)] {
        let mut model = Scripted::new(SLOW);
        let mut clients = Clients::new(&mut model, Speculation::Off);
        let id = clients.ask(&question, max_tokens);
        while clients.all[&id].outcome.is_none() {
            assert!(clients.now() < 400 * SECOND);
            if clients.engine.load().waiting < 2 {
                clients.ask(&format!("{} is short.", clients.all.len()), 8);
            }
            clients.step();
        }
        assert!(clients.all.len() > 20);
    }
}

#[test]
fn without_room_to_swap_the_newcomer_waits() {
    let shape = Shape { conversation_bytes: SLOW.state_bytes, ..SLOW };
    let mut model = Scripted::new(shape);
    let mut clients = Clients::new(&mut model, Speculation::Off);
    let first = clients.ask("First.", 300);
    clients.step();
    let second = clients.ask("Second.", 10);
    clients.finish();
    assert!(clients.most_running == 1 && clients.all[&second].times[0] > clients.all[&first].times[299]);
    assert_eq!(clients.all[&second].text, solo(shape, clients.request("Second.", 10)));
}

#[test]
fn a_request_that_is_cancelled_while_paused_can_be_resumed() {
    let (mut model, long) = (Scripted::new(SLOW), "long ".repeat(1000));
    let mut clients = Clients::new(&mut model, Speculation::Off);
    let id = clients.ask(&long, 24);
    (0..3).for_each(|_| clients.step());
    clients.ask("Title?", 24);
    clients.run_until(|clients| clients.engine.load().paused == 1);
    clients.leave(id);
    clients.finish();
    let retry = clients.ask(&long, 24);
    clients.finish();
    assert_eq!(clients.outcome(retry).cached_tokens, 3 * SLOW.chunk);
    assert_eq!(clients.all[&retry].text, solo(SLOW, clients.request(&long, 24)));
}

#[test]
fn paused_requests_leave_half_of_the_buffer_to_the_prefix_cache() {
    let shape = Shape { context: 4096, conversation_bytes: 8 * SLOW.state_bytes + 4096 * ENTRY_BYTES, ..SLOW };
    let mut model = Scripted::new(shape);
    let mut clients = Clients::new(&mut model, Speculation::Off);
    (0..6).for_each(|index| _ = clients.ask(&index.to_string().repeat(1200), 300));
    clients.finish();
    // A fifth would fit, but its state and its 20 pages would take them past half of the buffer's 96 KiB.
    assert_eq!(clients.most_running, 4);
}
