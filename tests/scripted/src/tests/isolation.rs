//! No request depends on its neighbours. The named cases are faults that other engines have had.

use super::clients::{Clients, solo};
use super::*;
use crate::model::ENTRY_BYTES;
use crate::sequence::mix;
use strata_generate::{Finish, RequestId};

const CASES: u64 = 40;
const SMALL: Shape = Shape { context: 1024, sequences: 4, chunk: 64, chunk_micros: 100_000, ..SHAPE };

fn assert_solo(clients: &Clients, shape: Shape, id: RequestId, question: &str, max_tokens: u32) {
    assert_eq!(clients.all[&id].text, solo(shape, clients.request(question, max_tokens)), "{question}");
}

#[test]
fn a_sequence_that_forks_within_a_page_keeps_none_of_the_others_entries() {
    for state_bytes in [0, 4096] {
        let shape = Shape { state_bytes, ..SMALL };
        let mut model = Scripted::new(shape);
        let mut clients = Clients::new(&mut model, Speculation::Off);
        let mut forks = Vec::new();
        for seed in 0..4 {
            let mut request = clients.request("The same question.", 100);
            request.sampling.seed = seed;
            forks.push((clients.submit(request.clone()), solo(shape, request)));
            (0..2 * seed + 1).for_each(|_| clients.step());
        }
        clients.finish();
        assert!(forks.iter().all(|(id, alone)| clients.all[id].text == *alone) && forks[0].1 != forks[1].1);
        assert!(forks[1..].iter().all(|&(id, _)| clients.outcome(id).cached_tokens > 20));
    }
}

#[test]
fn drafts_neither_mix_answers_nor_take_slots() {
    let shape = Shape { sequences: 8, rows: 16, pool: Some(4096), draft_accuracy: Some(0.9), ..SMALL };
    let mut model = Scripted::new(shape);
    let mut clients = Clients::new(&mut model, Speculation::Auto);
    let ids: Vec<_> = (0..8).map(|index| clients.ask(&index.to_string(), 300)).collect();
    clients.finish();
    for (index, &id) in ids.iter().enumerate() {
        assert_solo(&clients, shape, id, &index.to_string(), 300);
    }
    assert!(ids.iter().map(|&id| clients.outcome(id).accepted_tokens).sum::<u32>() > 100);
    assert!(model.counts.steps.keys().any(|&(sequences, rows)| sequences == 8 && rows > 8));
    assert_eq!(model.counts.resumes, 0);
}

#[test]
fn a_full_pool_fails_no_request_and_has_none_read_again() {
    for (conversation_bytes, pool) in [(0, 1500), (500 * ENTRY_BYTES, 1024), (1 << 20, 1024)] {
        let shape = Shape { conversation_bytes, pool: Some(pool), ..SMALL };
        let mut model = Scripted::new(shape);
        let mut clients = Clients::new(&mut model, Speculation::Off);
        let ids = ["a", "b", "c", "d"].map(|question| (clients.ask(question, u32::MAX), question));
        clients.finish();
        for (id, question) in ids {
            assert_eq!(clients.outcome(id).finish, Finish::ContextFull);
            assert_solo(&clients, shape, id, question, u32::MAX);
        }
        assert_eq!(clients.most_running, 4);
        let least = clients.least_read();
        assert_eq!(model.counts.read, least);
    }
}

#[test]
fn snapshots_take_nothing_from_the_pool() {
    let mut model = Scripted::new(SMALL);
    let mut clients = Clients::new(&mut model, Speculation::Off);
    (0..40).for_each(|index| _ = clients.ask(&index.to_string().repeat(50), 10));
    clients.finish();
    let rest = 256 - clients.request("New 0.", 1).prompt().len() as u32;
    (0..4).for_each(|index| _ = clients.ask(&format!("New {index}."), rest));
    clients.run_until(|clients| clients.engine.load().pool_used == 1024);
    assert_eq!((clients.engine.load().running, clients.engine.load().paused), (4, 0));
    clients.finish();
}

#[test]
fn a_collapse_stays_with_its_request() {
    for (sequences, nan_at) in [(1, 300), (1, 550), (2, 300), (4, 550)] {
        let shape = Shape { sequences, nan_at: Some(nan_at), ..SMALL };
        let mut model = Scripted::new(shape);
        let mut clients = Clients::new(&mut model, Speculation::Off);
        let long = "long ".repeat(100);
        let (beside, doomed) = (clients.ask("Beside.", 250), clients.ask(&long, 100));
        clients.finish();
        assert!(matches!(clients.outcome(doomed).finish, Finish::NonFinite(_)));
        let later = [long.as_str(), "a", "b", "c"].map(|question| (clients.ask(question, 100), question));
        clients.finish();
        assert_solo(&clients, shape, beside, "Beside.", 250);
        later.into_iter().for_each(|(id, question)| assert_solo(&clients, shape, id, question, 100));
    }
}

#[test]
fn requests_that_are_held_back_or_leave_leak_no_slot() {
    let shape = Shape { conversation_bytes: 3 * SMALL.state_bytes, ..SMALL };
    let mut model = Scripted::new(shape);
    let mut clients = Clients::new(&mut model, Speculation::Off);
    for round in 0..30 {
        let ids: Vec<_> =
            (0..8).map(|index| clients.ask(&format!("{index} {round} ").repeat(20 * index), 200)).collect();
        (0..round).for_each(|_| clients.step());
        ids.into_iter().for_each(|id| clients.leave(id));
        clients.finish();
    }
    (0..5).for_each(|index| _ = clients.ask(&index.to_string(), 100));
    clients.run_until(|clients| clients.engine.load().running == 5);
    assert_eq!(clients.engine.load().paused, 1);
    clients.finish();
}

/// Arrivals, follow-ups, forks and disconnects at random, on plans of every shape and with any room down to none.
#[test]
fn every_answer_is_that_of_a_solo_run() {
    let (mut completed, mut hits, mut overlapped) = (0, 0, 0);
    for case in 0..CASES {
        let mut state = case;
        let mut below = |limit: usize| {
            state = mix(state, 1);
            state as usize % limit
        };
        let (context, sequences) = ([200, 256, 333][below(3)], [1, 1, 2, 3, 4, 10][below(6)]);
        let shape = Shape {
            context,
            sequences,
            pool: (sequences > 1).then_some(context + [0, 5, 100, 700][below(4)]),
            rows: [3, 8, 16][below(3)],
            chunk: [16, 64][below(2)],
            state_bytes: [0, 100, 700][below(3)],
            conversation_bytes: [0, 256, 1024, 2500, 6000, 1 << 20][below(6)],
            draft_accuracy: Some(0.8),
            chunk_micros: 300_000,
            step_micros: [10_000, 400_000][below(2)],
            ..SHAPE
        };
        let mut model = Scripted::new(shape);
        let mut clients = Clients::new(&mut model, [Speculation::Off, Speculation::Auto][below(2)]);
        let mut sent: Vec<(RequestId, Request)> = Vec::new();
        for _ in 0..24 {
            let mut prompt = Vec::new();
            if let Some((id, earlier)) = sent.get(below(sent.len() + 2)) {
                prompt = earlier.prompt().iter().copied().chain(clients.all[id].text.bytes().map(u32::from)).collect();
                prompt.truncate([earlier.prompt().len(), below(200), usize::MAX][below(3)]);
            }
            prompt.extend(vec![97 + below(3) as u32; usize::from(prompt.is_empty()) + [0, 3, below(150)][below(3)]]);
            prompt.truncate(context as usize - 1);
            let mut request = clients.engine.chat_format().completion(prompt).unwrap();
            request.max_tokens = (below(6) > 0).then_some(1 + below(40) as u32);
            (request.sampling.seed, request.sampling.temperature) = (below(3) as u64, below(2) as f32);
            sent.push((clients.submit(request.clone()), request));
            (0..[0, 2, 8, 40][below(4)]).for_each(|_| clients.step());
            if below(3) == 0 {
                clients.leave(sent[sent.len() - 1 - below(sent.len().min(4))].0);
            }
        }
        clients.finish();
        for (id, request) in sent {
            let (client, outcome, alone) = (&clients.all[&id], clients.outcome(id), solo(shape, request));
            let is_cancelled = client.has_left && outcome.finish == Finish::Cancelled;
            assert!(client.text == alone || (is_cancelled && alone.starts_with(&client.text)), "{case}: {shape:?}");
            completed += u64::from(!is_cancelled);
            hits += u64::from(outcome.cached_tokens > 0);
        }
        overlapped += u64::from(clients.most_running > sequences as usize);
    }
    assert!(completed > 15 * CASES && hits > 5 * CASES && overlapped > CASES / 4, "{completed} {hits} {overlapped}");
}
