//! Keeps special-token text in messages from being taken for the template's own.
//!
//! Before rendering, the first character of each such text becomes its number between two Unicode noncharacters.
//! It is put back once the template's special tokens have been found. So is that of text which is only part of a
//! token, at either end of a string, where the template could supply the rest.

use crate::{Error, Meter, Stopped};
use aho_corasick::AhoCorasick;
use serde_json::Value;
use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt::Write;

pub(crate) const OPEN: char = '\u{fdd0}';
pub(crate) const CLOSE: char = '\u{fdd1}';

/// Copies of a string that may exist at once on the way to its tokens: the template's own, trimmed and joined.
const COPIES: usize = 5;
/// The same for a value, and for each level of the indentation that it may get.
const VALUE_BYTES: usize = 600;
const INDENT_BYTES: usize = 40;
/// The most that shielding adds to a character.
const SHIELD_BYTES: usize = 13;
/// No one completes a longer token by chance, and every string is tried against every length.
const LONGEST_PART: usize = 64;

type Parts = HashSet<String, foldhash::fast::RandomState>;

pub(crate) struct Shield {
    pub specials: AhoCorasick,
    /// The beginnings and the endings of special tokens, which the text beside a string could complete.
    beginnings: Parts,
    endings: Parts,
    /// All of the tokens, one to a line.
    spellings: String,
}

/// Templates compare such strings with their own, so they cannot be changed.
fn is_word(text: &str) -> bool {
    text.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
}

impl Shield {
    pub fn new(tokens: &[&str]) -> Result<Self, Error> {
        let specials = AhoCorasick::builder()
            .match_kind(aho_corasick::MatchKind::LeftmostLongest)
            .build(tokens)
            .map_err(|error| Error::Vocabulary(format!("its special tokens cannot be searched for: {error}")))?;
        let (mut beginnings, mut endings) = (Parts::default(), Parts::default());
        for token in tokens.iter().filter(|token| token.len() <= LONGEST_PART) {
            for (beginning, ending) in token.char_indices().skip(1).map(|(at, _)| token.split_at(at)) {
                beginnings.extend((!is_word(beginning.trim())).then(|| beginning.to_owned()));
                endings.extend((!is_word(ending.trim())).then(|| ending.to_owned()));
            }
        }
        Ok(Self { specials, beginnings, endings, spellings: tokens.join("\n") })
    }

    /// Also takes from the meter what rendering the value will need.
    pub fn value(&self, value: &mut Value, meter: &dyn Meter) -> Result<(), Stopped> {
        self.walk(value, 0, false, meter)
    }

    fn walk(&self, value: &mut Value, depth: usize, named: bool, meter: &dyn Meter) -> Result<(), Stopped> {
        meter.take(VALUE_BYTES + depth * INDENT_BYTES)?;
        match value {
            Value::String(text) => self.text(text, named, meter)?,
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.walk(item, depth + 1, named, meter))?,
            Value::Object(fields) => {
                for (mut key, mut field) in std::mem::take(fields) {
                    self.walk(&mut field, depth + 1, named || key == "name" || key == "arguments", meter)?;
                    self.text(&mut key, named, meter)?;
                    fields.insert(key, field);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// `named` is for a name that the client chose, which a template may put between brackets.
    pub fn text(&self, text: &mut String, named: bool, meter: &dyn Meter) -> Result<(), Stopped> {
        meter.take(COPIES * text.len())?;
        let mut marks = Vec::new();
        let mut mark = |at| meter.take(size_of::<usize>() + (COPIES + 1) * SHIELD_BYTES).map(|()| marks.push(at));
        text.match_indices(OPEN).try_for_each(|(at, _)| mark(at))?;
        let mut from = 0;
        while let Some(found) = self.specials.find(&text[from..]) {
            mark(from + found.start())?;
            from = text.ceil_char_boundary(from + found.start() + 1);
        }
        // Templates may trim a string before they put their own text beside it.
        let blank = |letter: char| letter.is_whitespace() || letter.is_control();
        let (start, end) = (text.len() - text.trim_start_matches(blank).len(), text.trim_end_matches(blank).len());
        if let Some(core) = text.get(start..end).filter(|core| !core.is_empty()) {
            let lengths = || 1..=core.len().min(LONGEST_PART);
            let ends_one = lengths().any(|length| core.get(..length).is_some_and(|part| self.endings.contains(part)));
            let within_one = core.len() <= LONGEST_PART && (named || !is_word(core)) && self.spellings.contains(core);
            if ends_one || within_one {
                mark(start)?;
            }
            let begins_one = |&at: &usize| text.get(at..end).is_some_and(|part| self.beginnings.contains(part));
            lengths().map(|length| end - length).filter(begins_one).try_for_each(mark)?;
        }
        if marks.is_empty() {
            return Ok(());
        }
        marks.sort_unstable();
        marks.dedup();
        let (mut shielded, mut from) = (String::new(), 0);
        for at in marks {
            let first = text[at..].chars().next().map_or(0, u32::from);
            let _ = write!(shielded, "{}{OPEN}{first}{CLOSE}", &text[from..at]);
            from = text.ceil_char_boundary(at + 1);
        }
        *text = shielded + &text[from..];
        Ok(())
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
