//! This API's kinds of tool, flattened into plain functions for the model.

use crate::Server;
use crate::api::{skip_tool, tool};
use crate::error::Result;
use crate::fields::Field;
use serde_json::{Value, json};
use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, PoisonError};
use strata_generate::{Chat, Tool, ToolChoice};

/// The one argument of a custom tool.
pub(super) const FREE_TEXT: &str = "input";

/// How the client knows a tool.
pub(super) struct Declared {
    pub name: String,
    pub namespace: Option<String>,
    pub custom: bool,
}

#[derive(Default)]
pub(super) struct Tools {
    pub flat: Vec<Tool>,
    pub declared: HashMap<String, Declared>,
}

pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

impl Tools {
    pub fn add(&mut self, server: &Server, list: &Field, namespace: Option<&str>) -> Result<()> {
        for definition in list.items()? {
            match definition.at("type").required::<&str>()? {
                "namespace" => self.add(server, &definition.at("tools"), Some(definition.at("name").required()?))?,
                kind @ ("function" | "custom") => {
                    let mut flat = tool(&definition, "parameters")?;
                    let custom = kind == "custom";
                    if custom {
                        flat.parameters = free_text_schema(definition.at("format").at("definition").optional()?);
                    }
                    let declared = Declared { name: flat.name.clone(), namespace: namespace.map(String::from), custom };
                    flat.name = flat_name(namespace, &flat.name);
                    if self.declared.insert(flat.name.clone(), declared).is_none() {
                        self.flat.push(flat);
                    }
                }
                other => skip_tool(server, other),
            }
        }
        Ok(())
    }
}

fn free_text_schema(grammar: Option<&str>) -> Value {
    let description =
        grammar.map_or("Free text.".into(), |grammar| format!("Text that follows this grammar:\n{grammar}"));
    json!({"type": "object", "properties": {FREE_TEXT: {"type": "string", "description": description}}, "required": [FREE_TEXT]})
}

/// The tools of Codex's latest threads, newest first.
#[derive(Default)]
pub(crate) struct Threads(Mutex<VecDeque<(String, Vec<Tool>)>>);

const MAX_THREADS: usize = 8;

impl Threads {
    /// Codex asks for a summary without its tools. They open the prompt, so the conversation would be read all over
    /// again just when it is longest. They are shown as before, but cannot be called.
    pub(super) fn keep_tools_through_compaction(&self, body: &Field, chat: &mut Chat) {
        let metadata = body.value["client_metadata"]["x-codex-turn-metadata"].as_str();
        let Some(metadata) = metadata.and_then(|text| serde_json::from_str::<Value>(text).ok()) else { return };
        let Some(thread) = metadata["thread_id"].as_str().or(metadata["session_id"].as_str()) else { return };
        let mut threads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !chat.tools.is_empty() {
            threads.retain(|(known, _)| known != thread);
            threads.truncate(MAX_THREADS - 1);
            threads.push_front((thread.into(), chat.tools.clone()));
        } else if metadata["request_kind"] == "compaction"
            && let Some((_, tools)) = threads.iter().find(|(known, _)| known == thread)
        {
            (chat.tools, chat.tool_choice) = (tools.clone(), ToolChoice::None);
        }
    }
}
