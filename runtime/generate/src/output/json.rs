//! Reads a call in JSON, which is held until it is whole, and JSON as models misspell it.
//!
//! ```text
//! {"name": NAME, "arguments": {KEY: VALUE}}
//! ```

use super::scan::{End, Miss, after};
use super::tags::{CALL_END, respelt};
use crate::Tool;
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 100;

/// Rewrites one array or object as strict JSON, a character at a time. It mends trailing commas, Python's literals and
/// quotes, keys without quotes, and raw line breaks or stray backslashes in strings.
#[derive(Default)]
struct Mender {
    json: String,
    /// The brackets that have yet to come.
    owed: Vec<char>,
    quote: Option<char>,
    escaped: bool,
    /// A number, a literal or a bare key that may go on.
    word: String,
    mended: bool,
}

impl Mender {
    /// Whether that was the last character. `None` if it cannot be part of the value.
    fn push(&mut self, letter: char) -> Option<bool> {
        if let Some(quote) = self.quote {
            self.push_quoted(letter, quote);
            return Some(false);
        }
        if !self.owed.is_empty() && (letter.is_ascii_alphanumeric() || "_.+-".contains(letter)) {
            self.word.push(letter);
            return Some(false);
        }
        self.end_word(letter == ':');
        match letter {
            '{' | '[' if self.owed.len() < MAX_DEPTH => self.owed.push(if letter == '{' { '}' } else { ']' }),
            '}' | ']' if self.owed.last() == Some(&letter) => {
                self.close();
                return Some(self.owed.is_empty());
            }
            _ if self.owed.is_empty() => return None,
            '"' | '\'' => (self.quote, self.mended) = (Some(letter), self.mended || letter == '\''),
            ',' | ':' | ' ' | '\t' | '\r' | '\n' => {}
            _ => return None,
        }
        self.json.push(if letter == '\'' { '"' } else { letter });
        Some(false)
    }

    fn push_quoted(&mut self, letter: char, quote: char) {
        if std::mem::take(&mut self.escaped) {
            if "\"\\/bfnrtu".contains(letter) {
                return self.json.extend(['\\', letter]);
            }
            self.mended = true;
            self.json += if letter == '\'' { "" } else { r"\\" };
        } else if letter == '\\' {
            return self.escaped = true;
        } else if letter == quote {
            self.quote = None;
            return self.json.push('"');
        }
        match letter {
            '"' => self.json += "\\\"",
            ..' ' => {
                self.mended = true;
                self.json += &format!("\\u{:04x}", u32::from(letter));
            }
            _ => self.json.push(letter),
        }
    }

    fn end_word(&mut self, is_key: bool) {
        let word = std::mem::take(&mut self.word);
        let strict = match word.as_str() {
            "" => return,
            _ if is_key => &format!("\"{word}\""),
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        self.mended |= strict != word;
        self.json += strict;
    }

    fn close(&mut self) {
        if let Some(length) = self.json.trim_end().strip_suffix(',').map(str::len) {
            self.json.truncate(length);
            self.mended = true;
        }
        self.json.extend(self.owed.pop());
    }
}

/// The array or object that the whole text was meant to be.
pub(super) fn mend(text: &str) -> Option<Value> {
    let mut mender = Mender::default();
    text.trim().chars().try_for_each(|letter| mender.push(letter).map(drop))?;
    serde_json::from_str(&mender.json).ok()
}

/// A call whose opening brace has come.
pub(super) struct JsonCall {
    mender: Mender,
    /// Where in the pending text it begins, and how far that has been read.
    start: usize,
    read: usize,
    /// No tag announced it, so it is a call only if it has a declared name and arguments.
    bare: bool,
    repaired: bool,
}

pub(super) struct Whole {
    pub name: String,
    pub arguments: String,
    /// Of the pending text.
    pub length: usize,
    pub repaired: bool,
}

impl JsonCall {
    pub fn new(start: usize, bare: bool, repaired: bool) -> Self {
        Self { mender: Mender::default(), start, read: start, bare, repaired }
    }

    /// The name, if it comes first and has come, and what follows it.
    pub fn name<'a>(&self, pending: &'a str) -> Result<(&'a str, &'a str), Miss> {
        let name = ["{", "\"name\"", ":", "\""].into_iter().try_fold(&pending[self.start..], after)?;
        name.split_once('"').ok_or(Miss::NotYet)
    }

    pub fn read(&mut self, pending: &str, tools: &[Tool], rules: super::Rules, end: End) -> Result<Whole, Miss> {
        loop {
            let rest = &pending[self.read..];
            let pushed = rest.chars().next().and_then(|letter| Some((letter, self.mender.push(letter)?)));
            if let Some((letter, is_last)) = pushed {
                self.read += letter.len_utf8();
                if is_last {
                    break;
                }
                continue;
            }
            // The closing tag, or the end of the turn, shows that only the last braces are missing.
            if !(rest.is_empty() && end == End::Turn) {
                after(rest, CALL_END)?;
            }
            self.mender.end_word(false);
            let after_value = self.mender.json.trim_end().ends_with('}');
            if self.mender.quote.is_some() || (rest.is_empty() && !(after_value && self.mender.owed.len() == 1)) {
                return Err(Miss::Never);
            }
            (0..self.mender.owed.len()).for_each(|_| self.mender.close());
            self.mender.mended = true;
            break;
        }
        self.interpret(tools, rules).ok_or(Miss::Never)
    }

    fn interpret(&self, tools: &[Tool], rules: super::Rules) -> Option<Whole> {
        let mut call: Map<String, Value> = serde_json::from_str(&self.mender.json).ok()?;
        let mut repaired = self.repaired || self.mender.mended;
        if let Some(Value::Object(function)) = call.get_mut("function").map(Value::take) {
            (call, repaired) = (function, true);
        }
        let written = call.remove("name")?;
        let written = written.as_str()?;
        let names = tools.iter().map(|tool| tool.name.as_str());
        let declared = names.clone().find(|&name| name == written);
        let declared = declared.or_else(|| respelt(written, names).filter(|_| rules.repairs));
        repaired |= declared.is_some_and(|name| name != written);
        let arguments = match ["arguments", "parameters"].into_iter().find_map(|key| call.shift_remove(key)) {
            Some(object @ Value::Object(_)) => object,
            _ if self.bare => return None,
            Some(Value::String(text)) if !text.trim().is_empty() => {
                repaired = true;
                mend(&text).filter(Value::is_object)?
            }
            _ => Map::new().into(),
        };
        let is_allowed = match declared {
            Some(_) => rules.repairs || !repaired,
            None => !repaired && !self.bare && !rules.declared_only,
        };
        let name = declared.unwrap_or(written).into();
        is_allowed.then(|| Whole { name, arguments: arguments.to_string(), length: self.read, repaired })
    }
}
