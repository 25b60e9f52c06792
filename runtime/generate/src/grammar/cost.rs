//! Bounds the memory, and with it the time, that llguidance will spend on a schema, before it is given any.
//!
//! It compiles each definition once, but meets `allOf`, and keywords beside a `$ref` or an `anyOf`, by copying one side
//! into each alternative of the other. So a schema of a kilobyte can grow to gigabytes.

use super::schema::{Schema, reference};
use serde_json::Value;

const NODE_BYTES: f64 = 2048.0;
const LITERAL_BYTES: f64 = 1024.0;
const BYTES_PER_LETTER: f64 = 128.0;
/// Such as `uri` and `ipv6`.
const FORMAT_BYTES: f64 = 65_536.0;
/// llguidance gives up on meeting two recursive definitions after about this many rounds.
const RECURSIONS: f64 = 32.0;

/// In floats, which cannot overflow.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: f64,
    nodes: f64,
    /// The most copies that it makes of any part of a schema that it meets.
    alternatives: f64,
    /// The bytes of its parts that apply to every unnamed property or item, and so meet each named one.
    wildcards: f64,
    recursive: bool,
}

const LEAF: Size = Size { bytes: NODE_BYTES, nodes: 1.0, alternatives: 1.0, wildcards: 0.0, recursive: false };

impl Size {
    /// With another part of the same object or array.
    fn beside(self, other: Self) -> Self {
        Self { alternatives: self.alternatives.max(other.alternatives), ..self.or(other) }
    }

    fn or(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            nodes: self.nodes + other.nodes,
            alternatives: self.alternatives + other.alternatives,
            wildcards: self.wildcards + other.wildcards,
            recursive: self.recursive || other.recursive,
        }
    }

    fn and(self, other: Self) -> Self {
        let copies = |part: fn(&Self) -> f64| part(&self) * other.alternatives + part(&other) * self.alternatives;
        let rounds = if self.recursive && other.recursive { RECURSIONS } else { 1.0 };
        Self {
            bytes: rounds * (copies(|size| size.bytes) + self.wildcards * other.nodes + other.wildcards * self.nodes),
            nodes: copies(|size| size.nodes),
            alternatives: self.alternatives * other.alternatives,
            wildcards: copies(|size| size.wildcards),
            recursive: self.recursive || other.recursive,
        }
    }
}

pub(super) struct Costs<'a> {
    schema: &'a Schema,
    /// Of each definition, with its own references written out.
    expanded: Vec<Option<Size>>,
}

impl<'a> Costs<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self { schema, expanded: vec![None; schema.definitions.len()] }
    }

    /// For a node and the definitions that it needs.
    pub fn bytes(&mut self, node: &Value) -> usize {
        let definitions = self.schema.reachable(node).into_iter().map(|index| &self.schema.definitions[index]);
        let bytes: f64 = definitions.chain([node]).map(|node| self.size(node, false).bytes).sum();
        if bytes.is_finite() { bytes as usize } else { usize::MAX }
    }

    fn size(&mut self, node: &Value, expand: bool) -> Size {
        let Some(fields) = node.as_object() else { return LEAF };
        let is_applicator = |key: &str| ["$ref", "const", "enum", "anyOf", "oneOf", "allOf"].contains(&key);
        let has_own = fields.keys().any(|key| !is_applicator(key));
        let all = node["allOf"].as_array().map_or(&[][..], Vec::as_slice);
        let others = fields.keys().filter(|key| is_applicator(key) && *key != "allOf").count();
        let expand = expand || usize::from(has_own) + others + all.len() > 1;

        let mut factors: Vec<_> = all.iter().map(|part| self.size(part, expand)).collect();
        factors.extend(has_own.then(|| self.own(node, expand)));
        factors.extend(reference(node).map(|index| if expand { self.definition(index) } else { LEAF }));
        factors.extend(node.get("const").map(literal));
        factors.extend(node["enum"].as_array().and_then(|values| values.iter().map(literal).reduce(Size::or)));
        for key in ["anyOf", "oneOf"] {
            let options = node[key].as_array().into_iter().flatten();
            let sum = options.map(|option| self.size(option, expand)).reduce(Size::or);
            // Each pair of a oneOf's alternatives is compared.
            let pairs = |sum: &Size| if key == "oneOf" { sum.alternatives * sum.nodes } else { 0.0 };
            factors.extend(sum.map(|sum| Size { bytes: sum.bytes + 16.0 * pairs(&sum), ..sum }));
        }
        factors.into_iter().reduce(Size::and).unwrap_or(LEAF)
    }

    fn definition(&mut self, index: usize) -> Size {
        if let Some(size) = self.expanded[index] {
            return size;
        }
        self.expanded[index] = Some(Size { recursive: true, ..LEAF });
        let size = self.size(&self.schema.definitions[index], true);
        *self.expanded[index].insert(size)
    }

    /// The keywords that describe one string, number, array or object.
    fn own(&mut self, node: &Value, expand: bool) -> Size {
        let list = |key| node[key].as_array().into_iter().flatten();
        let members = |key| node[key].as_object().into_iter().flatten();
        let names =
            members("properties").map(|(name, _)| name.as_str()).chain(list("required").filter_map(Value::as_str));
        let (count, letters) =
            names.fold((0.0, 0.0), |(count, letters), name| (count + 1.0, letters + name.len() as f64));
        let mut size = Size { bytes: NODE_BYTES + count * LITERAL_BYTES + letters * BYTES_PER_LETTER, ..LEAF };
        size.nodes += count;
        for part in members("properties").map(|(_, part)| part).chain(list("prefixItems")) {
            size = size.beside(self.size(part, expand));
        }
        let unlisted =
            list("required").filter(|name| name.as_str().is_none_or(|name| node["properties"].get(name).is_none()));
        let copies = 1.0 + unlisted.count() as f64;
        let wildcards = ["items", "additionalProperties"].into_iter().filter_map(|key| node.get(key));
        for part in wildcards.chain(members("patternProperties").map(|(_, part)| part)).filter(|part| part.is_object())
        {
            let part = self.size(part, expand);
            size = size.beside(Size { bytes: copies * part.bytes, wildcards: part.wildcards + part.bytes, ..part });
        }
        let patterns =
            members("patternProperties").map(|(pattern, _)| pattern.as_str()).chain(node["pattern"].as_str());
        size.bytes += patterns.map(|pattern| self.schema.pattern_bytes[pattern] as f64).sum::<f64>();
        size.bytes += node.get("format").map_or(0.0, |_| FORMAT_BYTES);
        size.bytes += ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
            .map(|key| range(&node[key]))
            .iter()
            .sum::<f64>();
        if node.get("minProperties").or(node.get("maxProperties")).is_some() {
            size.bytes += count * count * LITERAL_BYTES;
        }
        // A type that is listed twice is compiled twice.
        let types: Vec<_> = list("type").collect();
        let repeats = types.iter().map(|name| types.iter().filter(|other| *other == name).count()).max().unwrap_or(1);
        (1..repeats).fold(size, |sum, _| sum.or(size))
    }
}

fn literal(value: &Value) -> Size {
    let text = |text: &str| Size { bytes: LITERAL_BYTES + BYTES_PER_LETTER * text.len() as f64, ..LEAF };
    match value {
        Value::String(string) => text(string),
        Value::Array(items) => items.iter().map(literal).fold(LEAF, Size::beside),
        Value::Object(members) => {
            let size = members.iter().map(|(key, member)| text(key).beside(literal(member))).fold(LEAF, Size::beside);
            Size { bytes: size.bytes + 16.0 * (members.len() as f64).powi(2), ..size }
        }
        _ => Size { bytes: LITERAL_BYTES + range(value), ..LEAF },
    }
}

/// The pattern for a bound has an alternative for each of its digits.
fn range(bound: &Value) -> f64 {
    let digits = bound.as_f64().map_or(0, |number| number.to_string().len());
    BYTES_PER_LETTER * (digits * digits) as f64
}
