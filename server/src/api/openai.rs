//! What OpenAI's three APIs have in common.

use super::{now, unique_id};
use crate::Server;
use crate::error::{ApiError, Family, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Scored};
use serde_json::{Map, Value, json};
use strata_generate::{Finish, Logprob, Outcome, Role, ToolChoice};

pub(super) fn role(field: &Field) -> Result<Role> {
    match field.required::<&str>()? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(field.invalid("this must be system, developer, user, assistant or tool")),
    }
}

pub(super) fn tool_choice(field: &Field) -> Result<ToolChoice> {
    let name = if field.at("function").is_present() { field.at("function").at("name") } else { field.at("name") };
    match field.value.as_str() {
        _ if name.is_present() => Ok(ToolChoice::Named(name.required()?)),
        _ if !field.is_present() => Ok(ToolChoice::Auto),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        _ => Err(field.invalid("this must be auto, none, required or a named tool")),
    }
}

/// A past call's arguments. Text that is no JSON object, as from a call that was cut off, is shown as it stands:
/// refusing it would fail every later turn.
pub(super) fn arguments(field: &Field) -> Result<Map<String, Value>> {
    match field.value.as_str().map(str::trim) {
        None => field.or_default(),
        Some("") => Ok(Map::new()),
        Some(text) => {
            Ok(serde_json::from_str(text).unwrap_or_else(|_| Map::from_iter([("arguments".into(), text.into())])))
        }
    }
}

pub(super) fn finish_reason(outcome: &Outcome) -> &'static str {
    match outcome.finish {
        Finish::Calls => "tool_calls",
        Finish::Length => "length",
        _ => "stop",
    }
}

pub(super) fn token_text(token: &Logprob) -> String {
    String::from_utf8_lossy(&token.bytes).into()
}

pub(super) fn logprobs(scores: &[Scored]) -> Value {
    let describe =
        |token: &Logprob| json!({"token": token_text(token), "logprob": token.logprob, "bytes": token.bytes});
    let entries = scores.iter().map(|(chosen, best)| {
        let mut entry = describe(chosen);
        entry["top_logprobs"] = best.iter().map(describe).collect();
        entry
    });
    entries.collect()
}

/// What surrounds the one choice of a completion, whole or in chunks.
pub(super) struct Envelope {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    include_usage: bool,
}

impl Envelope {
    pub fn new(server: &Server, body: &Field, prefix: &str, object: &'static str) -> Result<Self> {
        let include_usage = body.at("stream_options").at("include_usage").or_default()?;
        Ok(Self {
            id: format!("{prefix}-{}", unique_id()),
            object,
            created: now(),
            model: server.model.clone(),
            include_usage,
        })
    }

    pub fn wrap(&self, choices: Value, outcome: Option<&Outcome>) -> Value {
        let mut wrapped = json!({"id": self.id, "object": self.object, "created": self.created, "model": self.model});
        wrapped["choices"] = choices;
        if let Some(outcome) = outcome {
            wrapped["usage"] = json!({
                "prompt_tokens": outcome.prompt_tokens,
                "completion_tokens": outcome.generated_tokens,
                "total_tokens": outcome.prompt_tokens + outcome.generated_tokens,
                "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            });
        }
        wrapped
    }

    pub fn chunk(&self, choice: Value, out: &mut Frames) {
        out.data(self.wrap(vec![choice].into(), None));
    }

    pub fn end(&self, outcome: &Outcome, out: &mut Frames) {
        if self.include_usage {
            out.data(self.wrap(json!([]), Some(outcome)));
        }
        out.data("[DONE]");
    }

    pub fn fail(error: &ApiError, out: &mut Frames) {
        out.data(error.body(Family::OpenAi));
    }
}
