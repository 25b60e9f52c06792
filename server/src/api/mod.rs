//! The four APIs, each a translation into one [`Request`] and out of one transcript, and what they have in common.

mod chat;
mod completions;
pub(crate) mod messages;
mod openai;
pub(crate) mod responses;

use crate::Server;
use crate::error::Result;
use crate::fields::Field;
use crate::transcript::Wire;
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};
use strata_generate::{Chat, Effort, Request, Tool};

#[derive(Clone, Copy)]
pub(crate) struct Api {
    pub route: &'static str,
    pub read: fn(&Server, &Field) -> Result<Prepared>,
    /// Its clients recognise a prompt that is too long only as a failure inside the stream.
    pub streams_overflow: bool,
}

pub(crate) const ALL: [Api; 4] = [
    Api { route: "/v1/chat/completions", read: chat::read, streams_overflow: false },
    Api { route: "/v1/completions", read: completions::read, streams_overflow: false },
    Api { route: "/v1/responses", read: responses::read, streams_overflow: true },
    Api { route: "/v1/messages", read: messages::read, streams_overflow: false },
];

pub(crate) struct Prepared {
    pub request: Request,
    pub wire: Box<dyn Wire>,
    pub stream: bool,
}

pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

pub(crate) fn unique_id() -> String {
    let keys = RandomState::new();
    format!("{:016x}{:08x}", keys.hash_one(0), keys.hash_one(1) as u32)
}

/// Reads the settings that mean the same in every API, and that some take as extensions.
fn prepared(mut request: Request, body: &Field, wire: impl Wire + 'static) -> Result<Prepared> {
    let sampling = &mut request.sampling;
    for (keys, setting) in [
        (&["temperature"][..], &mut sampling.temperature),
        (&["top_p"], &mut sampling.top_p),
        (&["min_p"], &mut sampling.min_p),
        (&["presence_penalty"], &mut sampling.presence_penalty),
        (&["frequency_penalty"], &mut sampling.frequency_penalty),
        (&["repetition_penalty", "repeat_penalty"], &mut sampling.repetition_penalty),
    ] {
        *setting = body.first_of(keys).optional()?.unwrap_or(*setting);
    }
    if let Some(top_k) = body.at("top_k").optional::<i64>()? {
        sampling.top_k = top_k.try_into().unwrap_or(0);
    }
    sampling.seed = body.at("seed").optional::<i128>()?.map_or(sampling.seed, |seed| seed as u64);
    sampling.bias = body.at("logit_bias").or_default::<HashMap<u32, f32>>()?;

    let limit = body.first_of(&["max_tokens", "max_completion_tokens", "max_output_tokens"]);
    request.max_tokens = limit.count()?.or(request.max_tokens);
    let budget = body.at("thinking").at("budget_tokens").count()?.or(body.at("reasoning_budget").count()?);
    request.reasoning_budget = budget.or(request.reasoning_budget);
    request.ignore_end = body.at("ignore_eos").or_default()?;
    let stop = body.first_of(&["stop", "stop_sequences"]);
    request.stop = if stop.value.is_string() { vec![stop.required()?] } else { stop.or_default()? };
    for count in [body.at("n"), body.at("best_of")] {
        if count.optional::<u64>()?.is_some_and(|count| count != 1) {
            return Err(count.invalid("only one answer can be given; send one request for each"));
        }
    }
    Ok(Prepared { request, wire: Box::new(wire), stream: body.at("stream").or_default()? })
}

/// Renders a conversation, with the template switches that any API may carry.
fn render(server: &Server, mut chat: Chat, body: &Field) -> Result<Request> {
    let extra = body.at("chat_template_kwargs");
    chat.variables = extra.or_default()?;
    for source in [&extra, body] {
        chat.thinking = source.at("enable_thinking").optional()?.or(chat.thinking);
        chat.effort = effort(&source.at("reasoning_effort"))?.or(chat.effort);
        if let Some(preserve) = source.at("preserve_thinking").optional::<bool>()? {
            chat.variables.insert("preserve_thinking".into(), preserve.into());
        }
    }
    chat.variables.remove("reasoning_effort");
    if !chat.tools.is_empty() && !server.dialect.shows_tools() {
        server.log.line("the request has tools, but this model's template does not show them to it".into());
    }
    Ok(server.dialect.chat(chat)?)
}

fn effort(field: &Field) -> Result<Option<Effort>> {
    field.optional::<&str>()?.map(|name| name.parse().map_err(|problem: String| field.invalid(problem))).transpose()
}

/// A string, or a list of parts of which only the text can be read.
fn text_of(content: &Field) -> Result<String> {
    if let Some(text) = content.value.as_str() {
        return Ok(text.into());
    }
    let parts = content.items().map_err(|_| content.invalid("this must be a string or a list of parts"))?;
    Ok(join(parts.iter().map(part_text).collect::<Result<_>>()?))
}

fn join(mut texts: Vec<String>) -> String {
    texts.retain(|text| !text.is_empty());
    texts.join("\n")
}

/// An attachment becomes a note. Refusing it would fail every later turn too, since it stays in the history.
fn part_text(part: &Field) -> Result<String> {
    if let Some(text) = part.value.as_str() {
        return Ok(text.into());
    }
    let omitted = |what| format!("[{what} omitted: this server reads only text]");
    Ok(match part.at("type").required::<&str>()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.at("text").required()?,
        "refusal" => part.at("refusal").or_default()?,
        "image" | "image_url" | "input_image" => omitted("image"),
        "document" if part.value["source"]["type"] == "text" => part.at("source").at("data").required()?,
        "search_result" => text_of(&part.at("content"))?,
        "tool_reference" => part.at("tool_name").or_default()?,
        _ => omitted("attachment"),
    })
}

fn tool(definition: &Field, schema_key: &str) -> Result<Tool> {
    let name: String = definition.at("name").required()?;
    if name.is_empty() || name.contains(['<', '>', '\n']) {
        return Err(definition.at("name").invalid("a name must not be empty or hold <, > or a line break"));
    }
    let schema = definition.at(schema_key).optional::<Map<String, Value>>()?;
    let parameters = schema.map_or_else(|| json!({"type": "object", "properties": {}}), Value::Object);
    Ok(Tool { name, description: definition.at("description").optional()?, parameters })
}

fn skip_tool(server: &Server, kind: &str) {
    server.log.line(format!(
        "skipped a tool of type {:.64}, which only its provider can run",
        kind.escape_debug().to_string()
    ));
}

/// The schema that a `response_format`, or its like in another API, asks for.
fn schema(format: &Field) -> Result<Option<Value>> {
    if !format.is_present() {
        return Ok(None);
    }
    let nested = format.at("json_schema");
    let schema = if nested.is_present() { nested.at("schema") } else { format.at("schema") };
    match format.at("type").required::<&str>()? {
        "text" => Ok(None),
        "json_object" => Ok(Some(schema.optional()?.unwrap_or_else(|| json!({"type": "object"})))),
        "json_schema" => schema.required().map(Some),
        _ => Err(format.at("type").invalid("this must be text, json_object or json_schema")),
    }
}
