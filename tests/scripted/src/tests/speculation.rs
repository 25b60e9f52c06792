use super::*;
use crate::model::Counts;
use strata_generate::{Drafter, Fault, Model, Sampler};

const TOKENS: u32 = 400;

fn generate(engine: &mut Engine, prompt: &str, temperature: f32, presence_penalty: f32) -> (String, Outcome) {
    let mut request = chat(engine, &[prompt]);
    request.max_tokens = Some(TOKENS);
    (request.sampling.temperature, request.sampling.presence_penalty) = (temperature, presence_penalty);
    run_for(engine, request, u32::MAX)
}

fn with_draft_block(accuracy: f64, temperature: f32, penalty: f32) -> (String, Outcome, Counts) {
    let mut model = Scripted::new(Shape { draft_accuracy: Some(accuracy), ..SHAPE });
    let (text, outcome) = generate(&mut engine(&mut model, Speculation::Draft), "Go.", temperature, penalty);
    (text, outcome, model.counts)
}

fn plain(prompt: &str, temperature: f32, penalty: f32) -> String {
    generate(&mut engine(&mut Scripted::new(SHAPE), Speculation::Off), prompt, temperature, penalty).0
}

#[test]
fn drafts_change_no_token() {
    for (accuracy, temperature, penalty) in [(1.0, 0.0, 0.0), (0.8, 0.0, 0.0), (0.8, 1.0, 0.0), (0.9, 0.7, 1.5)] {
        let (text, outcome, _) = with_draft_block(accuracy, temperature, penalty);
        assert_eq!(text, plain("Go.", temperature, penalty));
        assert!(outcome.accepted_tokens > 0, "{outcome:?}");
        assert_eq!(outcome.accepted_tokens < outcome.drafted_tokens, accuracy < 1.0, "{outcome:?}");
    }
}

#[test]
fn a_draft_that_is_never_right_never_widens_a_step() {
    let (text, outcome, counts) = with_draft_block(0.0, 1.0, 0.0);
    assert_eq!((text, outcome.drafted_tokens), (plain("Go.", 1.0, 0.0), 0));
    assert!(counts.drafts > 0, "it must still be tried now and then");
}

#[test]
fn lookup_copies_from_the_conversation() {
    let script = format!("\n</think>\n\n{}", "Pack my box with five dozen liquor jugs. ".repeat(9));
    let prompt = format!("[[{}]]", script.bytes().map(|byte| format!("{byte:02x}")).collect::<String>());
    let mut model = Scripted::new(SHAPE);
    let (text, outcome) = generate(&mut engine(&mut model, Speculation::Lookup), &prompt, 0.0, 0.0);
    assert!(script.ends_with(&text) && text.len() == 9 * 41);
    assert!(outcome.accepted_tokens > 100, "{outcome:?}");
}

/// Knows the answer, and is wrong at every fifth position.
struct Oracle {
    prompt_tokens: usize,
    answer: String,
}

impl Drafter for Oracle {
    fn offer(&mut self, _: &[u32]) -> Option<usize> {
        Some(0)
    }

    fn next(
        &mut self,
        _: &mut dyn Model,
        _: u32,
        _: &mut Sampler,
        history: &[u32],
        guesses: &[u32],
    ) -> Result<Option<u32>, Fault> {
        let index = history.len() + guesses.len() - self.prompt_tokens;
        Ok(self.answer.as_bytes().get(index).map(|&byte| if index.is_multiple_of(5) { 0 } else { byte.into() }))
    }
}

#[test]
fn a_snapshot_after_rejected_guesses_holds_only_kept_tokens() {
    let mut model = Scripted::new(SHAPE);
    let mut engine = engine(&mut model, Speculation::Off);
    let expected = plain("Go.", 1.0, 0.0);
    let prompt_tokens = chat(&engine, &["Go."]).prompt().len();
    let answer = expected.clone();
    engine.add_drafter(move || Box::new(Oracle { prompt_tokens, answer: answer.clone() }));
    let (text, outcome) = generate(&mut engine, "Go.", 1.0, 0.0);
    assert_eq!(text, expected);
    assert!((1..outcome.drafted_tokens).contains(&outcome.accepted_tokens));

    say(&mut engine, &["In between."]);
    let (answer, outcome) = say(&mut engine, &["Go.", &text, "More."]);
    assert_eq!(outcome.cached_tokens, prompt_tokens as u32 + TOKENS - 1);
    assert_eq!(
        answer,
        say(&mut super::engine(&mut Scripted::new(SHAPE), Speculation::Off), &["Go.", &text, "More."]).0
    );
}
