//! `/v1/chat/completions`.

use super::openai::{self, Envelope};
use super::{Prepared, prepared, render, schema, skip_tool, text_of, tool};
use crate::Server;
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Kind, Part, Scored, Transcript, Wire};
use serde_json::{Value, json};
use strata_generate::{Chat, Message, Outcome, ToolCall};

pub(super) fn read(server: &Server, body: &Field) -> Result<Prepared> {
    let mut chat = Chat {
        messages: body.at("messages").items()?.iter().map(message).collect::<Result<_>>()?,
        tool_choice: openai::tool_choice(&body.at("tool_choice"))?,
        single_call: body.at("parallel_tool_calls").optional()? == Some(false),
        schema: schema(&body.at("response_format"))?,
        ..Chat::default()
    };
    for definition in body.at("tools").items()? {
        match definition.at("type").optional()?.unwrap_or("function") {
            "function" => chat.tools.push(tool(&definition.at("function"), "parameters")?),
            other => skip_tool(server, other),
        }
    }
    let mut request = render(server, chat, body)?;
    let alternatives = body.at("top_logprobs").count()?.unwrap_or(0);
    request.logprobs = body.at("logprobs").or_default::<bool>()?.then_some(alternatives);
    let envelope = Envelope::new(server, body, "chatcmpl", "chat.completion.chunk")?;
    let wire = ChatWire { envelope, scored: request.logprobs.is_some(), calls: 0 };
    prepared(request, body, wire)
}

fn message(field: &Field) -> Result<Message> {
    let call = |call: &Field| {
        let function = call.at("function");
        let arguments = openai::arguments(&function.at("arguments"))?;
        Ok(ToolCall { id: call.at("id").or_default()?, name: function.at("name").required()?, arguments })
    };
    Ok(Message {
        role: openai::role(&field.at("role"))?,
        content: text_of(&field.at("content"))?,
        reasoning: field.first_of(&["reasoning_content", "reasoning"]).or_default()?,
        calls: field.at("tool_calls").items()?.iter().map(call).collect::<Result<_>>()?,
        answers: field.at("tool_call_id").or_default()?,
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

impl ChatWire {
    fn chunk(&self, delta: Value, scores: &[Scored], finish_reason: Option<&str>, out: &mut Frames) {
        let logprobs = (!scores.is_empty()).then(|| json!({"content": openai::logprobs(scores)}));
        self.envelope
            .chunk(json!({"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}), out);
    }
}

impl Wire for ChatWire {
    fn begin(&mut self, out: &mut Frames) {
        self.chunk(json!({"role": "assistant", "content": ""}), &[], None, out);
    }

    fn open(&mut self, part: &Part, out: &mut Frames) {
        if let Some(mut call) = call(part) {
            call["index"] = self.calls.into();
            self.calls += 1;
            self.chunk(json!({"tool_calls": [call]}), &[], None, out);
        }
    }

    fn delta(&mut self, part: &Part, text: &str, scores: &[Scored], out: &mut Frames) {
        let delta = match part.kind {
            Kind::Reasoning => json!({"reasoning_content": text}),
            Kind::Text => json!({"content": text}),
            Kind::Call(_) => json!({"tool_calls": [{"index": self.calls - 1, "function": {"arguments": text}}]}),
        };
        self.chunk(delta, scores, None, out);
    }

    fn heartbeat(&mut self, _: Option<&Part>, out: &mut Frames) {
        self.chunk(json!({}), &[], None, out);
    }

    fn end(&mut self, transcript: &Transcript, outcome: &Outcome, out: &mut Frames) {
        self.chunk(json!({}), transcript.unsent_scores(), Some(openai::finish_reason(outcome)), out);
        self.envelope.end(outcome, out);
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
        let logprobs = self.scored.then(|| json!({"content": openai::logprobs(&transcript.scores)}));
        let finish_reason = openai::finish_reason(outcome);
        let choice = json!({"index": 0, "message": message, "logprobs": logprobs, "finish_reason": finish_reason});
        let mut whole = self.envelope.wrap(vec![choice].into(), Some(outcome));
        whole["object"] = "chat.completion".into();
        whole
    }
}
