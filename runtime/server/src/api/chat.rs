//! `/v1/chat/completions`.

use super::openai::{self, Envelope};
use super::{Prepared, effort, message_of, prepared, request, tools, with_switches};
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Kind, Part, SCORES, Scored, Transcript, Wire};
use serde_json::{Value, json};
use strata_generate::{Chat, Message, Outcome, Prefill, ToolCall};

pub(super) fn read(body: &Field) -> Result<Prepared> {
    if body.at("echo").or_default()? {
        return Err(body.at("echo").invalid("only /v1/completions repeats its prompt"));
    }
    let mut request = request(conversation(body)?, body)?;
    let alternatives = body.at("top_logprobs").count()?.unwrap_or(0);
    request.logprobs = body.at("logprobs").or_default::<bool>()?.then_some(alternatives);
    let envelope = Envelope::new(body, "chatcmpl", "chat.completion.chunk")?;
    let wire = ChatWire { envelope, scored: request.logprobs.is_some(), calls: 0 };
    prepared(request, body, wire)
}

pub(super) fn conversation(body: &Field) -> Result<Chat> {
    let mut chat = Chat {
        messages: body.at("messages").items()?.iter().map(message).collect::<Result<_>>()?,
        tool_choice: openai::tool_choice(&body.at("tool_choice"), |tool| tool.at("function").at("name").optional())?,
        single_call: body.at("parallel_tool_calls").optional()? == Some(false),
        effort: effort(&body.at("reasoning").at("effort"))?,
        ..Chat::default()
    };
    for definition in body.at("tools").items()? {
        match definition.at("type").optional()?.unwrap_or("function") {
            "function" => chat.tools.push(tools::tool(&definition.at("function"), "parameters")?),
            other => tools::skip(&definition, other),
        }
    }
    with_switches(chat, body)
}

fn message(field: &Field) -> Result<Message> {
    let call = |id, function: Field| {
        Ok(ToolCall {
            id,
            name: function.at("name").required()?,
            arguments: openai::arguments(&function.at("arguments"))?,
        })
    };
    let calls =
        field.at("tool_calls").items()?.into_iter().map(|made| call(made.at("id").or_default()?, made.at("function")));
    let older = Some(field.at("function_call")).filter(Field::is_present).map(|function| call(String::new(), function));
    Ok(Message {
        reasoning: field.first_of(&["reasoning_content", "reasoning"]).or_default()?,
        calls: calls.chain(older).collect::<Result<_>>()?,
        answers: field.at("tool_call_id").or_default()?,
        ..message_of(openai::role(&field.at("role"))?, &field.at("content"))?
    })
}

struct ChatWire {
    envelope: Envelope,
    scored: bool,
    calls: usize,
}

fn call(part: &Part) -> Option<Value> {
    let Kind::Call(name) = &part.kind else { return None };
    Some(
        json!({"id": format!("call_{}", part.id), "type": "function", "function": {"name": name, "arguments": part.text}}),
    )
}

fn choice(delta: Value, scores: &[Scored]) -> Value {
    let logprobs = (!scores.is_empty()).then(|| Value::from_iter([("content", openai::logprobs(scores))]));
    let mut choice = json!({"delta": delta, "logprobs": null, "finish_reason": null});
    choice["logprobs"] = logprobs.into();
    choice
}

impl Wire for ChatWire {
    fn for_answer(&self, index: usize) -> Option<Box<dyn Wire>> {
        Some(Box::new(Self { envelope: self.envelope.for_answer(index), ..*self }))
    }

    fn begin(&mut self, out: &mut Frames) {
        self.envelope.chunk(choice(json!({"role": "assistant", "content": ""}), &[]), out);
    }

    fn prefill(&mut self, prefill: Prefill, out: &mut Frames) {
        self.envelope.progress(choice(json!({}), &[]), prefill, out);
    }

    fn open(&mut self, part: &Part, out: &mut Frames) {
        if let Some(mut call) = call(part) {
            call["index"] = self.calls.into();
            self.calls += 1;
            self.envelope.chunk(choice(json!({"tool_calls": [call]}), &[]), out);
        }
    }

    fn delta(&mut self, part: &Part, text: &str, scores: &[Scored], out: &mut Frames) {
        let delta = match part.kind {
            Kind::Reasoning => json!({"reasoning_content": text}),
            Kind::Text => json!({"content": text}),
            Kind::Call(_) => json!({"tool_calls": [{"index": self.calls - 1, "function": {"arguments": text}}]}),
        };
        self.envelope.chunk(choice(delta, scores), out);
    }

    fn heartbeat(&mut self, _: Option<&Part>, out: &mut Frames) {
        self.envelope.chunk(choice(json!({}), &[]), out);
    }

    fn end(&mut self, transcript: &Transcript, outcome: &Outcome, out: &mut Frames) {
        self.envelope.end(choice(json!({}), transcript.unsent_scores()), outcome, out);
    }

    fn end_stream(&mut self, total: &Outcome, out: &mut Frames) {
        self.envelope.end_stream(total, out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        Envelope::fail(error, out);
    }

    fn whole(&mut self, transcript: &Transcript, outcome: &Outcome) -> Value {
        let (text, reasoning) = (transcript.joined(&Kind::Text), transcript.joined(&Kind::Reasoning));
        let calls: Vec<_> = transcript.parts.iter().filter_map(call).collect();
        let content = (calls.is_empty() || !text.is_empty()).then_some(text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let logprobs = self.scored.then(|| json!({"content": *SCORES}));
        let choice = json!({"message": message, "logprobs": logprobs});
        let mut whole = self.envelope.whole(choice, outcome);
        whole["object"] = "chat.completion".into();
        whole
    }
}
