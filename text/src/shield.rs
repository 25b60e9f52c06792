//! Keeps special-token text in messages from being taken for the template's own.
//!
//! Before rendering, the first character of each such text becomes its number between two Unicode noncharacters.
//! It is put back once the template's special tokens have been found.

use aho_corasick::AhoCorasick;
use serde_json::Value;
use std::borrow::Cow;
use std::fmt::Write;

pub(crate) const OPEN: char = '\u{fdd0}';
pub(crate) const CLOSE: char = '\u{fdd1}';

pub(crate) fn shield_value(specials: &AhoCorasick, value: &mut Value) {
    match value {
        Value::String(text) => shield(specials, text),
        Value::Array(items) => items.iter_mut().for_each(|item| shield_value(specials, item)),
        Value::Object(fields) => {
            for (mut key, mut field) in std::mem::take(fields) {
                shield(specials, &mut key);
                shield_value(specials, &mut field);
                fields.insert(key, field);
            }
        }
        _ => {}
    }
}

fn shield(specials: &AhoCorasick, text: &mut String) {
    if text.contains(OPEN) {
        *text = text.replace(OPEN, &format!("{OPEN}{}{CLOSE}", u32::from(OPEN)));
    }
    let mut shielded = String::new();
    let mut rest = text.as_str();
    while let Some(found) = specials.find(rest) {
        let mut from_match = rest[found.start()..].chars();
        let first = from_match.next().map_or(0, u32::from);
        let _ = write!(shielded, "{}{OPEN}{first}{CLOSE}", &rest[..found.start()]);
        rest = from_match.as_str();
    }
    if !shielded.is_empty() {
        *text = shielded + rest;
    }
}

pub(crate) fn unshield(text: &str) -> Cow<'_, str> {
    if !text.contains(OPEN) {
        return text.into();
    }
    let mut parts = text.split(OPEN);
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (number, rest) = part.split_once(CLOSE).unwrap_or(("", part));
        plain.extend(number.parse().ok().and_then(char::from_u32));
        plain += rest;
    }
    plain.into()
}
