//! Grammars for a tool call, in llguidance's dialect of Lark: one for the tool's name, and one for all that follows it.

use super::cost::Costs;
use super::schema::{Schema, reference, refusal};
use super::{Source, WHITESPACE, literal};
use crate::output::VALUE_END;
use crate::output::tags::{CALL_END, FUNCTION, FUNCTION_END, PARAMETER};
use crate::{Error, MAX_NAME_BYTES};
use serde_json::{Value, json};
use std::collections::HashSet;
use strata_text::{CallForm, Meter};

/// With more parameters than a rule has bits, they must come in the schema's order.
const MAX_UNORDERED: usize = 64;
/// Of a schema once its `allOf`, `anyOf` and references are multiplied out, and the depth of those.
const MAX_ALTERNATIVES: usize = 1024;
const MAX_DEPTH: u32 = 16;
const ANY_TEXT: &str = "/(?s:.*)/";

/// What may follow the opening tag, as far as just past the name.
pub(super) fn heading(form: CallForm, name: &str) -> String {
    let name_in_json = Value::from(name);
    match form {
        CallForm::Tags => format!("\n{FUNCTION}{name}>\n"),
        CallForm::JsonInTags => format!("\n{{\"name\": {name_in_json}, "),
        CallForm::JsonList => format!("[{{\"name\": {name_in_json}, "),
        CallForm::BareJson => format!("{{\"name\": {name_in_json}, "),
    }
}

pub(super) fn body(form: CallForm, schema: &Schema, meter: &dyn Meter) -> Result<Source, Error> {
    let mut writer = Writer { schema, costs: Costs::new(schema), meter, source: Source::default(), rules: 0 };
    let start = match form {
        CallForm::Tags => {
            let objects = writer.alternatives(&schema.root, 0)?;
            let objects = objects.iter().filter(|parts| parts.iter().all(|part| allows(part, |kind| kind == "object")));
            let objects: Vec<_> = objects.map(|parts| writer.parameters(parts)).collect::<Result<_, _>>()?;
            let closing = literal(&format!("{FUNCTION_END}\n{CALL_END}"));
            format!("\"\\n\" {} {closing}", one_of(objects).ok_or_else(|| refusal("it allows no object"))?)
        }
        _ => {
            let (key, closing) = match form {
                CallForm::BareJson => ("parameters", String::new()),
                CallForm::JsonList => ("arguments", r#"("]" | ",")"#.into()),
                _ => ("arguments", literal(&format!("\n{CALL_END}"))),
            };
            let is_object = schema.root["type"] == "object";
            let object = if is_object { &schema.root } else { &json!({"allOf": [schema.root, {"type": "object"}]}) };
            format!(r#"/, ?"{key}": ?/ {} "}}" {closing}"#, writer.json(object, WHITESPACE)?)
        }
    };
    writer.source.add(format!("start: {start}"), meter)?;
    Ok(writer.source)
}

/// Schemas that all apply, each taken without its references and combinations.
type Parts<'a> = Vec<&'a Value>;

struct Writer<'a> {
    schema: &'a Schema,
    costs: Costs<'a>,
    meter: &'a dyn Meter,
    source: Source,
    rules: usize,
}

impl<'a> Writer<'a> {
    /// Returns the new rule's name.
    fn rule(&mut self, attributes: &str, body: &str) -> Result<String, Error> {
        self.rules += 1;
        self.source.add(format!("r{}{attributes}: {body}", self.rules), self.meter)?;
        Ok(format!("r{}", self.rules))
    }

    fn json(&mut self, node: &Value, whitespace: &str) -> Result<String, Error> {
        self.source.grow(self.costs.bytes(node), self.meter)?;
        self.rule("", &format!("%json {}", self.schema.standalone(node, whitespace)))
    }

    fn alternatives(&self, node: &'a Value, depth: u32) -> Result<Vec<Parts<'a>>, Error> {
        if depth > MAX_DEPTH {
            return Err(refusal(format!("one value has combinations more than {MAX_DEPTH} levels deep")));
        }
        let list = |key| node[key].as_array().into_iter().flatten();
        let mut product = if *node == false { Vec::new() } else { vec![vec![node]] };
        for part in list("allOf").chain(reference(node).map(|index| &self.schema.definitions[index])) {
            product = self.multiply(&product, &self.alternatives(part, depth + 1)?)?;
        }
        for key in ["anyOf", "oneOf"].into_iter().filter(|&key| node[key].is_array()) {
            let options: Vec<_> =
                list(key).map(|option| self.alternatives(option, depth + 1)).collect::<Result<_, _>>()?;
            product = self.multiply(&product, &options.concat())?;
        }
        Ok(product)
    }

    fn multiply(&self, left: &[Parts<'a>], right: &[Parts<'a>]) -> Result<Vec<Parts<'a>>, Error> {
        if left.len() * right.len() > MAX_ALTERNATIVES {
            return Err(refusal(format!("one value has more than {MAX_ALTERNATIVES} alternatives")));
        }
        self.meter.take(256 * right.len())?;
        let pairs = left.iter().flat_map(|left| right.iter().map(move |right| [&left[..], right].concat()));
        pairs.map(|parts| Ok(self.meter.take(256 * parts.len()).map(|()| parts)?)).collect()
    }

    /// The parameters of one object, each at most once and in any order.
    fn parameters(&mut self, parts: &[&'a Value]) -> Result<String, Error> {
        let names = |part: &'a Value| part["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let required: HashSet<_> = parts.iter().flat_map(|part| names(part)).collect();
        let listed = parts.iter().filter_map(|part| part["properties"].as_object()).flat_map(|map| map.keys());
        let mut keys: Vec<_> = listed.map(String::as_str).chain(parts.iter().flat_map(|part| names(part))).collect();
        self.meter.take(256 * keys.len() * parts.len())?;
        let mut known = HashSet::new();
        keys.retain(|key| known.insert(*key));

        let mut parameters = Vec::new();
        for &key in &keys {
            let is_spellable = !key.is_empty() && key.len() <= MAX_NAME_BYTES && !key.contains(['<', '>', '\n']);
            let schemas =
                parts.iter().filter_map(|part| part["properties"].get(key).or(part.get("additionalProperties")));
            match self.value(&schemas.collect::<Vec<_>>())?.filter(|_| is_spellable) {
                Some(value) => {
                    let opening = literal(&format!("{PARAMETER}{key}>\n"));
                    parameters.push((self.rule("", &format!("{opening} {value}"))?, required.contains(key)));
                }
                None if required.contains(key) => return Err(refusal("a required parameter can have no value")),
                None => {}
            }
        }
        // A schema that names its parameters and says nothing of others is taken to want no others.
        let others: Vec<_> = parts.iter().filter_map(|part| part.get("additionalProperties")).collect();
        let takes_others = !others.is_empty() || parts.iter().all(|part| part.get("properties").is_none());
        let others = match self.value(&others)?.filter(|_| takes_others) {
            Some(value) => {
                let taken = one_of(keys.iter().map(|key| literal(key)).collect());
                let key =
                    format!("/[A-Za-z0-9_.-]{{1,64}}/{}", taken.map_or(String::new(), |taken| format!(" & ~{taken}")));
                let opening = self.terminal(&format!("{} ({key}) \">\\n\"", literal(PARAMETER)))?;
                format!("({opening} {value})*")
            }
            None => String::new(),
        };
        let named = self.sequence(parameters)?;
        self.rule("", &format!("{named} {others}"))
    }

    fn terminal(&mut self, body: &str) -> Result<String, Error> {
        self.rules += 1;
        self.source.add(format!("T{}: {body}", self.rules), self.meter)?;
        Ok(format!("T{}", self.rules))
    }

    /// Takes each rule, and whether it is required.
    fn sequence(&mut self, mut parameters: Vec<(String, bool)>) -> Result<String, Error> {
        if !(2..=MAX_UNORDERED).contains(&parameters.len()) {
            let items =
                parameters.iter().map(|(rule, required)| format!(" {rule}{}", if *required { "" } else { "?" }));
            return Ok(format!("\"\"{}", items.collect::<String>()));
        }
        // The rule's argument has a bit for each parameter that has come, the required ones lowest.
        parameters.sort_by_key(|(_, required)| !required);
        let (name, required) =
            (format!("r{}", self.rules + 1), parameters.iter().filter(|(_, required)| *required).count());
        let mut body = if required == 0 { "\"\"".into() } else { format!("\"\" %if is_ones([0:{required}])") };
        for (bit, (rule, _)) in parameters.iter().enumerate() {
            body += &format!(" | {rule} {name}::set_bit({bit}) %if bit_clear({bit})");
        }
        Ok(format!("{}::0x0", self.rule("::_", &body)?))
    }

    /// A value that meets all of the schemas, and its closing tag. Strings are raw, and all else is JSON.
    fn value(&mut self, schemas: &[&'a Value]) -> Result<Option<String>, Error> {
        let mut alternatives = vec![Vec::new()];
        for schema in schemas {
            alternatives = self.multiply(&alternatives, &self.alternatives(schema, 0)?)?;
        }
        let takes = |parts: &Parts, test: fn(&str) -> bool| parts.iter().all(|part| allows(part, test));
        let end = literal(VALUE_END);
        let mut options = Vec::new();
        for parts in alternatives.iter().filter(|parts| takes(parts, |kind| kind == "string")) {
            let conditions: Vec<_> = parts.iter().map(|part| self.conditions(part)).collect::<Result<_, _>>()?;
            let conditions = conditions.concat();
            if conditions.is_empty() {
                // Any JSON is such a text too.
                return self.rule("[lazy]", &format!("{ANY_TEXT} {end}")).map(Some);
            }
            let unclosed = format!("~({ANY_TEXT} {} {ANY_TEXT})", literal(VALUE_END.trim_end()));
            options.push(self.terminal(&format!("({} & {unclosed}) {end}", conditions.join(" & ")))?);
        }
        if alternatives.iter().any(|parts| takes(parts, |kind| kind != "string")) {
            let no_string = json!({"type": ["null", "boolean", "number", "array", "object"]});
            let all: Vec<_> = schemas.iter().copied().chain((!options.is_empty()).then_some(&no_string)).collect();
            self.meter.take(all.iter().map(|schema| strata_text::footprint(schema)).sum())?;
            options.push(format!("{} {end}", self.json(&json!({"allOf": all}), " ")?));
        }
        Ok(one_of(options))
    }

    /// Terminals that a raw string must match, all of them.
    fn conditions(&mut self, part: &Value) -> Result<Vec<String>, Error> {
        let mut conditions = Vec::new();
        for values in [part["enum"].as_array().map(Vec::as_slice), part.get("const").map(std::slice::from_ref)] {
            conditions.extend(one_of(values.into_iter().flatten().filter_map(Value::as_str).map(literal).collect()));
        }
        if let Some(pattern) = part["pattern"].as_str().filter(|pattern| !pattern.is_empty()) {
            self.source.grow(self.schema.pattern_bytes[pattern], self.meter)?;
            // A pattern is a search, unless it has anchors.
            let before = if pattern.replace("[^", "").contains('^') { "" } else { ANY_TEXT };
            let after = if pattern.contains('$') { "" } else { ANY_TEXT };
            conditions.push(format!("({before} /{}/ {after})", llguidance::regex_to_lark(pattern, "dw")));
        }
        conditions.extend(part["format"].as_str().map(|name| format!("/{}/", format_pattern(name))));
        let (least, most) = (part["minLength"].as_u64(), part["maxLength"].as_u64().filter(|&most| most < 1 << 31));
        if least.or(most).is_some() {
            conditions.push(format!(
                "/(?s:.{{{},{}}})/",
                least.unwrap_or(0),
                most.map_or(String::new(), |most| most.to_string())
            ));
        }
        self.meter.take(conditions.iter().map(String::len).sum())?;
        Ok(conditions)
    }
}

fn one_of(options: Vec<String>) -> Option<String> {
    (!options.is_empty()).then(|| format!("({})", options.join(" | ")))
}

/// Whether a schema's own keywords allow a value of some type that passes the test.
fn allows(part: &Value, test: impl Fn(&str) -> bool) -> bool {
    let kind_of = |value: &Value| match value {
        Value::String(_) => "string",
        Value::Object(_) => "object",
        _ => "other",
    };
    let by_type = match &part["type"] {
        Value::String(kind) => test(kind),
        Value::Array(kinds) => kinds.iter().filter_map(Value::as_str).any(&test),
        // Without a type, these keywords still show what is meant.
        _ if part.get("properties").is_some() => test("object"),
        _ if part.get("items").is_some() => test("array"),
        _ => true,
    };
    let by_list = part["enum"].as_array().is_none_or(|values| values.iter().any(|value| test(kind_of(value))));
    by_type && by_list && part.get("const").is_none_or(|value| test(kind_of(value)))
}

/// The usual spellings of each format. llguidance has its own, but only for strings in JSON.
fn format_pattern(name: &str) -> String {
    const DATE: &str = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
    const TIME: &str = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
    const LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
    const GROUP: &str = "[0-9a-fA-F]{1,4}";
    const CLOCK: &str = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
    match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => format!("P([0-9]+W|{CLOCK}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({CLOCK})?)"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "email" => format!(r"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{LABEL}(\.{LABEL})+"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let groups =
                |most: u32| if most == 0 { String::new() } else { format!("({GROUP}(:{GROUP}){{0,{}}})?", most - 1) };
            let shortened: String = (0..=7).map(|left| format!("|{}::{}", groups(left), groups(7 - left))).collect();
            format!("{GROUP}(:{GROUP}){{7}}{shortened}")
        }
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        _ => r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+".into(),
    }
}
