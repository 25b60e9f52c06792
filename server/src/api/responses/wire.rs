//! A response's items and events.

use super::seal;
use super::tools::{FREE_TEXT, Tools};
use crate::Server;
use crate::api::{now, openai, unique_id};
use crate::error::{ApiError, Family};
use crate::fields::Field;
use crate::transcript::{Frames, Kind, Part, Scored, Transcript, Wire};
use serde_json::{Value, json};
use strata_generate::{Finish, Outcome};

pub(super) struct ResponsesWire {
    /// The response as it is before any output.
    empty: Value,
    tools: Tools,
    seals_reasoning: bool,
    sequence: u64,
}

/// The content of a reasoning or message item.
fn content(part: &Part) -> Value {
    match part.kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": part.text}),
        _ => json!({"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}),
    }
}

fn item_id(part: &Part) -> String {
    let prefix = match part.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call(_) => "fc",
    };
    format!("{prefix}_{}", part.id)
}

fn free_text(part: &Part) -> String {
    let arguments: Value = serde_json::from_str(&part.text).unwrap_or_default();
    arguments[FREE_TEXT].as_str().unwrap_or_default().into()
}

impl ResponsesWire {
    pub fn new(server: &Server, body: &Field, tools: Tools, seals_reasoning: bool) -> Self {
        let mut empty = json!({
            "id": format!("resp_{}", unique_id()), "object": "response", "created_at": now(), "status": "in_progress",
            "model": server.model, "output": [], "error": null, "incomplete_details": null, "usage": null,
            "store": false, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        for key in
            ["tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens", "metadata"]
        {
            if body.at(key).is_present() {
                empty[key] = body.value[key].clone();
            }
        }
        Self { empty, tools, seals_reasoning, sequence: 0 }
    }

    fn is_custom(&self, part: &Part) -> bool {
        matches!(&part.kind, Kind::Call(name) if self.tools.declared.get(name).is_some_and(|tool| tool.custom))
    }

    fn item(&self, part: &Part, status: &str) -> Value {
        let contents = if status == "in_progress" { json!([]) } else { json!([content(part)]) };
        let mut item = match &part.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": contents}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": contents}),
            Kind::Call(_) if self.is_custom(part) => json!({"type": "custom_tool_call", "input": free_text(part)}),
            Kind::Call(_) => json!({"type": "function_call", "arguments": part.text}),
        };
        if let Kind::Call(name) = &part.kind {
            let declared = self.tools.declared.get(name);
            item["name"] = declared.map_or(name, |tool| &tool.name).as_str().into();
            item["call_id"] = format!("call_{}", part.id).into();
            if let Some(namespace) = declared.and_then(|tool| tool.namespace.as_deref()) {
                item["namespace"] = namespace.into();
            }
        }
        if part.kind == Kind::Reasoning && self.seals_reasoning {
            item["encrypted_content"] = seal(&part.text).into();
        }
        (item["id"], item["status"]) = (item_id(part).into(), status.into());
        item
    }

    fn send(&mut self, name: &str, mut data: Value, out: &mut Frames) {
        data["sequence_number"] = self.sequence.into();
        self.sequence += 1;
        out.event(&format!("response.{name}"), data);
    }

    fn send_within(&mut self, part: &Part, name: &str, mut data: Value, out: &mut Frames) {
        (data["item_id"], data["output_index"]) = (item_id(part).into(), part.index.into());
        if !matches!(part.kind, Kind::Call(_)) {
            data["content_index"] = 0.into();
        }
        self.send(name, data, out);
    }
}

impl Wire for ResponsesWire {
    fn begin(&mut self, out: &mut Frames) {
        self.send("created", json!({"response": self.empty}), out);
        self.heartbeat(None, out);
    }

    fn open(&mut self, part: &Part, out: &mut Frames) {
        self.send(
            "output_item.added",
            json!({"output_index": part.index, "item": self.item(part, "in_progress")}),
            out,
        );
        if !matches!(part.kind, Kind::Call(_)) {
            self.send_within(part, "content_part.added", json!({"part": content(part)}), out);
        }
    }

    fn delta(&mut self, part: &Part, text: &str, scores: &[Scored], out: &mut Frames) {
        let (name, data) = match part.kind {
            Kind::Reasoning => ("reasoning_text.delta", json!({"delta": text})),
            Kind::Text => ("output_text.delta", json!({"delta": text, "logprobs": openai::logprobs(scores)})),
            Kind::Call(_) if self.is_custom(part) => return,
            Kind::Call(_) => ("function_call_arguments.delta", json!({"delta": text})),
        };
        self.send_within(part, name, data, out);
    }

    fn close(&mut self, part: &Part, out: &mut Frames) {
        let item = self.item(part, "completed");
        match part.kind {
            // Codex runs any call that is reported done.
            _ if part.cut_off => return,
            Kind::Reasoning => self.send_within(part, "reasoning_text.done", json!({"text": part.text}), out),
            Kind::Text => self.send_within(part, "output_text.done", json!({"text": part.text, "logprobs": []}), out),
            Kind::Call(_) if self.is_custom(part) => {
                self.send_within(part, "custom_tool_call_input.delta", json!({"delta": item["input"]}), out);
                self.send_within(part, "custom_tool_call_input.done", json!({"input": item["input"]}), out);
            }
            Kind::Call(_) => {
                let data = json!({"name": item["name"], "arguments": part.text});
                self.send_within(part, "function_call_arguments.done", data, out);
            }
        }
        if !matches!(part.kind, Kind::Call(_)) {
            self.send_within(part, "content_part.done", json!({"part": content(part)}), out);
        }
        self.send("output_item.done", json!({"output_index": part.index, "item": item}), out);
    }

    fn heartbeat(&mut self, _: Option<&Part>, out: &mut Frames) {
        self.send("in_progress", json!({"response": self.empty}), out);
    }

    fn end(&mut self, transcript: &Transcript, outcome: &Outcome, out: &mut Frames) {
        let name = if outcome.finish == Finish::Length { "incomplete" } else { "completed" };
        let response = self.whole(transcript, outcome);
        self.send(name, json!({"response": response}), out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        // Codex retries any code that it does not know.
        let code = if matches!(error, ApiError::Invalid(_)) { "invalid_prompt" } else { error.class().1 };
        let mut response = self.empty.clone();
        response["status"] = "failed".into();
        response["error"] = json!({"code": code, "message": error.message(Family::OpenAi)});
        self.send("failed", json!({"response": response}), out);
    }

    fn whole(&mut self, transcript: &Transcript, outcome: &Outcome) -> Value {
        let mut response = self.empty.clone();
        let items =
            transcript.parts.iter().map(|part| self.item(part, if part.cut_off { "incomplete" } else { "completed" }));
        response["output"] = items.collect();
        if let Some(text) = transcript.parts.iter().find(|part| part.kind == Kind::Text) {
            response["output"][text.index]["content"][0]["logprobs"] = openai::logprobs(&transcript.scores);
        }
        response["status"] = "completed".into();
        if outcome.finish == Finish::Length {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = json!({
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.cached_tokens},
            "output_tokens": outcome.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.generated_tokens,
        });
        response
    }
}
