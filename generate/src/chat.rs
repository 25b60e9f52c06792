//! A conversation as clients send it, and how it is tidied into one that templates accept.

use crate::Effort;
use serde_json::{Map, Value, json};

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// End the answer after its first call.
    pub single_call: bool,
    /// The JSON schema that the answer must match.
    pub schema: Option<Value>,
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    /// Text that the answer is to continue.
    pub prefill: String,
    /// More variables for the template.
    pub variables: Map<String, Value>,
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

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

impl Tool {
    pub(crate) fn for_template(&self) -> Value {
        let mut function = json!({"name": self.name});
        if let Some(description) = &self.description {
            function["description"] = description.as_str().into();
        }
        function["parameters"] = self.parameters.clone();
        json!({"type": "function", "function": function})
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    pub(crate) fn for_template(self) -> Value {
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut message = json!({"role": role});
        message["content"] = self.content.into();
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            let calls = self.calls.into_iter().map(|ToolCall { id, name, arguments }| {
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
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
pub(crate) fn tidy(mut messages: Vec<Message>, takes_system: bool) -> Vec<Message> {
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
            replies.sort_by_cached_key(|reply| match reply.role {
                Role::Tool => caller.calls.iter().take_while(|call| call.id != reply.answers).count(),
                _ => usize::MAX,
            });
        }
    }
    match messages.first_mut() {
        _ if system.is_empty() => {}
        Some(first) if !takes_system => first.content = format!("{}\n\n{}", system.join("\n\n"), first.content),
        _ => messages.insert(0, Message::new(Role::System, system.join("\n\n"))),
    }
    messages
}
