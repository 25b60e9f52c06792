//! `/v1/responses`, without stored state: every request carries its whole history.

mod tools;
mod wire;

use super::{Prepared, effort, message_of, openai, prepared, request, text_of, with_switches};
use crate::Server;
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Wire};
use serde_json::Map;
use strata_generate::{Chat, Message, Role, ToolCall};
pub(crate) use tools::Threads;
use tools::{SEARCH, Tools, flat_name};
use wire::ResponsesWire;

pub(super) fn read(body: &Field) -> Result<Prepared> {
    for key in ["previous_response_id", "conversation", "prompt"] {
        if body.at(key).is_present() {
            return Err(body.at(key).invalid("this server stores nothing; send the whole history in `input`"));
        }
    }
    if body.at("background").or_default()? {
        return Err(body.at("background").invalid("this server stores nothing; stream the response instead"));
    }
    let mut tools = Tools::new(&body.at("tools"))?;
    let (input, mut messages) = (body.at("input"), Vec::new());
    match input.value.as_str() {
        Some(_) => messages.push(Message::new(Role::User, input.required::<&str>()?)),
        None => input.items()?.iter().try_for_each(|item| add_item(item, &mut messages, &mut tools))?,
    }
    if messages.is_empty() && !body.at("instructions").is_present() {
        return Err(input.invalid("at least one message is required"));
    }
    messages.insert(0, Message::new(Role::System, text_of(&body.at("instructions"))?));

    let mut chat = Chat {
        messages,
        tools: std::mem::take(&mut tools.flat),
        tool_choice: tools.with_members(openai::tool_choice(&body.at("tool_choice"), chosen_name)?),
        single_call: body.at("parallel_tool_calls").optional()? == Some(false),
        effort: effort(&body.at("reasoning").at("effort"))?,
        ..Chat::default()
    };
    body.work.server.threads.keep_tools_through_compaction(body, &mut chat)?;
    let mut request = request(with_switches(chat, body)?, body)?;
    let include: Vec<&str> = body.at("include").list()?;
    let alternatives = body.at("top_logprobs").count()?.unwrap_or(0);
    request.logprobs = (alternatives > 0 || include.contains(&"message.output_text.logprobs")).then_some(alternatives);
    prepared(request, body, ResponsesWire::for_request(body, tools, include.contains(&"reasoning.encrypted_content"))?)
}

/// A whole stream that only fails.
pub(super) fn failure(server: &Server, error: &ApiError) -> String {
    let (mut wire, mut out) = (ResponsesWire::new(server), Frames::default());
    wire.begin(&mut out);
    wire.fail(error, &mut out);
    out.0
}

/// The tool that a `tool_choice` names.
fn chosen_name(tool: &Field) -> Result<Option<String>> {
    match tool.at("name").optional()? {
        Some(name) => Ok(Some(flat_name(tool.at("namespace").optional()?, name))),
        None if tool.value["type"] == SEARCH => Ok(Some(SEARCH.into())),
        None => tool.at("function").at("name").optional(),
    }
}

fn add_item(item: &Field, messages: &mut Vec<Message>, tools: &mut Tools) -> Result<()> {
    match item.at("type").optional()?.unwrap_or("message") {
        "message" => match message_of(openai::role(&item.at("role"))?, &item.at("content"))? {
            Message { role: Role::Assistant, content, .. } => append(&mut assistant_turn(messages).content, &content),
            message => messages.push(message),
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
            let result = message_of(Role::Tool, &item.at("output"))?;
            messages.push(Message { answers: item.at("call_id").or_default()?, ..result });
        }
        "tool_search_call" => {
            let (id, arguments) = (item.at("call_id").or_default()?, openai::arguments(&item.at("arguments"))?);
            assistant_turn(messages).calls.push(ToolCall { id, name: SEARCH.into(), arguments });
        }
        "tool_search_output" => {
            let found = Some(tools.add_found(&item.at("tools"))?).filter(|found| !found.is_empty());
            let result = Message::new(Role::Tool, found.unwrap_or_else(|| "No tools were found.".into()));
            messages.push(Message { answers: item.at("call_id").or_default()?, ..result });
        }
        // Once the model has answered, the top of the prompt must stay as it is.
        "additional_tools" if tools.has_been_shown => {
            messages.push(Message::new(Role::System, tools.add_found(&item.at("tools"))?));
        }
        "additional_tools" => tools.add_listed(&item.at("tools"))?,
        "item_reference" => return Err(item.invalid("this server stores nothing; send the item itself")),
        // What hosted tools left in the history.
        _ => {}
    }
    tools.has_been_shown |= messages.last().is_some_and(|last| last.role == Role::Assistant);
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
