//! A response's items and events.

use super::seal;
use super::tools::{FREE_TEXT, ToolKind, Tools};
use crate::Server;
use crate::api::{llama, now, openai, unique_id};
use crate::error::{ApiError, Family, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Kind, Part, SCORES, Scored, Transcript, Wire};
use serde_json::{Value, json};
use strata_generate::{Outcome, Prefill, footprint};

pub(super) struct ResponsesWire {
    /// The response as it is before any output. Heartbeats carry it without what it repeats of the request.
    empty: Value,
    echo: Vec<(&'static str, Value)>,
    tools: Tools,
    seals_reasoning: bool,
    shows_progress: bool,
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

/// The fields of a request that its response repeats.
const ECHOED: [&str; 7] =
    ["tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens", "metadata"];
/// They are kept, copied into an event, and written, twice over.
const ECHO_COPIES: usize = 4;

impl ResponsesWire {
    pub fn new(server: &Server) -> Self {
        let empty = json!({
            "id": format!("resp_{}", unique_id()), "object": "response", "created_at": now(), "status": "in_progress",
            "model": server.model, "output": [], "error": null, "incomplete_details": null, "usage": null,
            "store": false, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        Self {
            empty,
            echo: Vec::new(),
            tools: Tools::default(),
            seals_reasoning: false,
            shows_progress: false,
            sequence: 0,
        }
    }

    pub fn for_request(body: &Field, tools: Tools, seals_reasoning: bool) -> Result<Self> {
        let present = ECHOED.into_iter().map(|key| (key, &body.value[key])).filter(|(_, value)| !value.is_null());
        body.work.charge(ECHO_COPIES * present.clone().map(|(_, value)| footprint(value)).sum::<usize>())?;
        let echo = present.map(|(key, value)| (key, value.clone())).collect();
        let shows_progress = body.at("return_progress").or_default()?;
        Ok(Self { echo, tools, seals_reasoning, shows_progress, ..Self::new(body.work.server) })
    }

    fn response(&self) -> Value {
        let mut response = self.empty.clone();
        self.echo.iter().for_each(|(key, value)| response[key] = value.clone());
        response
    }

    fn send_response(&mut self, name: &str, response: Value, out: &mut Frames) {
        self.send(name, Value::from_iter([("response", response)]), out);
    }

    fn tool_kind(&self, part: &Part) -> Option<ToolKind> {
        let Kind::Call(name) = &part.kind else { return None };
        Some(self.tools.declared.get(name).map_or(ToolKind::Function, |tool| tool.kind))
    }

    fn is_custom(&self, part: &Part) -> bool {
        self.tool_kind(part) == Some(ToolKind::Custom)
    }

    fn is_search(&self, part: &Part) -> bool {
        self.tool_kind(part) == Some(ToolKind::Search)
    }

    fn item(&self, part: &Part, status: &str) -> Value {
        let contents = if status == "in_progress" { json!([]) } else { json!([content(part)]) };
        let mut item = match &part.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": contents}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": contents}),
            Kind::Call(_) if self.is_custom(part) => json!({"type": "custom_tool_call", "input": free_text(part)}),
            Kind::Call(_) if self.is_search(part) => {
                let arguments = serde_json::from_str(&part.text).unwrap_or_else(|_| json!({}));
                json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
            }
            Kind::Call(_) => json!({"type": "function_call", "arguments": part.text}),
        };
        if let Kind::Call(name) = &part.kind {
            let declared = self.tools.declared.get(name);
            if !self.is_search(part) {
                item["name"] = declared.map_or(name, |tool| &tool.name).as_str().into();
            }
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
    fn bytes(&self) -> usize {
        self.tools.bytes() + ECHO_COPIES * self.echo.iter().map(|(_, value)| footprint(value)).sum::<usize>()
    }

    fn repeats_scores(&self) -> bool {
        true
    }

    fn begin(&mut self, out: &mut Frames) {
        self.send_response("created", self.response(), out);
        self.heartbeat(None, out);
    }

    fn prefill(&mut self, prefill: Prefill, out: &mut Frames) {
        if self.shows_progress {
            self.send("in_progress", json!({"response": self.empty, "prompt_progress": llama::progress(prefill)}), out);
        }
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
            Kind::Call(_) if self.is_custom(part) || self.is_search(part) => return,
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
            Kind::Call(_) if self.is_search(part) => {}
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
        let name = if outcome.finish.is_cut() { "incomplete" } else { "completed" };
        let response = self.whole(transcript, outcome);
        self.send_response(name, response, out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        // Codex retries any code that it does not know.
        let code = if matches!(error, ApiError::Invalid(_)) { "invalid_prompt" } else { error.class().1 };
        let mut response = self.response();
        response["status"] = "failed".into();
        response["error"] = json!({"code": code, "message": error.message(Family::OpenAi)});
        self.send_response("failed", response, out);
    }

    fn whole(&mut self, transcript: &Transcript, outcome: &Outcome) -> Value {
        let mut response = self.response();
        let items =
            transcript.parts.iter().map(|part| self.item(part, if part.cut_off { "incomplete" } else { "completed" }));
        response["output"] = items.collect();
        if let Some(text) = transcript.parts.iter().find(|part| part.kind == Kind::Text) {
            response["output"][text.index]["content"][0]["logprobs"] = SCORES.as_str().into();
        }
        response["status"] = "completed".into();
        if outcome.finish.is_cut() {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = json!({
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": outcome.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.generated_tokens,
        });
        response["timings"] = llama::timings(outcome);
        response
    }
}
