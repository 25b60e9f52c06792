//! Small tools for reading text that is still arriving.

use crate::MAX_NAME_BYTES;
use std::ops::Range;

/// Where the first of the tags begins, or may begin once more text has come; the text's length if nowhere.
pub(super) fn undecided_from(text: &str, tags: &[impl AsRef<str>]) -> usize {
    let begins = |rest: &str| tags.iter().map(AsRef::as_ref).any(|tag| rest.starts_with(tag) || tag.starts_with(rest));
    text.char_indices().map(|(at, _)| at).find(|&at| begins(&text[at..])).unwrap_or(text.len())
}

/// Why text does not match.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Miss {
    NotYet,
    Never,
}

/// Whether more text may come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Open,
    /// The model has said all that it meant to.
    Turn,
    /// It had more to say.
    Cut,
}

impl End {
    /// The verdict on text that has run out.
    pub fn awaited(self) -> Miss {
        if self == Self::Turn { Miss::Never } else { Miss::NotYet }
    }

    /// For one of several readings: `None` if it is ruled out, and an error while it still might hold.
    pub fn decide<T>(self, reading: Result<T, Miss>) -> Result<Option<T>, Miss> {
        match reading {
            Err(Miss::NotYet) if self != Self::Turn => Err(Miss::NotYet),
            reading => Ok(reading.ok()),
        }
    }
}

/// What follows the tag, which may come after white space.
pub(super) fn after<'a>(text: &'a str, tag: &str) -> Result<&'a str, Miss> {
    let text = text.trim_start();
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Miss::NotYet } else { Miss::Never })
}

/// The name in `<tag=NAME>`, and what follows.
pub(super) fn named<'a>(text: &'a str, tag: &str) -> Result<(&'a str, &'a str), Miss> {
    let text = after(text, tag)?;
    match text.split_at(text.find(['>', '<', '\n']).unwrap_or(text.len())) {
        (name, _) if name.len() > MAX_NAME_BYTES => Err(Miss::Never),
        (_, "") => Err(Miss::NotYet),
        (name, rest) => rest.strip_prefix('>').filter(|_| !name.is_empty()).map(|rest| (name, rest)).ok_or(Miss::Never),
    }
}

/// Holds back the first bytes of a character until the rest have come.
#[derive(Default)]
pub(super) struct Utf8(Vec<u8>);

impl Utf8 {
    pub fn push(&mut self, bytes: &[u8], out: &mut String) {
        self.0.extend(bytes);
        let tail = self.0.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let complete = self.0.len() - if unfinished { tail.len() } else { 0 };
        *out += &String::from_utf8_lossy(&self.0[..complete]);
        self.0.drain(..complete);
    }

    pub fn finish(&mut self) -> Option<char> {
        (!std::mem::take(&mut self.0).is_empty()).then_some(char::REPLACEMENT_CHARACTER)
    }
}

/// Holds back what may be the start of a stop string.
pub(super) struct Stops {
    strings: Vec<String>,
    /// The stop string itself is shown.
    inclusive: bool,
    held: String,
    /// The parts of what is held that spell control tokens. They may complete a stop string, but are not shown.
    hidden: Vec<Range<usize>>,
}

impl Stops {
    pub fn new(mut strings: Vec<String>, inclusive: bool) -> Self {
        strings.retain(|string| !string.is_empty());
        Self { strings, inclusive, held: String::new(), hidden: Vec::new() }
    }

    pub fn would_stop(&self, text: &str) -> bool {
        self.strings.iter().any(|stop| format!("{}{text}", self.held).contains(stop))
    }

    /// The stop string that is this control token's spelling.
    pub fn naming(&self, token: &str) -> Option<&String> {
        self.strings.iter().find(|stop| stop.trim() == token)
    }

    /// Whether a stop string was written with this control token in mind, and not by chance: `<` or `end` was not.
    pub fn concern(&self, token: &str) -> bool {
        self.strings.iter().any(|stop| stop.contains(token) || (stop.len() > 1 && token.starts_with(stop)))
    }

    /// The text that is safe to show, and the stop string that was completed first, if any.
    pub fn push(&mut self, text: &str, hidden: bool) -> (String, Option<String>) {
        self.hidden.extend(hidden.then(|| self.held.len()..self.held.len() + text.len()));
        self.held += text;
        let first = |stop: &String| {
            self.held.match_indices(stop).map(|(at, _)| at).find(|&at| self.counts(at..at + stop.len()))
        };
        let found = self.strings.iter().filter_map(|stop| first(stop).map(|at| (at + stop.len(), at, stop)));
        match found.min().map(|(end, at, stop)| (if self.inclusive { end } else { at }, stop.clone())) {
            Some((length, stop)) => {
                self.held.truncate(length);
                (self.release(), Some(stop))
            }
            None => (self.take(undecided_from(&self.held, &self.strings)), None),
        }
    }

    /// A match that meets a control token must hold all of it, or be its beginning.
    fn counts(&self, found: Range<usize>) -> bool {
        let mut met = self.hidden.iter().filter(|token| token.start < found.end && found.start < token.end);
        met.all(|token| {
            (found.start <= token.start && token.end <= found.end) || (found.start == token.start && found.len() > 1)
        })
    }

    pub fn release(&mut self) -> String {
        self.take(self.held.len())
    }

    fn take(&mut self, length: usize) -> String {
        let is_shown = |(at, _): &(usize, char)| !self.hidden.iter().any(|range| range.contains(at));
        let shown = self.held[..length].char_indices().filter(is_shown).map(|(_, letter)| letter).collect();
        self.held.drain(..length);
        self.hidden.retain_mut(|range| {
            *range = range.start.saturating_sub(length)..range.end.saturating_sub(length);
            range.end > 0
        });
        shown
    }
}
