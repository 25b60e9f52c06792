//! Tools' definitions, as every API gives them.

use crate::error::Result;
use crate::fields::Field;
use serde_json::{Map, Value, json};
use strata_generate::{MAX_NAME_BYTES, Tool};

/// The name of a tool or a namespace, which must be one that the model can write in a call.
pub(super) fn name<'a>(field: &Field<'a>) -> Result<&'a str> {
    let name: &str = field.required()?;
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(['<', '>', '\n']) {
        return Err(field.invalid(format!("a name must have 1 to {MAX_NAME_BYTES} bytes, and no <, > or line break")));
    }
    Ok(name)
}

pub(super) fn tool(definition: &Field, schema_key: &str) -> Result<Tool> {
    let schema = definition.at(schema_key).optional::<Map<String, Value>>()?;
    Ok(Tool {
        name: name(&definition.at("name"))?.into(),
        description: definition.at("description").optional()?,
        parameters: schema.map_or_else(|| json!({"type": "object", "properties": {}}), Value::Object),
        strict: definition.at("strict").or_default()?,
        deferred: false,
    })
}

pub(super) fn skip(definition: &Field, kind: &str) {
    let kind = kind[..kind.floor_char_boundary(64)].escape_debug();
    definition.work.note(format!("skipped a tool of type {kind}, which only its provider can run"));
}

/// A tool that a search has found. It is described where it was found, so that the prompt before stays the same.
pub(super) fn found(tool: &Tool, place: &Field) -> Result<String> {
    place.work.charge(3 * tool.bytes())?;
    Ok(format!("This function can now be called:\n{}", tool.definition()))
}
