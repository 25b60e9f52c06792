//! `/v1/responses`, without stored state: every request carries its whole history.

mod tools;
mod wire;

use super::{Prepared, effort, openai, prepared, render, schema, text_of};
use crate::Server;
use crate::error::Result;
use crate::fields::Field;
use serde_json::Map;
use strata_generate::{Chat, Message, Role, ToolCall, ToolChoice};
pub(crate) use tools::Threads;
use tools::{Tools, flat_name};
use wire::ResponsesWire;

pub(super) fn read(server: &Server, body: &Field) -> Result<Prepared> {
    for key in ["previous_response_id", "conversation", "prompt"] {
        if body.at(key).is_present() {
            return Err(body.at(key).invalid("this server stores nothing; send the whole history in `input`"));
        }
    }
    if body.at("background").or_default()? {
        return Err(body.at("background").invalid("this server stores nothing; stream the response instead"));
    }
    let mut tools = Tools::default();
    tools.add(server, &body.at("tools"), None)?;
    let (input, mut messages) = (body.at("input"), Vec::new());
    match input.value.as_str() {
        Some(text) => messages.push(Message::new(Role::User, text)),
        None => input.items()?.iter().try_for_each(|item| add_item(server, item, &mut messages, &mut tools))?,
    }
    if messages.is_empty() {
        return Err(input.invalid("at least one message is required"));
    }
    messages.insert(0, Message::new(Role::System, text_of(&body.at("instructions"))?));

    let choice = body.at("tool_choice");
    let mut chat = Chat {
        messages,
        tools: tools.flat.clone(),
        tool_choice: match openai::tool_choice(&choice)? {
            ToolChoice::Named(name) => ToolChoice::Named(flat_name(choice.at("namespace").optional()?, &name)),
            other => other,
        },
        single_call: body.at("parallel_tool_calls").optional()? == Some(false),
        schema: schema(&body.at("text").at("format"))?,
        effort: effort(&body.at("reasoning").at("effort"))?,
        ..Chat::default()
    };
    server.threads.keep_tools_through_compaction(body, &mut chat);
    let mut request = render(server, chat, body)?;
    let include: Vec<&str> = body.at("include").or_default()?;
    let alternatives = body.at("top_logprobs").count()?.unwrap_or(0);
    request.logprobs = (alternatives > 0 || include.contains(&"message.output_text.logprobs")).then_some(alternatives);
    prepared(request, body, ResponsesWire::new(server, body, tools, include.contains(&"reasoning.encrypted_content")))
}

fn add_item(server: &Server, item: &Field, messages: &mut Vec<Message>, tools: &mut Tools) -> Result<()> {
    match item.at("type").optional()?.unwrap_or("message") {
        "message" => match (openai::role(&item.at("role"))?, text_of(&item.at("content"))?) {
            (Role::Assistant, text) => append(&mut assistant_turn(messages).content, &text),
            (role, text) => messages.push(Message::new(role, text)),
        },
        "reasoning" => {
            let sealed = item.at("encrypted_content").optional()?.and_then(unseal);
            let text = Some(text_of(&item.at("content"))?).filter(|text| !text.is_empty()).or(sealed);
            append(&mut assistant_turn(messages).reasoning, &text.unwrap_or_default());
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments = match kind {
                "function_call" => openai::arguments(&item.at("arguments"))?,
                _ => Map::from_iter([(tools::FREE_TEXT.into(), item.at("input").or_default::<&str>()?.into())]),
            };
            let name = flat_name(item.at("namespace").optional()?, item.at("name").required()?);
            assistant_turn(messages).calls.push(ToolCall { id: item.at("call_id").or_default()?, name, arguments });
        }
        "function_call_output" | "custom_tool_call_output" => {
            let result = Message::new(Role::Tool, text_of(&item.at("output"))?);
            messages.push(Message { answers: item.at("call_id").or_default()?, ..result });
        }
        "additional_tools" => tools.add(server, &item.at("tools"), None)?,
        "item_reference" => return Err(item.invalid("this server stores nothing; send the item itself")),
        // What hosted tools left in the history.
        _ => {}
    }
    Ok(())
}

/// Adjacent reasoning, text and calls are one turn.
fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("there is a message")
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        *text += "\n\n";
    }
    *text += more;
}

/// `encrypted_content` only has to come back unread, so it is the reasoning in hexadecimal.
const SEAL: &str = "strata:";

fn seal(text: &str) -> String {
    text.bytes().fold(SEAL.to_owned(), |sealed, byte| sealed + &format!("{byte:02x}"))
}

fn unseal(sealed: &str) -> Option<String> {
    let digits = sealed.strip_prefix(SEAL)?;
    let bytes = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok());
    String::from_utf8(bytes.collect::<Option<_>>()?).ok()
}
