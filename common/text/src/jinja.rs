//! A Jinja environment that behaves as the one in which chat templates are written: that of `transformers`.

use crate::shield;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex_automata::meta::Regex;
use serde_json::Value as Json;
use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

/// Instructions in one rendering. A message takes a few hundred, so only a runaway template gets here.
const FUEL: u64 = 50_000_000;

pub(crate) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the default delimiters are valid"));
    environment.set_fuel(Some(FUEL));
    // Debug reports would copy messages into errors.
    environment.set_debug(false);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_filter("trim", trim);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        format_time(format, SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()))
    });
    environment
}

/// transformers has a `generation` block, which marks the assistant's text for training and renders as it stands.
pub(crate) fn without_extensions(source: &str) -> String {
    let tags = Regex::new(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}").expect("the pattern is valid");
    let (mut plain, mut done) = (String::new(), 0);
    for tag in tags.find_iter(source) {
        plain += &source[done..tag.start()];
        plain += &source[tag.range()].replace("generation", "with");
        done = tag.end();
    }
    plain + &source[done..]
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Python also counts the four separator controls as white space.
fn trim(value: &Value, letters: Option<&str>) -> String {
    let strips = |letter: char| match letters {
        Some(letters) => letters.contains(letter),
        None => letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter),
    };
    match value.as_str() {
        Some(text) => text.trim_matches(strips).to_owned(),
        None => value.to_string().trim_matches(strips).to_owned(),
    }
}

/// The options of Python's `json.dumps`.
struct JsonStyle {
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    ascii: bool,
}

fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let [between_items, after_key] = separators
        .and_then(|separators| separators.try_into().ok())
        .unwrap_or_else(|| [if indent.is_some() { "," } else { ", " }.into(), ": ".into()]);
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut out = String::new();
    JsonStyle { indent: indent.map(|indent| indent.min(64)), between_items, after_key, ascii }
        .write(&json, 0, &mut out);
    Ok(out)
}

impl JsonStyle {
    fn write(&self, value: &Json, depth: usize, out: &mut String) {
        match value {
            Json::Array(items) => self.write_items(['[', ']'], items.iter().map(|item| (None, item)), depth, out),
            Json::Object(fields) => {
                self.write_items(['{', '}'], fields.iter().map(|(key, field)| (Some(key.as_str()), field)), depth, out);
            }
            Json::String(text) => self.write_string(text, out),
            Json::Number(number) if number.is_f64() => *out += &python_float(number.as_f64().unwrap_or_default()),
            other => *out += &other.to_string(),
        }
    }

    fn write_items<'a>(
        &self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a str>, &'a Json)>,
        depth: usize,
        out: &mut String,
    ) {
        let line = |depth| self.indent.map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)));
        let count = items.len();
        out.push(open);
        for (index, (key, item)) in items.enumerate() {
            *out += &line(depth + 1);
            if let Some(key) = key {
                self.write_string(key, out);
                *out += &self.after_key;
            }
            self.write(item, depth + 1, out);
            if index + 1 < count { *out += &self.between_items } else { *out += &line(depth) }
        }
        out.push(close);
    }

    fn write_string(&self, text: &str, out: &mut String) {
        let quoted = Json::from(text).to_string();
        if !self.ascii {
            return *out += &quoted;
        }
        for letter in quoted.chars() {
            if letter < '\x7f' || letter == shield::OPEN || letter == shield::CLOSE {
                out.push(letter);
            } else {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            }
        }
    }
}

/// Rust turns to exponents where Python does, but gives them neither a sign nor two digits.
fn python_float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// The `strftime` fields that templates use, in UTC.
fn format_time(format: &str, seconds: u64) -> String {
    const MONTHS: &str = "January February March April May June July August September October November December";
    const WEEKDAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];
    let (mut year, mut month, mut day) = (1970u64, 0, seconds / 86_400);
    let weekday = WEEKDAYS[(day % 7) as usize];
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if day < length {
            break;
        }
        (year, month, day) = (year + u64::from(month == 11), (month + 1) % 12, day - length);
    }
    let month_name = MONTHS.split(' ').nth(month).unwrap_or_default();
    let fields = [
        ("%Y", year.to_string()),
        ("%y", format!("{:02}", year % 100)),
        ("%m", format!("{:02}", month + 1)),
        ("%d", format!("{:02}", day + 1)),
        ("%-d", (day + 1).to_string()),
        ("%B", month_name.into()),
        ("%b", month_name[..3].into()),
        ("%A", weekday.into()),
        ("%a", weekday[..3].into()),
        ("%H", format!("{:02}", seconds / 3600 % 24)),
        ("%M", format!("{:02}", seconds / 60 % 60)),
        ("%S", format!("{:02}", seconds % 60)),
    ];
    fields.iter().fold(format.to_owned(), |text, (field, value)| text.replace(field, value))
}

#[cfg(test)]
mod tests {
    use super::*;
    use minijinja::value::Serde;
    use serde_json::json;

    #[test]
    fn json_is_spelt_as_python_spells_it() {
        let variables = json!({"v": {"z": [1, 2.0, 1e-7, 1e16], "a": "<é>'&\n", "e": {}}});
        let render = |source| environment().render_str(source, Serde(&variables)).unwrap();
        assert_eq!(render("{{ v|tojson }}"), r#"{"z": [1, 2.0, 1e-07, 1e+16], "a": "<é>'&\n", "e": {}}"#);
        assert_eq!(render("{{ v.a|tojson(ensure_ascii=true) }}"), r#""<\u00e9>'&\n""#);
        assert_eq!(render("{{ {'k': [1, []]}|tojson(indent=2) }}"), "{\n  \"k\": [\n    1,\n    []\n  ]\n}");
        assert_eq!(render("{{ {'b': 1, 'a': 2}|tojson(separators=(',', ':'), sort_keys=true) }}"), r#"{"a":2,"b":1}"#);
    }

    #[test]
    fn dates_follow_the_calendar() {
        assert_eq!(format_time("%a %B %d, %Y %H:%M:%S", 1_709_210_096), "Thu February 29, 2024 12:34:56");
    }
}
