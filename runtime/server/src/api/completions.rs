//! `/v1/completions`: no template, and no parsing.

use super::openai::{Envelope, token_text};
use super::{Prepared, formats, llama, prepared};
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Kind, Part, Scored, Transcript, Wire};
use serde_json::{Value, json};
use strata_generate::{Outcome, Prefill};

pub(super) fn read(body: &Field) -> Result<Prepared> {
    let (mut prompt, server) = (body.at("prompt"), body.work.server);
    if prompt.value[0].is_string() || prompt.value[0].is_array() {
        if prompt.value.get(1).is_some() {
            return Err(prompt.invalid("only one prompt can be taken; send one request for each"));
        }
        prompt = prompt.items()?.remove(0);
    }
    let text: Option<&str> = if prompt.value.is_array() { None } else { Some(prompt.required()?) };
    let tokens = match text.map(|text| server.chat_format.encode(text, true, body.work.prompt_limits())).transpose()? {
        Some(tokens) if body.at("add_special_tokens").optional()? == Some(false) => tokens,
        Some(tokens) => server.chat_format.tokenizer().with_begin(tokens),
        None => prompt.tokens()?,
    };
    let mut request = server.chat_format.completion(tokens)?;
    request.check(server.context)?;
    request.logprobs = body.at("logprobs").count()?;
    if !body.at("suffix").or_default::<&str>()?.is_empty() {
        return Err(body.at("suffix").invalid("filling in the middle is not supported"));
    }
    if let Some(format) = formats::read(body)? {
        server.chat_format.enforce(&mut request, &format, body.work)?;
    }
    let echo = match (body.at("echo").or_default()?, text) {
        (false, _) => String::new(),
        _ if request.logprobs.is_some() => return Err(body.at("echo").invalid("a prompt's logprobs are not computed")),
        (_, Some(text)) => text.into(),
        (_, None) => llama::spell(request.prompt(), body)?,
    };
    let envelope = Envelope::new(body, "cmpl", "text_completion")?;
    let wire = CompletionWire { envelope, echo, scored: request.logprobs.is_some(), offset: 0 };
    prepared(request, body, wire)
}

struct CompletionWire {
    envelope: Envelope,
    echo: String,
    scored: bool,
    /// Characters of the tokens reported so far.
    offset: usize,
}

impl CompletionWire {
    fn choice(&mut self, text: &str, scores: &[Scored]) -> Value {
        let logprobs = self.scored.then(|| {
            let tokens: Vec<_> = scores.iter().map(|(chosen, _)| token_text(chosen)).collect();
            let offsets = tokens.iter().map(|token| {
                let next = self.offset + token.chars().count();
                std::mem::replace(&mut self.offset, next)
            });
            let offsets: Value = offsets.collect();
            let best = scores.iter().map(|(_, best)| best.iter().rev().map(|token| (token_text(token), token.logprob)));
            Value::from_iter([
                ("tokens", Value::from(tokens)),
                ("token_logprobs", scores.iter().map(|(chosen, _)| chosen.logprob).collect()),
                ("top_logprobs", best.map(Value::from_iter).collect()),
                ("text_offset", offsets),
            ])
        });
        let text = std::mem::take(&mut self.echo) + text;
        let mut choice = json!({"text": text, "logprobs": null, "finish_reason": null});
        choice["logprobs"] = logprobs.into();
        choice
    }

    fn chunk(&mut self, text: &str, scores: &[Scored], out: &mut Frames) {
        let choice = self.choice(text, scores);
        self.envelope.chunk(choice, out);
    }
}

impl Wire for CompletionWire {
    fn bytes(&self) -> usize {
        4 * self.echo.len()
    }

    fn for_answer(&self, index: usize) -> Option<Box<dyn Wire>> {
        Some(Box::new(Self { envelope: self.envelope.for_answer(index), echo: self.echo.clone(), ..*self }))
    }

    fn begin(&mut self, _: &mut Frames) {}

    fn prefill(&mut self, prefill: Prefill, out: &mut Frames) {
        self.envelope.progress(json!({"text": "", "logprobs": null, "finish_reason": null}), prefill, out);
    }

    fn delta(&mut self, _: &Part, text: &str, scores: &[Scored], out: &mut Frames) {
        self.chunk(text, scores, out);
    }

    fn heartbeat(&mut self, _: Option<&Part>, out: &mut Frames) {
        self.chunk("", &[], out);
    }

    fn end(&mut self, transcript: &Transcript, outcome: &Outcome, out: &mut Frames) {
        let choice = self.choice("", transcript.unsent_scores());
        self.envelope.end(choice, outcome, out);
    }

    fn end_stream(&mut self, total: &Outcome, out: &mut Frames) {
        self.envelope.end_stream(total, out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        Envelope::fail(error, out);
    }

    fn whole(&mut self, transcript: &Transcript, outcome: &Outcome) -> Value {
        let choice = self.choice(&transcript.joined(&Kind::Text), &transcript.scores);
        self.envelope.whole(choice, outcome)
    }
}
