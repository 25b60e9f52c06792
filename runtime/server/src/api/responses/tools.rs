//! This API's kinds of tool, flattened into plain functions for the model.

use crate::api::{join, tools};
use crate::budget::Share;
use crate::error::Result;
use crate::fields::Field;
use serde_json::{Value, json};
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Mutex, PoisonError};
use strata_generate::{Chat, MAX_NAME_BYTES, Tool, ToolChoice};

/// The one argument of a custom tool.
pub(super) const FREE_TEXT: &str = "input";
/// The type of the tool that finds others, and its name for the model.
pub(super) const SEARCH: &str = "tool_search";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ToolKind {
    Function,
    Custom,
    Search,
}

/// How the client knows a tool.
pub(super) struct Declared {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
}

#[derive(Default)]
pub(super) struct Tools {
    pub flat: Vec<Tool>,
    pub declared: HashMap<String, Declared>,
    /// The client runs a search, so tools may wait to be found.
    has_search: bool,
    /// The history has come to an answer of the model's.
    pub has_been_shown: bool,
}

pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

fn is_client_search(definition: &Value) -> bool {
    definition["type"] == SEARCH && definition["execution"] == "client"
}

impl Tools {
    pub fn new(list: &Field) -> Result<Self> {
        let mut tools = Self::default();
        tools.add_listed(list).map(|()| tools)
    }

    pub fn add_listed(&mut self, list: &Field) -> Result<()> {
        self.has_search |= list.value.as_array().is_some_and(|list| list.iter().any(is_client_search));
        self.add(list, None, &mut None)
    }

    /// Returns their description, for the place in the history where they were found.
    pub fn add_found(&mut self, list: &Field) -> Result<String> {
        let mut found = Some(Vec::new());
        self.add(list, None, &mut found)?;
        Ok(join(found.unwrap_or_default()))
    }

    fn add(&mut self, list: &Field, namespace: Option<(&str, bool)>, found: &mut Option<Vec<String>>) -> Result<()> {
        for definition in list.items()? {
            let waits = definition.at("defer_loading").or_default()? || namespace.is_some_and(|(_, waits)| waits);
            let (kind, mut tool) = match definition.at("type").required::<&str>()? {
                "namespace" => {
                    self.add(&definition.at("tools"), Some((tools::name(&definition.at("name"))?, waits)), found)?;
                    continue;
                }
                "function" => (ToolKind::Function, tools::tool(&definition, "parameters")?),
                "custom" => {
                    let parameters = free_text_schema(definition.at("format").at("definition").optional()?);
                    (ToolKind::Custom, Tool { parameters, ..tools::tool(&definition, "parameters")? })
                }
                _ if is_client_search(definition.value) => (ToolKind::Search, search(&definition)?),
                other => {
                    tools::skip(&definition, other);
                    continue;
                }
            };
            let namespace = namespace.map(|(name, _)| name);
            definition.work.charge(TOOL_BYTES)?;
            let declared = Declared { name: tool.name.clone(), namespace: namespace.map(String::from), kind };
            tool.name = flat_name(namespace, &tool.name);
            if tool.name.len() > MAX_NAME_BYTES {
                return Err(definition
                    .at("name")
                    .invalid(format!("with its namespace, a name may have {MAX_NAME_BYTES} bytes")));
            }
            tool.deferred = found.is_some() || (waits && self.has_search && kind != ToolKind::Search);
            if let Some(found) = found {
                found.push(tools::found(&tool, &definition)?);
            }
            if self.declared.insert(tool.name.clone(), declared).is_none() {
                self.flat.push(tool);
            }
        }
        Ok(())
    }

    /// A namespace among the allowed tools stands for those in it.
    pub fn with_members(&self, mut choice: ToolChoice) -> ToolChoice {
        if let ToolChoice::Allowed { names, .. } = &mut choice {
            let allowed: HashSet<_> = names.iter().collect();
            let is_member =
                |(_, tool): &(_, &Declared)| tool.namespace.as_ref().is_some_and(|name| allowed.contains(name));
            let members: Vec<_> = self.declared.iter().filter(is_member).map(|(name, _)| name.clone()).collect();
            names.extend(members);
        }
        choice
    }

    pub fn bytes(&self) -> usize {
        self.declared.len() * TOOL_BYTES
    }
}

/// A tool's names, in all the places that hold them.
const TOOL_BYTES: usize = 6 * MAX_NAME_BYTES;

fn search(definition: &Field) -> Result<Tool> {
    let usual = || json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
    Ok(Tool {
        name: SEARCH.into(),
        description: definition.at("description").optional()?,
        parameters: definition.at("parameters").optional()?.map_or_else(usual, Value::Object),
        ..Tool::default()
    })
}

fn free_text_schema(grammar: Option<&str>) -> Value {
    let description =
        grammar.map_or("Free text.".into(), |grammar| format!("Text that follows this grammar:\n{grammar}"));
    json!({"type": "object", "properties": {FREE_TEXT: {"type": "string", "description": description}}, "required": [FREE_TEXT]})
}

/// The tools of Codex's latest threads, newest first.
#[derive(Default)]
pub(crate) struct Threads(Mutex<VecDeque<(String, Vec<Tool>, Share)>>);

const MAX_THREADS: usize = 8;
/// Of a thread's tools, and of the metadata that names it. Codex's take a tenth of either.
const MAX_THREAD_BYTES: usize = 2 << 20;
const MAX_METADATA_BYTES: usize = 64 << 10;

impl Threads {
    /// Codex asks for a summary without its tools. They open the prompt, so the conversation would be read all over
    /// again just when it is longest. They are shown as before, but cannot be called.
    pub(super) fn keep_tools_through_compaction(&self, body: &Field, chat: &mut Chat) -> Result<()> {
        let metadata = body.value["client_metadata"]["x-codex-turn-metadata"].as_str();
        let metadata = metadata.filter(|text| text.len() <= MAX_METADATA_BYTES);
        let Some(metadata) = metadata.map(|text| crate::api::openai::embedded(text, body)).transpose()?.flatten()
        else {
            return Ok(());
        };
        let Some(thread) = metadata["thread_id"].as_str().or(metadata["session_id"].as_str()) else { return Ok(()) };
        body.work.charge(MAX_THREAD_BYTES)?;
        let mut threads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let listed = || chat.tools.iter().filter(|tool| !tool.deferred);
        if listed().next().is_some() {
            threads.retain(|(known, ..)| known != thread);
            threads.truncate(MAX_THREADS - 1);
            let (bytes, mut share) =
                (thread.len() + listed().map(Tool::bytes).sum::<usize>(), body.work.server.budget.share(0));
            if bytes <= MAX_THREAD_BYTES && share.grow(bytes).is_ok() {
                threads.push_front((thread.into(), listed().cloned().collect(), share));
            }
        } else if metadata["request_kind"] == "compaction"
            && let Some((_, tools, _)) = threads.iter().find(|(known, ..)| known == thread)
        {
            (chat.tools, chat.tool_choice) = (tools.clone(), ToolChoice::None);
        }
        Ok(())
    }
}
