//! `/v1/messages` and its `count_tokens`.

use super::{
    Prepared, add_part, continue_last, effort, join, llama, part_text, prepared, request, text_of, tools, unique_id,
    with_switches,
};
use crate::error::{ApiError, Family, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Kind, Part, Scored, Transcript, Wire};
use serde_json::{Value, json};
use std::collections::HashMap;
use strata_generate::{Chat, Finish, Message, Outcome, Prefill, Role, Tool, ToolCall, ToolChoice};

/// Claude Code opens the system prompt with such a line. It varies, and would keep any two prompts from sharing a start.
const ATTRIBUTION: &str = "x-anthropic-billing-header:";

pub(super) fn read(body: &Field) -> Result<Prepared> {
    let request = request(conversation(body)?, body)?;
    let wire = MessagesWire {
        id: format!("msg_{}", unique_id()),
        model: body.work.server.model.clone(),
        prompt_tokens: request.prompt().len(),
        shows_progress: body.at("return_progress").or_default()?,
    };
    prepared(request, body, wire)
}

pub(crate) fn count_tokens(body: &Field) -> Result<String> {
    let prompt = body.work.server.chat_format.prompt(&mut conversation(body)?, body.work.limits())?;
    Ok(json!({"input_tokens": prompt.len()}).to_string())
}

fn conversation(body: &Field) -> Result<Chat> {
    let (config, choice) = (body.at("output_config"), body.at("tool_choice"));
    let mut chat = Chat {
        effort: effort(&config.at("effort"))?,
        tools: read_tools(&body.at("tools"))?,
        single_call: choice.at("disable_parallel_tool_use").or_default()?,
        tool_choice: match choice.at("type").optional()?.unwrap_or("auto") {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Named(choice.at("name").required()?),
            _ => return Err(choice.at("type").invalid("this must be auto, any, tool or none")),
        },
        ..Chat::default()
    };
    // In this API, a client that has not asked for thinking does not expect its blocks.
    let thinking = body.at("thinking").at("type").optional::<&str>()?;
    chat.thinking = thinking.map(|kind| kind != "disabled").or(chat.effort.is_none().then_some(false));

    let mut unfound = chat.tools.iter().filter(|tool| tool.deferred).map(|tool| (tool.name.as_str(), tool)).collect();
    for message in body.at("messages").items()? {
        add_message(&message, &mut chat.messages, &mut unfound)?;
    }
    if chat.messages.is_empty() {
        return Err(body.at("messages").invalid("at least one message is required"));
    }
    if continue_last(&mut chat) {
        chat.prefill.reasoning.clear();
    }
    chat.messages.insert(0, Message::new(Role::System, system(&body.at("system"))?));
    with_switches(chat, body)
}

/// The deferred tools that no `tool_reference` has named yet.
type Unfound<'a> = HashMap<&'a str, &'a Tool>;

fn read_tools(list: &Field) -> Result<Vec<Tool>> {
    let (mut all, mut has_hosted_search) = (Vec::new(), false);
    for definition in list.items()? {
        match definition.at("type").optional()?.unwrap_or("custom") {
            "custom" => {
                let deferred = definition.at("defer_loading").or_default()?;
                all.push(Tool { deferred, ..tools::tool(&definition, "input_schema")? });
            }
            other => {
                has_hosted_search |= other.starts_with("tool_search");
                tools::skip(&definition, other);
            }
        }
    }
    // Without a search that the client runs, the model could never find them.
    if has_hosted_search || all.iter().all(|tool| tool.deferred) {
        all.iter_mut().for_each(|tool| tool.deferred = false);
    }
    Ok(all)
}

fn system(field: &Field) -> Result<String> {
    let blocks: Vec<_> = match field.value.as_str() {
        Some(_) => vec![field.required()?],
        None => field.items()?.iter().map(part_text).collect::<Result<_>>()?,
    };
    let kept = blocks.into_iter().map(|text| match text.strip_prefix(ATTRIBUTION) {
        Some(stamped) => stamped.split_once('\n').map_or("", |(_, rest)| rest).into(),
        None => text,
    });
    Ok(join(kept.collect()))
}

fn add_message(field: &Field, messages: &mut Vec<Message>, unfound: &mut Unfound) -> Result<()> {
    let role = match field.at("role").required::<&str>()? {
        "system" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        _ => return Err(field.at("role").invalid("this must be user, assistant or system")),
    };
    let content = field.at("content");
    if !content.value.is_array() {
        messages.push(Message::new(role, text_of(&content)?));
        return Ok(());
    }
    let (mut message, earlier) = (Message::new(role, ""), messages.len());
    for block in content.items()? {
        match block.at("type").required::<&str>()? {
            "thinking" => message.reasoning += block.at("thinking").or_default()?,
            "tool_use" => message.calls.push(ToolCall {
                id: block.at("id").or_default()?,
                name: block.at("name").required()?,
                arguments: block.at("input").or_default()?,
            }),
            "tool_result" => {
                let mut result = tool_result(&block.at("content"), unfound)?;
                result.prepend(if block.at("is_error").or_default()? { "Error: " } else { "" });
                messages.push(Message { answers: block.at("tool_use_id").or_default()?, ..result });
            }
            kind if kind == "redacted_thinking" || kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {}
            _ => add_block(&mut message, &block, unfound)?,
        }
    }
    if !message.content.is_empty() || !message.images.is_empty() || messages.len() == earlier {
        messages.push(message);
    }
    Ok(())
}

fn tool_result(content: &Field, unfound: &mut Unfound) -> Result<Message> {
    if !content.value.is_array() {
        return Ok(Message::new(Role::Tool, text_of(content)?));
    }
    let mut result = Message::new(Role::Tool, "");
    content.items()?.iter().try_for_each(|block| add_block(&mut result, block, unfound))?;
    Ok(result)
}

fn add_block(message: &mut Message, block: &Field, unfound: &mut Unfound) -> Result<()> {
    let name = block.value["tool_name"].as_str().filter(|_| block.value["type"] == "tool_reference");
    match name.and_then(|name| unfound.remove(name)) {
        Some(tool) => tools::found(tool, block).map(|description| message.push_text(&description)),
        None => add_part(message, block),
    }
}

struct MessagesWire {
    id: String,
    model: String,
    prompt_tokens: usize,
    shows_progress: bool,
}

fn block(part: &Part) -> Value {
    match &part.kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": part.text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": part.text}),
        Kind::Call(name) => {
            let input = serde_json::from_str(&part.text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": format!("toolu_{}", part.id), "name": name, "input": input})
        }
    }
}

/// Unlike OpenAI's, this count of input leaves out what was cached.
fn usage(read: usize, cached: u32, generated: u32) -> Value {
    json!({"input_tokens": read, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached, "output_tokens": generated})
}

fn final_usage(outcome: &Outcome) -> Value {
    usage((outcome.prompt_tokens - outcome.cached_tokens) as usize, outcome.cached_tokens, outcome.generated_tokens)
}

fn stop(outcome: &Outcome) -> (Option<&str>, Option<&str>) {
    match &outcome.finish {
        Finish::Calls => (Some("tool_use"), None),
        Finish::Length | Finish::Repetition { .. } => (Some("max_tokens"), None),
        Finish::ContextFull => (Some("model_context_window_exceeded"), None),
        Finish::Stop(sequence) => (Some("stop_sequence"), Some(sequence)),
        _ => (Some("end_turn"), None),
    }
}

impl MessagesWire {
    fn message(&self, content: Value, (reason, sequence): (Option<&str>, Option<&str>), usage: Value) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content,
            "stop_reason": reason, "stop_sequence": sequence, "usage": usage,
        })
    }
}

impl Wire for MessagesWire {
    fn begin(&mut self, out: &mut Frames) {
        let message = self.message(json!([]), (None, None), usage(self.prompt_tokens, 0, 0));
        out.event("message_start", json!({"message": message}));
    }

    fn prefill(&mut self, prefill: Prefill, out: &mut Frames) {
        if self.shows_progress {
            out.event("ping", json!({"prompt_progress": llama::progress(prefill)}));
        }
    }

    fn open(&mut self, part: &Part, out: &mut Frames) {
        out.event("content_block_start", json!({"index": part.index, "content_block": block(part)}));
    }

    fn delta(&mut self, part: &Part, text: &str, _: &[Scored], out: &mut Frames) {
        let delta = match part.kind {
            Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
            Kind::Text => json!({"type": "text_delta", "text": text}),
            Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
        };
        out.event("content_block_delta", json!({"index": part.index, "delta": delta}));
    }

    fn close(&mut self, part: &Part, out: &mut Frames) {
        if part.kind == Kind::Reasoning {
            let delta = json!({"type": "signature_delta", "signature": ""});
            out.event("content_block_delta", json!({"index": part.index, "delta": delta}));
        }
        // Clients run a tool when its block stops, and their parsers mend unfinished JSON.
        if !part.cut_off {
            out.event("content_block_stop", json!({"index": part.index}));
        }
    }

    /// The SDKs hide pings from their callers, so an open block also gets an empty delta.
    fn heartbeat(&mut self, open: Option<&Part>, out: &mut Frames) {
        out.event("ping", json!({}));
        open.into_iter().for_each(|part| self.delta(part, "", &[], out));
    }

    fn end(&mut self, _: &Transcript, outcome: &Outcome, out: &mut Frames) {
        let (reason, sequence) = stop(outcome);
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        out.event(
            "message_delta",
            json!({"delta": delta, "usage": final_usage(outcome), "timings": llama::timings(outcome)}),
        );
        out.event("message_stop", json!({}));
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        out.event("error", error.body(Family::Anthropic));
    }

    fn whole(&mut self, transcript: &Transcript, outcome: &Outcome) -> Value {
        let content = transcript.parts.iter().filter(|part| !part.cut_off).map(block).collect();
        let mut message = self.message(content, stop(outcome), final_usage(outcome));
        message["timings"] = llama::timings(outcome);
        message
    }
}
