//! `/v1/completions`: no template, and no parsing.

use super::openai::{self, Envelope, token_text};
use super::{Prepared, prepared};
use crate::Server;
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Kind, Part, Scored, Transcript, Wire};
use serde_json::{Value, json};
use strata_generate::Outcome;

pub(super) fn read(server: &Server, body: &Field) -> Result<Prepared> {
    let mut prompt = body.at("prompt");
    if prompt.value[0].is_string() || prompt.value[0].is_array() {
        let only = <[_; 1]>::try_from(prompt.items()?);
        [prompt] = only.map_err(|_| prompt.invalid("only one prompt can be taken; send one request for each"))?;
    }
    let tokenizer = server.dialect.tokenizer();
    let tokens = prompt.value.as_str().map_or_else(|| prompt.required(), |text| Ok(tokenizer.encode(text)))?;
    let mut request = server.dialect.completion(tokens)?;
    request.logprobs = body.at("logprobs").count()?;
    if !body.at("suffix").or_default::<&str>()?.is_empty() {
        return Err(body.at("suffix").invalid("filling in the middle is not supported"));
    }
    let echo = match (body.at("echo").or_default()?, prompt.value.as_str()) {
        (false, _) => String::new(),
        _ if request.logprobs.is_some() => return Err(body.at("echo").invalid("a prompt's logprobs are not computed")),
        (_, Some(text)) => text.into(),
        (_, None) => {
            let bytes: Vec<_> = request.prompt().iter().flat_map(|&token| tokenizer.bytes(token)).copied().collect();
            String::from_utf8_lossy(&bytes).into()
        }
    };
    let envelope = Envelope::new(server, body, "cmpl", "text_completion")?;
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
    fn choice(&mut self, text: &str, scores: &[Scored], finish_reason: Option<&str>) -> Value {
        let logprobs = self.scored.then(|| {
            let tokens: Vec<_> = scores.iter().map(|(chosen, _)| token_text(chosen)).collect();
            let offsets = tokens.iter().map(|token| {
                let next = self.offset + token.chars().count();
                std::mem::replace(&mut self.offset, next)
            });
            let offsets: Value = offsets.collect();
            let best = scores.iter().map(|(_, best)| best.iter().rev().map(|token| (token_text(token), token.logprob)));
            json!({
                "tokens": tokens,
                "token_logprobs": scores.iter().map(|(chosen, _)| chosen.logprob).collect::<Value>(),
                "top_logprobs": best.map(Value::from_iter).collect::<Value>(),
                "text_offset": offsets,
            })
        });
        let text = std::mem::take(&mut self.echo) + text;
        json!({"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish_reason})
    }

    fn chunk(&mut self, text: &str, scores: &[Scored], finish_reason: Option<&str>, out: &mut Frames) {
        let choice = self.choice(text, scores, finish_reason);
        self.envelope.chunk(choice, out);
    }
}

impl Wire for CompletionWire {
    fn begin(&mut self, _: &mut Frames) {}

    fn delta(&mut self, _: &Part, text: &str, scores: &[Scored], out: &mut Frames) {
        self.chunk(text, scores, None, out);
    }

    fn heartbeat(&mut self, _: Option<&Part>, out: &mut Frames) {
        self.chunk("", &[], None, out);
    }

    fn end(&mut self, transcript: &Transcript, outcome: &Outcome, out: &mut Frames) {
        self.chunk("", transcript.unsent_scores(), Some(openai::finish_reason(outcome)), out);
        self.envelope.end(outcome, out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        Envelope::fail(error, out);
    }

    fn whole(&mut self, transcript: &Transcript, outcome: &Outcome) -> Value {
        let choice =
            self.choice(&transcript.joined(&Kind::Text), &transcript.scores, Some(openai::finish_reason(outcome)));
        self.envelope.wrap(vec![choice].into(), Some(outcome))
    }
}
