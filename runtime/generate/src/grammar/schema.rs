//! Reduces a client's JSON schema to the keywords that llguidance enforces, within limits that keep its recursion short.

use crate::Error;
use llguidance::derivre::RegexBuilder;
use serde_json::{Map, Value, json};
use std::collections::{BTreeSet, HashMap};
use strata_text::{Meter, footprint};

/// Levels of nesting along a path that passes through every definition once.
const MAX_DEPTH: usize = 1024;
/// Members of one list of properties or alternatives. The work on some of them grows with the square.
const MAX_WIDTH: usize = 1024;
const MAX_PATTERNS: usize = 16;
const MAX_PATTERN_BYTES: usize = 4096;

const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
#[rustfmt::skip]
const UNENFORCED: [&str; 13] = [
    "not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef", "pattern",
];

pub(super) fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::Usage(format!("the schema cannot be enforced: {:.200}", cause.to_string()))
}

/// Every reference in it is `#/$defs/INDEX`.
pub(super) struct Schema {
    pub root: Value,
    pub definitions: Vec<Value>,
    pub strict: bool,
    /// The memory that each pattern takes when compiled.
    pub pattern_bytes: HashMap<String, usize>,
}

/// The index of the definition that a node of a [`Schema`] refers to.
pub(super) fn reference(node: &Value) -> Option<usize> {
    node["$ref"].as_str()?.strip_prefix("#/$defs/")?.parse().ok()
}

/// The schemas directly within a node of a [`Schema`].
fn children(node: &Value) -> impl Iterator<Item = &Value> {
    let maps = ["properties", "patternProperties"].into_iter().filter_map(|key| node[key].as_object());
    let lists = ["anyOf", "oneOf", "allOf", "prefixItems"].into_iter().filter_map(|key| node[key].as_array());
    let single = ["items", "additionalProperties"].into_iter().filter_map(|key| node.get(key));
    maps.flat_map(Map::values).chain(lists.flatten()).chain(single)
}

/// The memory that a regular expression takes, or why llguidance cannot follow it.
pub(super) fn measure_pattern(pattern: &str, meter: &dyn Meter) -> Result<Result<usize, String>, Error> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Ok(Err(format!("a pattern has more than {MAX_PATTERN_BYTES} bytes")));
    }
    // A class such as \p{L} has hundreds of ranges.
    meter.take(64 * pattern.len() + (32 << 10) * pattern.to_ascii_lowercase().matches("\\p").count())?;
    let mut builder = RegexBuilder::new();
    Ok(match builder.mk_regex_for_serach(&llguidance::regex_to_lark(pattern, "dw")) {
        Ok(_) => Ok(64 * builder.exprset().cost() as usize + 256 * pattern.len()),
        Err(_) => Err("a pattern is invalid, or looks ahead or behind".into()),
    })
}

impl Schema {
    /// Unless it is `strict`, keywords that cannot be enforced are left out, and added to `unenforced`.
    pub fn new(
        source: &Value,
        strict: bool,
        unenforced: &mut BTreeSet<&'static str>,
        meter: &dyn Meter,
    ) -> Result<Self, Error> {
        let schema = Self { root: Value::Null, definitions: Vec::new(), strict, pattern_bytes: HashMap::new() };
        let mut reader =
            Reader { source, schema, unenforced, meter, indices: HashMap::new(), targets: Vec::new(), deepest: 0 };
        reader.schema.root = reader.node(source, 1)?;
        let mut depth = 0;
        while let Some(&target) = reader.targets.get(reader.schema.definitions.len()) {
            depth += std::mem::take(&mut reader.deepest);
            if depth > MAX_DEPTH {
                return Err(refusal(format!("its references may lead more than {MAX_DEPTH} levels deep")));
            }
            let definition = reader.node(target, 1)?;
            reader.schema.definitions.push(definition);
        }
        Ok(reader.schema)
    }

    /// The indices of the definitions that a node needs.
    pub fn reachable(&self, node: &Value) -> BTreeSet<usize> {
        let (mut found, mut nodes) = (BTreeSet::new(), vec![node]);
        while let Some(node) = nodes.pop() {
            nodes.extend(children(node));
            nodes.extend(reference(node).filter(|&index| found.insert(index)).map(|index| &self.definitions[index]));
        }
        found
    }

    /// A node as a schema of its own, with llguidance's options.
    pub fn standalone(&self, node: &Value, whitespace: &str) -> Value {
        let definitions = self.reachable(node).into_iter();
        let definitions: Value =
            definitions.map(|index| (index.to_string(), self.definitions[index].clone())).collect();
        let options = json!({"whitespace_pattern": whitespace, "lenient": !self.strict});
        json!({"allOf": [node], "$defs": definitions, "x-guidance": options})
    }
}

struct Reader<'a> {
    source: &'a Value,
    schema: Schema,
    unenforced: &'a mut BTreeSet<&'static str>,
    meter: &'a dyn Meter,
    indices: HashMap<&'a str, usize>,
    targets: Vec<&'a Value>,
    /// The deepest reference in the definition that is being read.
    deepest: usize,
}

impl<'a> Reader<'a> {
    fn node(&mut self, source: &'a Value, depth: usize) -> Result<Value, Error> {
        let fields = match source {
            Value::Bool(_) => return Ok(source.clone()),
            Value::Object(fields) => fields,
            _ => return Err(refusal("a schema must be an object or a boolean")),
        };
        self.meter.take(1024 + 128 * fields.len())?;
        let mut node = Map::new();
        for (key, value) in fields.iter().filter(|(key, value)| !value.is_null() || *key == "const") {
            let (key, value) = match (key.as_str(), value) {
                ("$ref", _) => ("$ref", self.reference(value, depth)?),
                // A discriminator makes the alternatives exclusive, which llguidance cannot see through references.
                ("oneOf", _) if fields.contains_key("discriminator") && !fields.contains_key("anyOf") => {
                    ("anyOf", self.list(key, value, depth)?)
                }
                (key @ ("anyOf" | "oneOf" | "allOf" | "prefixItems"), _) => (key, self.list(key, value, depth)?),
                ("items", Value::Array(_)) => ("prefixItems", self.list(key, value, depth)?),
                ("additionalItems", _) if source["items"].is_array() => ("items", self.node(value, depth + 1)?),
                (key @ ("items" | "additionalProperties"), _) => (key, self.node(value, depth + 1)?),
                (key @ ("properties" | "patternProperties"), _) => (key, self.map(key, value, depth)?),
                ("pattern", Value::String(pattern)) if self.pattern(pattern)?.is_ok() => ("pattern", value.clone()),
                ("format", Value::String(name)) if FORMATS.contains(&name.as_str()) => ("format", value.clone()),
                ("type", Value::Array(names)) if names.len() > 16 => return Err(refusal("its `type` repeats itself")),
                (key @ "required", Value::Array(names)) if names.len() > MAX_WIDTH => {
                    return Err(too_wide(key));
                }
                (
                    key @ ("type" | "const" | "enum" | "required" | "minItems" | "maxItems" | "minProperties"
                    | "maxProperties" | "minLength" | "maxLength" | "minimum" | "maximum" | "exclusiveMinimum"
                    | "exclusiveMaximum" | "multipleOf"),
                    _,
                ) => (key, self.meter.take(footprint(value)).map(|()| value.clone())?),
                ("not", _) if *value == json!({}) || *value == true => return Ok(false.into()),
                ("uniqueItems", Value::Bool(false)) => continue,
                ("propertyNames", _) if *value == json!({"type": "string"}) => continue,
                (key, _) => {
                    match UNENFORCED.into_iter().find(|&known| known == key) {
                        Some(key) if self.schema.strict => {
                            return Err(refusal(format!(
                                "its `{key}` is not supported; remove that, or send strict: false"
                            )));
                        }
                        known => self.unenforced.extend(known),
                    }
                    continue;
                }
            };
            node.insert(key.into(), value);
        }
        Ok(node.into())
    }

    fn reference(&mut self, path: &'a Value, depth: usize) -> Result<Value, Error> {
        let lost = || refusal("a $ref leads nowhere in the schema");
        let path = path.as_str().and_then(|path| path.strip_prefix('#')).ok_or_else(lost)?;
        let index = *self.indices.entry(path).or_insert(self.targets.len());
        if index == self.targets.len() {
            self.meter.take(2 * path.len())?;
            self.targets.push(self.source.pointer(path.trim_end_matches('/')).ok_or_else(lost)?);
        }
        self.deepest = self.deepest.max(depth);
        Ok(format!("#/$defs/{index}").into())
    }

    fn list(&mut self, key: &str, list: &'a Value, depth: usize) -> Result<Value, Error> {
        let items = list.as_array().ok_or_else(|| refusal(format!("its `{key}` must be a list")))?;
        if items.len() > MAX_WIDTH {
            return Err(too_wide(key));
        }
        items.iter().map(|item| self.node(item, depth + 1)).collect()
    }

    fn map(&mut self, key: &str, map: &'a Value, depth: usize) -> Result<Value, Error> {
        let members = map.as_object().ok_or_else(|| refusal(format!("its `{key}` must be an object")))?;
        let has_patterns = key == "patternProperties";
        if members.len() > MAX_WIDTH {
            return Err(too_wide(key));
        }
        if has_patterns && members.len() > MAX_PATTERNS {
            return Err(refusal(format!("its `{key}` has more than {MAX_PATTERNS} members")));
        }
        let members = members.iter().map(|(name, member)| {
            self.meter.take(256 + name.len())?;
            if has_patterns {
                self.pattern(name)?.map_err(refusal)?;
            }
            Ok((name.clone(), self.node(member, depth + 1)?))
        });
        members.collect()
    }

    fn pattern(&mut self, pattern: &str) -> Result<Result<(), String>, Error> {
        if self.schema.pattern_bytes.contains_key(pattern) {
            return Ok(self.meter.take(pattern.len()).map(Ok)?);
        }
        let measured = measure_pattern(pattern, self.meter)?;
        if let Ok(bytes) = measured {
            self.meter.take(bytes)?;
            self.schema.pattern_bytes.insert(pattern.into(), bytes);
        }
        Ok(measured.map(drop))
    }
}

fn too_wide(key: &str) -> Error {
    refusal(format!("its `{key}` has more than {MAX_WIDTH} members"))
}
