//! What OpenAI's three APIs have in common.

use super::{llama, now, unique_id};
use crate::error::{ApiError, Family, Result};
use crate::fields::Field;
use crate::transcript::{Frames, Scored};
use serde_json::{Map, Value, json};
use strata_generate::{Finish, Logprob, Outcome, Prefill, Role, ToolChoice};

pub(super) fn role(field: &Field) -> Result<Role> {
    match field.required::<&str>()? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(field.invalid("this must be system, developer, user, assistant or tool")),
    }
}

/// `name_of` reads this API's way of naming a tool.
pub(super) fn tool_choice(field: &Field, name_of: fn(&Field) -> Result<Option<String>>) -> Result<ToolChoice> {
    let name_of = |tool: &Field| name_of(tool)?.map_or_else(|| tool.at("name").optional(), |name| Ok(Some(name)));
    if field.value["type"] == "allowed_tools" {
        let nested = field.at("allowed_tools");
        let choice = if nested.is_present() { &nested } else { field };
        let required = match choice.at("mode").optional()?.unwrap_or("auto") {
            "auto" => false,
            "required" => true,
            _ => return Err(choice.at("mode").invalid("this must be auto or required")),
        };
        // Hosted tools have no name, and are skipped in any case.
        let names = choice.at("tools").items()?.into_iter().filter_map(|tool| name_of(&tool).transpose());
        return Ok(ToolChoice::Allowed { names: names.collect::<Result<_>>()?, required });
    }
    match (name_of(field)?, field.value.as_str()) {
        (Some(name), _) => Ok(ToolChoice::Named(name)),
        _ if !field.is_present() => Ok(ToolChoice::Auto),
        (_, Some("auto")) => Ok(ToolChoice::Auto),
        (_, Some("none")) => Ok(ToolChoice::None),
        (_, Some("required")) => Ok(ToolChoice::Required),
        _ => Err(field.invalid("this must be auto, none, required, a named tool or allowed_tools")),
    }
}

/// The object that a string spells, if it does. The limits on a body hold for it too.
pub(super) fn embedded(text: &str, field: &Field) -> Result<Option<Value>> {
    field.work.count_text(text.len());
    field.work.charge(text.len())?;
    match crate::body::parse(text.into(), field.work) {
        Err(ApiError::Invalid(_)) => Ok(None),
        parsed => parsed.map(Some),
    }
}

/// A past call's arguments. Text that is no JSON object, as from a call that was cut off, is shown as it stands:
/// refusing it would fail every later turn.
pub(super) fn arguments(field: &Field) -> Result<Map<String, Value>> {
    match field.value.as_str().map(str::trim) {
        None => field.or_default(),
        Some("") => Ok(Map::new()),
        Some(text) => match embedded(text, field)? {
            Some(Value::Object(arguments)) => Ok(arguments),
            _ => Ok(Map::from_iter([("arguments".into(), field.required::<&str>()?.trim().into())])),
        },
    }
}

pub(super) fn token_text(token: &Logprob) -> String {
    String::from_utf8_lossy(&token.bytes).into()
}

pub(crate) fn logprob((chosen, best): &Scored) -> Value {
    let describe =
        |token: &Logprob| json!({"token": token_text(token), "logprob": token.logprob, "bytes": token.bytes});
    let mut entry = describe(chosen);
    entry["top_logprobs"] = best.iter().map(describe).collect();
    entry
}

pub(super) fn logprobs(scores: &[Scored]) -> Value {
    scores.iter().map(logprob).collect()
}

/// What surrounds one choice of a completion, whole or in chunks.
#[derive(Clone)]
pub(super) struct Envelope {
    index: usize,
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    include_usage: bool,
    shows_progress: bool,
}

impl Envelope {
    pub fn new(body: &Field, prefix: &str, object: &'static str) -> Result<Self> {
        Ok(Self {
            index: 0,
            id: format!("{prefix}-{}", unique_id()),
            object,
            created: now(),
            model: body.work.server.model.clone(),
            include_usage: body.at("stream_options").at("include_usage").or_default()?,
            shows_progress: body.at("return_progress").or_default()?,
        })
    }

    pub fn for_answer(&self, index: usize) -> Self {
        Self { index, ..self.clone() }
    }

    fn wrap(&self, mut choice: Option<Value>) -> Value {
        choice.iter_mut().for_each(|choice| choice["index"] = self.index.into());
        let mut wrapped = json!({"id": self.id, "object": self.object, "created": self.created, "model": self.model});
        wrapped["choices"] = choice.into_iter().collect();
        wrapped
    }

    fn finished(&self, mut choice: Value, outcome: &Outcome) -> Value {
        choice["finish_reason"] = match &outcome.finish {
            Finish::Calls => "tool_calls",
            finish if finish.is_cut() => "length",
            _ => "stop",
        }
        .into();
        // OpenAI has no word for it, and strict clients refuse any that it lacks. This field is vLLM's.
        if matches!(outcome.finish, Finish::Repetition { .. }) {
            choice["stop_reason"] = "repetition".into();
        }
        let mut wrapped = self.wrap(Some(choice));
        wrapped["timings"] = llama::timings(outcome);
        wrapped
    }

    fn with_usage(mut wrapped: Value, outcome: &Outcome) -> Value {
        wrapped["usage"] = json!({
            "prompt_tokens": outcome.prompt_tokens,
            "completion_tokens": outcome.generated_tokens,
            "total_tokens": outcome.prompt_tokens + outcome.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
        });
        wrapped["timings"] = llama::timings(outcome);
        wrapped
    }

    pub fn whole(&self, choice: Value, outcome: &Outcome) -> Value {
        Self::with_usage(self.finished(choice, outcome), outcome)
    }

    pub fn chunk(&self, choice: Value, out: &mut Frames) {
        out.data(self.wrap(Some(choice)));
    }

    pub fn progress(&self, empty_choice: Value, prefill: Prefill, out: &mut Frames) {
        if self.shows_progress {
            let mut chunk = self.wrap(Some(empty_choice));
            chunk["prompt_progress"] = llama::progress(prefill);
            out.data(chunk);
        }
    }

    pub fn end(&self, choice: Value, outcome: &Outcome, out: &mut Frames) {
        out.data(self.finished(choice, outcome));
    }

    pub fn end_stream(&self, total: &Outcome, out: &mut Frames) {
        if self.include_usage {
            out.data(Self::with_usage(self.wrap(None), total));
        }
        out.data("[DONE]");
    }

    pub fn fail(error: &ApiError, out: &mut Frames) {
        out.data(error.body(Family::OpenAi));
    }
}
