//! The form that an answer must have, under each name that OpenAI, Anthropic, vLLM and llama.cpp give it.

use crate::error::Result;
use crate::fields::Field;
use serde_json::{Value, json};
use strata_generate::Format;

type Reader = fn(&Field) -> Result<Option<Format>>;

const FIELDS: [(&[&str], Reader); 14] = [
    (&["response_format"], |field| typed(field, false)),
    (&["text", "format"], |field| typed(field, false)),
    (&["output_config", "format"], |field| typed(field, true)),
    (&["output_format"], |field| typed(field, true)),
    (&["json_schema"], schema),
    (&["guided_json"], schema),
    (&["guided_regex"], pattern),
    (&["guided_choice"], choice),
    (&["regex"], pattern),
    (&["structured_outputs", "json"], schema),
    (&["structured_outputs", "regex"], pattern),
    (&["structured_outputs", "choice"], choice),
    (&["structured_outputs", "json_object"], |field| Ok(field.required::<bool>()?.then(any_object))),
    (&["structured_outputs", "disable_additional_properties"], |field| match field.required()? {
        true => Err(field.invalid("this is not supported; set additionalProperties in the schema")),
        false => Ok(None),
    }),
];

pub(super) fn read(body: &Field) -> Result<Option<Format>> {
    let mut found: Option<(Format, &Value)> = None;
    for (path, read) in FIELDS {
        let field = path[1..].iter().fold(body.at(path[0]), |field, key| field.at(key));
        // Some clients send the same format under an old name and a new one.
        if !field.is_present() || found.as_ref().is_some_and(|(_, value)| *value == field.value) {
            continue;
        }
        match read(&field)? {
            Some(_) if found.is_some() => return Err(field.invalid("the request already has another format")),
            format => found = format.map(|format| (format, field.value)).or(found),
        }
    }
    Ok(found.map(|(format, _)| format))
}

fn any_object() -> Format {
    Format::Json { schema: json!({"type": "object"}), strict: true }
}

/// A `response_format`, or its like in another API. `strict` holds unless it says otherwise.
fn typed(format: &Field, strict: bool) -> Result<Option<Format>> {
    let nested = format.at("json_schema");
    let holder = if nested.is_present() { &nested } else { format };
    let strict = holder.at("strict").optional()?.unwrap_or(strict);
    match format.at("type").required::<&str>()? {
        "text" => Ok(None),
        "json_object" if !holder.at("schema").is_present() => Ok(Some(any_object())),
        "json_object" | "json_schema" => Ok(Some(Format::Json { schema: object(&holder.at("schema"))?, strict })),
        _ => Err(format.at("type").invalid("this must be text, json_object or json_schema")),
    }
}

fn object(field: &Field) -> Result<Value> {
    field.required().map(Value::Object)
}

/// vLLM also takes the schema as text.
fn schema(field: &Field) -> Result<Option<Format>> {
    let schema = match field.value.as_str() {
        Some(text) => {
            super::openai::embedded(text, field)?.ok_or_else(|| field.invalid("this must be a JSON object"))?
        }
        None => object(field)?,
    };
    Ok(Some(Format::Json { schema, strict: true }))
}

fn pattern(field: &Field) -> Result<Option<Format>> {
    Ok(Some(Format::Pattern(field.required()?)))
}

fn choice(field: &Field) -> Result<Option<Format>> {
    let choices: Vec<String> = field.list()?;
    if choices.is_empty() {
        Err(field.invalid("there must be at least one choice"))
    } else {
        Ok(Some(Format::Choice(choices)))
    }
}
