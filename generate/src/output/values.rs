//! Gives an argument's text the type that its tool's schema asks for.

use serde_json::Value;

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

impl Types {
    pub fn of(parameters: &Value, key: &str) -> Self {
        let objects = alternatives(parameters, vec![parameters]);
        let mut names = Vec::new();
        for schema in alternatives(parameters, objects.iter().map(|object| &object["properties"][key]).collect()) {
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
