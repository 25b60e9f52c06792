//! The four APIs, each a translation into one [`Request`] and out of one transcript, and what they have in common.

mod chat;
mod completions;
mod formats;
mod images;
pub(crate) mod llama;
pub(crate) mod messages;
pub(crate) mod openai;
pub(crate) mod responses;
mod settings;
mod tools;

use crate::Server;
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::transcript::Wire;
use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};
use strata_generate::{Chat, Effort, Message, Request, Role};

#[derive(Clone, Copy)]
pub(crate) struct Api {
    pub route: &'static str,
    pub read: fn(&Field) -> Result<Prepared>,
    /// For clients that recognise a prompt that is too long only as a failure inside the stream: that stream.
    pub streamed_overflow: Option<fn(&Server, &ApiError) -> String>,
}

pub(crate) const ALL: [Api; 4] = [
    Api { route: "/v1/chat/completions", read: chat::read, streamed_overflow: None },
    Api { route: "/v1/completions", read: completions::read, streamed_overflow: None },
    Api { route: "/v1/responses", read: responses::read, streamed_overflow: Some(responses::failure) },
    Api { route: "/v1/messages", read: messages::read, streamed_overflow: None },
];

/// A request and a wire for each answer.
pub(crate) struct Prepared {
    pub requests: Vec<Request>,
    pub wires: Vec<Box<dyn Wire>>,
    pub stream: bool,
}

impl Prepared {
    pub fn request_bytes(&self) -> usize {
        self.requests.iter().map(Request::bytes).sum()
    }
}

pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

pub(crate) fn unique_id() -> String {
    let keys = RandomState::new();
    format!("{:016x}{:08x}", keys.hash_one(0), keys.hash_one(1) as u32)
}

fn prepared(mut request: Request, body: &Field, wire: impl Wire + 'static) -> Result<Prepared> {
    settings::read(&mut request, body)?;
    let (mut requests, mut wires) = (vec![request], vec![Box::new(wire) as Box<dyn Wire>]);
    let (count, field) = settings::answers(body)?;
    for index in 1..count {
        body.work.charge(requests[0].bytes() + wires[0].bytes())?;
        let wire = wires[0].for_answer(index);
        wires.push(wire.ok_or_else(|| field.invalid("this API gives one answer; send one request for each"))?);
        let mut request = requests[0].clone();
        request.sampling.seed = request.sampling.seed.wrapping_add(index as u64);
        requests.push(request);
    }
    Ok(Prepared { requests, wires, stream: body.at("stream").or_default()? })
}

/// Adds the template's switches, which any API may carry.
fn with_switches(mut chat: Chat, body: &Field) -> Result<Chat> {
    let extra = body.at("chat_template_kwargs");
    chat.variables = extra.or_default()?;
    let (mut continues, mut opens) = (None, None);
    for source in [&extra, body] {
        chat.thinking = source.at("enable_thinking").optional()?.or(chat.thinking);
        chat.effort = effort(&source.at("reasoning_effort"))?.or(chat.effort);
        continues = source.at("continue_final_message").optional()?.or(continues);
        opens = source.at("add_generation_prompt").optional()?.or(opens);
    }
    if let Some(preserve) = body.at("preserve_thinking").optional::<bool>()? {
        chat.variables.insert("preserve_thinking".into(), preserve.into());
    }
    if let Some(documents) = body.at("documents").optional()? {
        chat.variables.insert("documents".into(), documents);
    }
    chat.variables.remove("reasoning_effort");
    let refuse = |problem| Err(body.at("continue_final_message").invalid(problem));
    match (continues, opens) {
        (Some(true), Some(true)) => return refuse("this cannot go with add_generation_prompt"),
        (Some(true), _) if chat.prefill.role == Role::Assistant => {}
        (Some(true), _) if continue_last(&mut chat) => {}
        (Some(true), _) => return refuse("the last message must be the assistant's, and have no calls"),
        _ => chat.no_generation_prompt = opens == Some(false) && chat.prefill.role != Role::Assistant,
    }
    if !chat.tools.is_empty() && !body.work.server.chat_format.traits().shows_tools {
        body.work.note("the request has tools, but this model's template does not show them to it".into());
    }
    Ok(chat)
}

/// Has the answer go on from a last message of the assistant's, and says whether there is one.
fn continue_last(chat: &mut Chat) -> bool {
    let last = chat.messages.pop_if(|last| last.role == Role::Assistant && last.calls.is_empty());
    last.map(|last| chat.prefill = last).is_some()
}

/// Renders and tokenizes a conversation, and compiles its schemas.
fn request(mut chat: Chat, body: &Field) -> Result<Request> {
    chat.format = formats::read(body)?;
    Ok(body.work.server.chat_format.chat_within(chat, body.work.prompt_limits())?)
}

fn effort(field: &Field) -> Result<Option<Effort>> {
    field.optional::<&str>()?.map(|name| name.parse().map_err(|problem: String| field.invalid(problem))).transpose()
}

/// A message whose content is a string, or a list of parts.
fn message_of(role: Role, content: &Field) -> Result<Message> {
    if !content.value.is_array() {
        return Ok(Message::new(role, text_of(content)?));
    }
    let mut message = Message::new(role, "");
    content.items()?.iter().try_for_each(|part| add_part(&mut message, part))?;
    Ok(message)
}

/// Templates show images only in what users and tools say.
fn add_part(message: &mut Message, part: &Field) -> Result<()> {
    let is_shown = images::is_image(part) && matches!(message.role, Role::User | Role::Tool);
    match part.work.server.chat_format.image_reader().filter(|_| is_shown) {
        Some(reader) => message.push_image(images::read(part, reader)?),
        None => message.push_text(&part_text(part)?),
    }
    Ok(())
}

/// A string, or a list of parts of which only the text can be read.
fn text_of(content: &Field) -> Result<String> {
    if content.value.is_string() {
        return content.required();
    }
    if content.is_present() && !content.value.is_array() {
        return Err(content.invalid("this must be a string or a list of parts"));
    }
    Ok(join(content.items()?.iter().map(part_text).collect::<Result<_>>()?))
}

fn join(mut texts: Vec<String>) -> String {
    texts.retain(|text| !text.is_empty());
    texts.join("\n")
}

/// An attachment becomes a note. Refusing it would fail every later turn too, since it stays in the history.
fn part_text(part: &Field) -> Result<String> {
    if part.value.is_string() {
        return part.required();
    }
    let readable = match part.work.server.chat_format.image_reader() {
        Some(_) => "text, and images from users and tools",
        None => "text",
    };
    let omitted = |what| format!("[{what} omitted: this server reads only {readable}]");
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
