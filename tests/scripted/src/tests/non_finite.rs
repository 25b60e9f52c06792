//! Whatever resumes from a KV entry that was not finite has such logits too.

use super::*;
use strata_generate::Finish;

fn clean(turns: &[&str]) -> String {
    say(&mut engine(&mut Scripted::new(SHAPE), Speculation::Off), turns).0
}

#[test]
fn only_the_request_that_met_it_fails() {
    let long = "long ".repeat(1000);
    // In the first chunk, after a snapshot, in the last decode step of the prompt, and in the answer.
    for (state_bytes, nan_at) in [0, 4096].into_iter().flat_map(|state| [100, 3000, 5085, 5100].map(|at| (state, at))) {
        let mut model = Scripted::new(Shape { state_bytes, nan_at: Some(nan_at), ..SHAPE });
        let mut engine = engine(&mut model, Speculation::Auto);
        let (first, _) = say(&mut engine, &["Hi."]);
        let turns = ["Hi.", &first, &long];
        let (_, failed) = say(&mut engine, &turns);
        assert!(matches!(failed.finish, Finish::NonFinite(_)), "{nan_at}: {failed:?}");
        assert_eq!(failed.failure().unwrap().exit_code(), 5);

        let (answer, retried) = say(&mut engine, &turns);
        assert_eq!((answer, retried.cached_tokens), (clean(&turns), failed.cached_tokens), "{nan_at}");
        assert!(retried.cached_tokens > 0);
    }
}

#[test]
fn what_a_cancelled_request_spoilt_fails_one_retry_at_most() {
    let long = "long ".repeat(1000);
    for state_bytes in [0, 4096] {
        let mut model = Scripted::new(Shape { state_bytes, nan_at: Some(100), ..SHAPE });
        let mut engine = engine(&mut model, Speculation::Off);
        let request = chat(&engine, &[&long]);
        assert_eq!(run_for(&mut engine, request, 6).1.finish, Finish::Cancelled);
        assert!(matches!(say(&mut engine, &[&long]).1.finish, Finish::NonFinite(_)));
        assert_eq!(say(&mut engine, &[&long]).0, clean(&[&long]));
    }
}

#[test]
fn a_draft_row_only_ends_its_draft() {
    let mut model = Scripted::new(Shape { draft_accuracy: Some(1.0), nan_drafts: true, ..SHAPE });
    let (text, outcome) = say(&mut engine(&mut model, Speculation::Draft), &["Go."]);
    assert_eq!((text, outcome.drafted_tokens), (clean(&["Go."]), 0));
    assert!(model.counts.drafts > 0);
}
