//! Gives an argument's text the type that its tool's schema asks for.

use serde_json::Value;
use std::collections::BTreeSet;

/// Schemas that are looked at for one argument, which bounds references that loop.
const MAX_SCHEMAS: usize = 256;

pub(super) struct Types {
    /// JSON Schema's names. Empty if the schema does not say.
    names: Vec<String>,
    required: bool,
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The given schemas and all that they refer to or combine.
fn alternatives<'a>(root: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    for index in 0..MAX_SCHEMAS {
        let Some(&schema) = schemas.get(index) else { break };
        schemas.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|word| items(&schema[word])));
        schemas.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
        schemas.truncate(MAX_SCHEMAS);
    }
    schemas
}

/// The keys that a tool declares, sorted.
pub(super) struct Signature {
    pub keys: Vec<String>,
    pub required: Vec<String>,
}

impl Signature {
    pub fn of(parameters: &Value) -> Self {
        let objects = alternatives(parameters, vec![parameters]);
        let keys = objects.iter().filter_map(|object| object["properties"].as_object()).flat_map(|map| map.keys());
        let required = objects.iter().flat_map(|object| items(&object["required"])).filter_map(Value::as_str);
        let distinct = |names: BTreeSet<&str>| names.into_iter().map(String::from).collect();
        Self { keys: distinct(keys.map(String::as_str).collect()), required: distinct(required.collect()) }
    }

    pub fn fits(&self, keys: &[&str]) -> bool {
        keys.iter().all(|key| self.keys.iter().any(|own| own == key))
            && self.required.iter().all(|key| keys.contains(&key.as_str()))
    }
}

impl Types {
    pub fn of(parameters: &Value, key: &str) -> Self {
        let objects = alternatives(parameters, vec![parameters]);
        let schemas =
            objects.iter().map(|object| object["properties"].get(key).unwrap_or(&object["additionalProperties"]));
        let mut names = Vec::new();
        for schema in alternatives(parameters, schemas.collect()) {
            let declared = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
            let listed = items(&schema["enum"]).chain(schema.get("const")).map(|value| -> &str { type_name(value) });
            names
                .extend(declared.chain(listed).chain((schema["nullable"] == true).then_some("null")).map(String::from));
        }
        names.sort();
        names.dedup();
        Self { names, required: objects.iter().any(|object| items(&object["required"]).any(|name| name == key)) }
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    /// Whether a value that begins so can be nothing else, and may be streamed.
    pub fn is_surely_a_string(&self, beginning: &str) -> bool {
        self.names == ["string"] || (self.names == ["null", "string"] && !"null".starts_with(beginning.trim()))
    }

    /// An array or an object that is misspelt, where the schema wants one.
    pub fn mend(&self, text: &str) -> Option<String> {
        let is_broken = !self.has("string") && serde_json::from_str::<Value>(text).is_err();
        let value = is_broken.then(|| super::json::mend(text)).flatten()?;
        self.has(type_name(&value)).then(|| value.to_string())
    }

    /// The value as JSON: the text itself if it is of no allowed type, and `None` if it is best left out.
    pub fn convert(&self, text: &str) -> Option<String> {
        let takes_text = self.names.is_empty() || self.has("string");
        let literal = match text.trim() {
            "" if !takes_text && !self.required => return None,
            "True" if !takes_text => "true",
            "False" if !takes_text => "false",
            "None" if !takes_text => "null",
            other => other,
        };
        let typed = serde_json::from_str::<Value>(literal).ok().and_then(|value| match type_name(&value) {
            "string" if takes_text => None,
            name if self.has(name) || !takes_text && name != "number" || self.names.is_empty() => Some(literal.into()),
            "integer" if self.has("number") => Some(literal.into()),
            "number" => match value.as_f64() {
                Some(whole) if self.has("integer") && whole.fract() == 0.0 && whole.abs() < 9e15 => {
                    Some(format!("{whole}"))
                }
                _ => (!takes_text).then(|| literal.into()),
            },
            _ => None,
        });
        typed.or_else(|| Some(Value::from(text).to_string()))
    }
}
