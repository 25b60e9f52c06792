//! Plans for several sequences.

use super::clients::{Clients, solo};
use super::*;
use crate::model::Counts;
use std::time::Duration;

const FOUR: Shape = Shape { sequences: 4, chunk_micros: 100_000, step_micros: 10_000, ..SHAPE };

/// Runs so many different requests at once, each of which must get its solo answer.
fn together(shape: Shape, count: usize, speculation: Speculation) -> Scripted {
    let mut model = Scripted::new(shape);
    let mut clients = Clients::new(&mut model, speculation);
    let ids: Vec<_> = (0..count).map(|index| clients.ask(&index.to_string(), 300)).collect();
    clients.finish();
    for (index, id) in ids.iter().enumerate() {
        assert_eq!(clients.all[id].text, solo(shape, clients.request(&index.to_string(), 300)));
    }
    assert_eq!(clients.most_running, count);
    model
}

#[test]
fn answers_share_their_steps() {
    let counts = together(FOUR, 4, Speculation::Off).counts;
    assert_eq!((counts.steps[&(4, 4)], counts.resumes, counts.moved_entries), (299, 0, 0));
}

#[test]
fn more_sequences_than_rows_keep_every_row_busy() {
    let counts = together(Shape { sequences: 12, ..FOUR }, 12, Speculation::Off).counts;
    assert!(counts.steps[&(8, 8)] > 12 * 299 / 8 - 20 && counts.resumes == 0, "{:?}", counts.steps);
}

#[test]
fn more_requests_than_slots_take_turns() {
    let counts = together(FOUR, 6, Speculation::Off).counts;
    assert!(counts.steps[&(4, 4)] > 300 && (2..20).contains(&counts.resumes), "{:?}", counts.steps);
}

#[test]
fn drafts_shorten_as_the_rows_fill() {
    let rows_each = |count| {
        let shape = Shape { sequences: 8, draft_accuracy: Some(1.0), ..FOUR };
        let steps = together(shape, count, Speculation::Draft).counts.steps;
        let ((_, rows), _) =
            steps.iter().filter(|((sequences, _), _)| *sequences == count).max_by_key(|x| x.1).unwrap();
        rows / count
    };
    assert_eq!([1, 2, 4, 8].map(rows_each), [8, 4, 2, 1]);
}

#[test]
fn an_answer_keeps_flowing_beside_a_long_prompt() {
    let mut model = Scripted::new(FOUR);
    let mut clients = Clients::new(&mut model, Speculation::Off);
    let (answer, prompt) = (clients.ask("Go on.", 700), clients.ask(&"long ".repeat(4000), 1));
    clients.finish();
    assert!(clients.all[&answer].longest_silence() < Duration::from_millis(400));
    assert!(clients.all[&prompt].times[0] < clients.all[&answer].times[699] + Duration::from_secs(2));
    assert_eq!(model.counts.resumes, 0);
}

#[test]
fn requests_that_overlap_read_their_common_prefix_once() {
    for (state_bytes, steps_between) in [(0, 0), (4096, 0), (0, 2), (4096, 2), (4096, 4)] {
        let shape = Shape { state_bytes, ..FOUR };
        let mut model = Scripted::new(shape);
        let mut clients = Clients::new(&mut model, Speculation::Off);
        let questions = ["a", "b", "c", "c"].map(|end| "common ".repeat(400) + &end.repeat(100));
        let ids = questions.each_ref().map(|question| {
            (0..steps_between).for_each(|_| clients.step());
            clients.ask(question, 200)
        });
        clients.finish();
        for (id, question) in ids.iter().zip(&questions) {
            assert_eq!(clients.all[id].text, solo(shape, clients.request(question, 200)));
        }
        let Counts { read, steps, .. } = model.counts;
        assert!(
            read < 2800 + 3 * 150 + 4 * 200 && steps.contains_key(&(4, 4)),
            "{state_bytes}, {steps_between}: {read} {steps:?}"
        );
    }
}

#[test]
fn clients_that_keep_asking_keep_the_steps_full() {
    let mut model = Scripted::new(Shape { sequences: 8, chunk_micros: 20_000, ..FOUR });
    let mut clients = Clients::new(&mut model, Speculation::Off);
    while clients.all.len() < 32 {
        if clients.all.values().filter(|client| client.outcome.is_none()).count() < 8 {
            clients.ask(&format!("{} ", clients.all.len()).repeat(300), 100);
        }
        clients.step();
    }
    clients.finish();
    // A prompt's own steps are of one sequence and several rows.
    let answering = model.counts.steps.iter().filter(|((sequences, rows), _)| sequences == rows);
    let steps: u64 = answering.map(|(_, count)| count).sum();
    assert!(32 * 100 > 6 * steps, "{:?}", model.counts.steps);
}
