//! What a chat template can do, found by rendering small conversations.

use serde_json::{Value, json};

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallForm {
    /// Qwen's: `<tool_call><function=NAME><parameter=KEY>`.
    Tags,
    /// Hermes's: `<tool_call>{"name": NAME, "arguments": {..}}</tool_call>`.
    JsonInTags,
    /// Granite's: `<|tool_call|>[{"name": NAME, "arguments": {..}}]`.
    JsonList,
    /// Llama 3's: `{"name": NAME, "parameters": {..}}`.
    BareJson,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    pub shows_tools: bool,
    /// `None` if it shows none, or one that cannot be read.
    pub call_form: Option<CallForm>,
    pub takes_system: bool,
    /// It raises on a conversation without a user's message.
    pub needs_user: bool,
    /// It raises unless the user speaks first, and no one speaks twice in a row.
    pub alternates: bool,
    /// It raises on two calls in one turn.
    pub single_calls: bool,
    /// It raises on a tool's result.
    pub refuses_results: bool,
}

const QUESTION: &str = "Is the kettle on?";
const TOOL: &str = "teapot";
const ARGUMENT: &str = "oolong";

impl Traits {
    /// `render` gives the prompt for some variables, or `None` if the template raises.
    pub(crate) fn find(source: &str, render: impl Fn(Value) -> Option<String>) -> Self {
        let say = |role, content| json!({"role": role, "content": content});
        let question = say("user", QUESTION);
        let leaves = json!({"type": "string", "description": "Which."});
        let parameters = json!({"type": "object", "properties": {"leaves": leaves}, "required": ["leaves"]});
        let function = json!({"name": TOOL, "description": "Brews.", "parameters": parameters});
        let tools = json!([{"type": "function", "function": function}]);
        let function = json!({"name": TOOL, "arguments": {"leaves": ARGUMENT}});
        let call = json!({"id": "call00001", "type": "function", "function": function});
        let calls = |count| json!({"role": "assistant", "content": "", "tool_calls": vec![&call; count]});
        let result = json!({"role": "tool", "content": "Done.", "tool_call_id": call["id"]});

        let plain = |messages| render(json!({"messages": messages}));
        let with_tools = |messages| render(json!({"messages": messages, "tools": tools}));
        let reply = |message| Some(with_tools(json!([question, message]))?.rsplit_once(QUESTION)?.1.to_owned());
        let shows_tools = with_tools(json!([question])).is_some_and(|text| text.contains(TOOL));
        let call_form = match reply(calls(1)).filter(|text| text.contains(ARGUMENT)) {
            Some(text) => written_form(&text, &reply(say("assistant", ARGUMENT)).unwrap_or_default()),
            None => mentioned_form(source),
        };
        let takes_system = plain(json!([say("system", TOOL), question])).is_some_and(|text| text.contains(TOOL));
        let raises = |messages| with_tools(messages).is_none();
        Self {
            shows_tools,
            call_form,
            takes_system,
            needs_user: raises(json!([say("system", TOOL)])) || raises(json!([say("assistant", TOOL)])),
            alternates: plain(json!([question, question])).is_none(),
            single_calls: !raises(json!([question, calls(1)])) && raises(json!([question, calls(2)])),
            refuses_results: !raises(json!([question, calls(1)])) && raises(json!([question, calls(1), result])),
        }
    }
}

/// From a turn that holds a call, and one that holds only the argument's text.
fn written_form(call: &str, prose: &str) -> Option<CallForm> {
    if ["<tool_call>", &format!("<function={TOOL}>"), "<parameter=leaves>"].iter().all(|tag| call.contains(tag)) {
        return Some(CallForm::Tags);
    }
    let is_the_call = |&start: &usize| {
        let value = serde_json::Deserializer::from_str(&call[start..]).into_iter::<Value>().next();
        value.and_then(Result::ok).is_some_and(|value| {
            value["name"] == TOOL && ["arguments", "parameters"].iter().any(|key| value[key]["leaves"] == ARGUMENT)
        })
    };
    let before = call[..call.match_indices('{').map(|(start, _)| start).find(is_the_call)?].trim_end();
    if before.ends_with("<tool_call>") {
        Some(CallForm::JsonInTags)
    } else if before.trim_end_matches('[').trim_end().ends_with("<|tool_call|>") {
        Some(CallForm::JsonList)
    } else {
        let heading = prose.split_once(ARGUMENT)?.0.trim_end();
        (before.trim_end_matches("<|python_tag|>").trim_end() == heading).then_some(CallForm::BareJson)
    }
}

/// Some templates tell the model how to call, but leave past calls out.
fn mentioned_form(source: &str) -> Option<CallForm> {
    let forms =
        [("<parameter=", CallForm::Tags), ("<tool_call>", CallForm::JsonInTags), ("<|tool_call|>", CallForm::JsonList)];
    forms.into_iter().find(|(tag, _)| source.contains(tag)).map(|(_, form)| form)
}
