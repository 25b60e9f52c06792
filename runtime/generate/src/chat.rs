//! A conversation as clients send it, and how it is tidied into one that templates accept.

use crate::Effort;
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use std::sync::Arc;
use strata_image::Image;
use strata_text::{Traits, footprint};

/// Of a tool or a parameter. A longer one is not read as a name.
pub const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// End the answer after its first call.
    pub single_call: bool,
    pub format: Option<Format>,
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    /// The reasoning and the text that the answer is to continue.
    pub prefill: Message,
    /// The prompt ends with the last message, and does not open the answer's turn.
    pub no_generation_prompt: bool,
    /// More variables for the template.
    pub variables: Map<String, Value>,
}

/// What the answer must match.
#[derive(Clone, Debug)]
pub enum Format {
    /// Unless it is `strict`, keywords that cannot be enforced are left out.
    Json {
        schema: Value,
        strict: bool,
    },
    Pattern(String),
    Choice(Vec<String>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// Each with the length of the content before it. Only a user's message or a tool's result has any.
    pub images: Vec<(usize, Arc<Image>)>,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    /// For a tool's result: the id of its call.
    pub answers: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Value,
    /// Its calls are held to that schema.
    pub strict: bool,
    /// It may be called, but is not listed at the top of the prompt. A message describes it once it has been found.
    pub deferred: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
    /// All tools are shown, so that the prompt stays the same, but only these may be called.
    Allowed {
        names: Vec<String>,
        required: bool,
    },
}

impl Tool {
    /// About the memory that a copy takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.name.len()
            + self.description.as_ref().map_or(0, String::len)
            + footprint(&self.parameters)
    }

    /// As templates list it.
    pub fn definition(&self) -> Value {
        let mut function = json!({"name": self.name});
        if let Some(description) = &self.description {
            function["description"] = description.as_str().into();
        }
        function["parameters"] = self.parameters.clone();
        Value::from_iter([("type", "function".into()), ("function", function)])
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    pub fn push_image(&mut self, image: Arc<Image>) {
        self.images.push((self.content.len(), image));
    }

    /// Adds a part, on a new line if it follows text.
    pub fn push_text(&mut self, text: &str) {
        let follows_text = self.content.len() > self.images.last().map_or(0, |(at, _)| *at);
        self.content.extend([if follows_text && !text.is_empty() { "\n" } else { "" }, text]);
    }

    pub fn prepend(&mut self, text: &str) {
        self.content.insert_str(0, text);
        self.images.iter_mut().for_each(|(at, _)| *at += text.len());
    }

    fn parts(&self) -> Value {
        let text = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        let (mut parts, mut from) = (Vec::new(), 0);
        for &(at, _) in &self.images {
            parts.extend(text(&self.content[from..at]).into_iter().chain([json!({"type": "image"})]));
            from = at;
        }
        parts.into_iter().chain(text(&self.content[from..])).collect()
    }

    pub(crate) fn for_template(self) -> Value {
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut message = json!({"role": role});
        message["content"] = if self.images.is_empty() { self.content.into() } else { self.parts() };
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            let calls = self.calls.into_iter().map(|ToolCall { id, name, arguments }| {
                let function = Value::from_iter([("name", Value::from(name)), ("arguments", arguments.into())]);
                Value::from_iter([("id", id.into()), ("type", "function".into()), ("function", function)])
            });
            message["tool_calls"] = calls.collect();
        }
        if self.role == Role::Tool {
            message["tool_call_id"] = self.answers.into();
        }
        message
    }

    fn extract_inline_reasoning(&mut self) {
        let inline = self.content.trim_start().strip_prefix("<think>").and_then(|rest| rest.split_once("</think>"));
        if let Some((reasoning, content)) = inline {
            if self.reasoning.is_empty() {
                self.reasoning = reasoning.into();
            }
            self.content = content.trim_start_matches('\n').into();
        }
    }
}

/// Leaves at most one system message, at the top. Later ones stay where they are, as the user's text: moving them up
/// would change the start of the prompt, and lose the cache, on every turn.
pub(crate) fn tidy(mut messages: Vec<Message>, traits: Traits) -> Vec<Message> {
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    let system: Vec<_> =
        messages.drain(..leading).map(|message| message.content).filter(|text| !text.is_empty()).collect();
    messages.retain_mut(|message| match message.role {
        Role::System => {
            message.role = Role::User;
            !message.content.trim().is_empty()
        }
        Role::Assistant => {
            message.extract_inline_reasoning();
            // A model that is shown empty answers gives more of them.
            !message.content.trim().is_empty() || !message.calls.is_empty()
        }
        Role::User | Role::Tool => true,
    });
    // Templates show no ids, so results must follow their calls at once and in the same order.
    for turn in messages.chunk_by_mut(|_, next| next.role != Role::Assistant) {
        if let Some((caller, replies)) = turn.split_first_mut().filter(|(caller, _)| !caller.calls.is_empty()) {
            let order: HashMap<_, _> = caller.calls.iter().enumerate().rev().map(|(at, call)| (&call.id, at)).collect();
            replies.sort_by_cached_key(|reply| match reply.role {
                Role::Tool => order.get(&reply.answers).copied().unwrap_or(caller.calls.len()),
                _ => usize::MAX,
            });
        }
    }
    let mut messages = conform(messages, traits);
    if messages.is_empty() && (system.is_empty() || !traits.takes_system) {
        messages.push(Message::default());
    }
    match messages.first_mut() {
        _ if system.is_empty() => {}
        Some(first) if !traits.takes_system => first.prepend(&(system.join("\n\n") + "\n\n")),
        _ => messages.insert(0, Message::new(Role::System, system.join("\n\n"))),
    }
    messages
}

/// Reshapes a history that the APIs allow, and that this template would raise on.
fn conform(mut messages: Vec<Message>, traits: Traits) -> Vec<Message> {
    if traits.single_calls {
        messages = one_call_a_turn(messages);
    }
    if traits.refuses_results {
        messages.iter_mut().filter(|message| message.role == Role::Tool).for_each(|result| result.role = Role::User);
    }
    let lacks_user = traits.needs_user && messages.iter().all(|message| message.role != Role::User);
    if lacks_user || (traits.alternates && messages.first().is_some_and(|first| first.role != Role::User)) {
        messages.insert(0, Message::default());
    }
    if traits.alternates {
        messages.dedup_by(|next, kept| {
            let joins = next.role == kept.role && next.role != Role::Tool && kept.calls.is_empty();
            if joins {
                let start = kept.content.len() + 2;
                kept.images.extend(next.images.drain(..).map(|(at, image)| (start + at, image)));
                kept.content.extend(["\n\n", &next.content]);
                kept.calls = std::mem::take(&mut next.calls);
            }
            joins
        });
    }
    messages
}

/// Each further call of a turn becomes a turn of its own, after the result of the one before.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let (mut split, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let further = message.calls.split_off(message.calls.len().min(1));
        split.push(message);
        for call in further {
            split.extend(messages.next_if(|result| result.role == Role::Tool));
            split.push(Message { calls: vec![call], ..Message::new(Role::Assistant, "") });
        }
    }
    split
}
