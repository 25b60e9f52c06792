//! Reads a tool call. One in tags is streamed as it comes; one in JSON is held until it is whole.
//!
//! ```text
//! <tool_call>                    <tool_call>
//! <function=NAME>                {"name": NAME, "arguments": {KEY: VALUE}}
//! <parameter=KEY>                </tool_call>
//! VALUE
//! </parameter>                   <|tool_call|>[{"name": NAME, "arguments": {KEY: VALUE}}]
//! </function>
//! </tool_call>
//! ```

use super::Emit;
use super::scan::{Miss, after, named, undecided_from};
use super::values::Types;
use crate::{Event, Tool};
use serde_json::Value;

pub(crate) const CALL_OPENERS: [&str; 2] = ["<tool_call>", "<|tool_call|>"];
pub(crate) const FUNCTION: &str = "<function=";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
const FUNCTION_END: &str = "</function>";
const CALL_END: &str = "</tool_call>";

/// What text that starts like a call turns out to be. `length` bytes of it have been read.
pub(super) enum Opening {
    Undecided,
    Prose,
    Tagged { name: String, call: Call, length: usize },
    Json { calls: Vec<(String, String)>, length: usize },
}

pub(super) fn opening(text: &str, tools: &[Tool], declared_only: bool, ended: bool) -> Opening {
    let Some(body) = CALL_OPENERS.iter().find_map(|opener| text.strip_prefix(opener)) else {
        return Opening::Undecided;
    };
    match named(body, FUNCTION) {
        Ok((name, rest)) => match tools.iter().find(|tool| tool.name == name) {
            None if declared_only => Opening::Prose,
            tool => {
                let schema = tool.map_or(Value::Null, |tool| tool.parameters.clone());
                let call = Call { schema, keys: Vec::new(), written: false, argument: None };
                Opening::Tagged { name: name.into(), call, length: text.len() - rest.len() }
            }
        },
        Err(Miss::NotYet) => Opening::Undecided,
        Err(Miss::Never) if !declared_only && body.trim_start().starts_with(['{', '[']) => {
            json_opening(text, body, ended)
        }
        Err(Miss::Never) => Opening::Prose,
    }
}

fn json_opening(text: &str, body: &str, ended: bool) -> Opening {
    if !ended && !body.contains(CALL_END) {
        return Opening::Undecided;
    }
    let mut values = serde_json::Deserializer::from_str(body).into_iter();
    let calls = match values.next() {
        Some(Ok(Value::Array(calls))) => calls,
        Some(Ok(call)) => vec![call],
        Some(Err(error)) if error.is_eof() => return Opening::Undecided,
        _ => return Opening::Prose,
    };
    let rest = &body[values.byte_offset()..];
    let rest = match after(rest, CALL_END) {
        Err(Miss::NotYet) if !ended => return Opening::Undecided,
        closed => closed.unwrap_or(rest),
    };
    let read = |call: &Value| {
        let arguments = call.get("arguments").filter(|arguments| arguments.is_object());
        Some((call["name"].as_str()?.to_owned(), arguments.map_or("{}".into(), Value::to_string)))
    };
    match calls.iter().map(read).collect::<Option<Vec<_>>>() {
        Some(calls) if !calls.is_empty() => Opening::Json { calls, length: text.len() - rest.len() },
        _ => Opening::Prose,
    }
}

/// A call in tags, from just after its name.
pub(super) struct Call {
    schema: Value,
    keys: Vec<String>,
    /// Whether the JSON object has been opened.
    written: bool,
    argument: Option<Argument>,
}

struct Argument {
    key: String,
    types: Types,
    /// What has not been passed on.
    text: String,
    /// Whether the line break after the tag is still to come.
    framed: bool,
    /// Whether the value is a string whose opening quote has been passed on.
    streaming: bool,
}

enum Next<'a> {
    Parameter(&'a str),
    End,
}

impl Call {
    /// Consumes what it can of the pending text, and says whether the call is complete.
    pub fn read(&mut self, pending: &mut String, ended: bool, emit: Emit) -> bool {
        let mut json = String::new();
        let mut text = pending.as_str();
        let complete = loop {
            if let Some(mut argument) = self.argument.take() {
                let closed = self.read_value(&mut argument, &mut text, ended);
                self.write(&mut argument, closed, &mut json);
                if !closed {
                    self.argument = Some(argument);
                    break false;
                }
            }
            match self.next(text, ended) {
                Ok((Next::Parameter(key), rest)) => {
                    let types = Types::of(&self.schema, key);
                    self.argument =
                        Some(Argument { key: key.into(), types, text: String::new(), framed: true, streaming: false });
                    self.keys.push(key.into());
                    text = rest;
                }
                Ok((Next::End, rest)) => {
                    json += if self.written { "}" } else { "{}" };
                    text = rest;
                    break true;
                }
                Err(Miss::NotYet) => break false,
                Err(Miss::Never) => text = &text[text.ceil_char_boundary(1)..],
            }
        };
        pending.drain(..pending.len() - text.len());
        if !json.is_empty() {
            emit(Event::CallArguments(json));
        }
        complete
    }

    /// The structure that may follow a name or a value.
    fn next<'a>(&self, text: &'a str, ended: bool) -> Result<(Next<'a>, &'a str), Miss> {
        match named(text, PARAMETER) {
            Ok((key, rest)) if !self.keys.iter().any(|seen| seen == key) => Ok((Next::Parameter(key), rest)),
            Err(Miss::NotYet) => Err(Miss::NotYet),
            _ => match after(after(text, FUNCTION_END)?, CALL_END) {
                Err(Miss::NotYet) if ended => Ok((Next::End, "")),
                closed => closed.map(|rest| (Next::End, rest)),
            },
        }
    }

    /// Moves text into the value, and says whether that has ended. A closing tag ends it only if structure follows.
    fn read_value(&self, argument: &mut Argument, text: &mut &str, ended: bool) -> bool {
        if argument.framed && !text.is_empty() {
            *text = text.strip_prefix('\n').unwrap_or(text);
            argument.framed = false;
        }
        loop {
            let (value, rest) = text.split_at(undecided_from(text, &["\n</parameter>", PARAMETER_END]));
            argument.text += value;
            *text = rest;
            match after(rest, PARAMETER_END).and_then(|rest| self.next(rest, ended).map(|_| rest)) {
                Ok(rest) => {
                    *text = rest;
                    return true;
                }
                Err(Miss::NotYet) => return false,
                Err(Miss::Never) => {
                    argument.text += &rest[..1];
                    *text = &rest[1..];
                }
            }
        }
    }

    fn write(&mut self, argument: &mut Argument, closed: bool, json: &mut String) {
        let mut begin = |value: &str| {
            let lead = if std::mem::replace(&mut self.written, true) { ',' } else { '{' };
            *json += &format!("{lead}{}:{value}", Value::from(argument.key.as_str()));
        };
        if !argument.streaming && argument.types.is_surely_a_string(&argument.text) {
            begin("\"");
            argument.streaming = true;
        }
        if argument.streaming {
            let quoted = Value::from(std::mem::take(&mut argument.text)).to_string();
            *json += &quoted[1..quoted.len() - usize::from(!closed)];
        } else if closed && let Some(value) = argument.types.convert(&argument.text) {
            begin(&value);
        }
    }
}
