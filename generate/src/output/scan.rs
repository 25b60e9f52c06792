//! Small tools for reading text that is still arriving.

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

/// What follows the tag, which may come after white space.
pub(super) fn after<'a>(text: &'a str, tag: &str) -> Result<&'a str, Miss> {
    let text = text.trim_start();
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Miss::NotYet } else { Miss::Never })
}

/// The name in `<tag=NAME>`, and what follows.
pub(super) fn named<'a>(text: &'a str, tag: &str) -> Result<(&'a str, &'a str), Miss> {
    const LONGEST_NAME: usize = 256;
    let text = after(text, tag)?;
    match text.split_at(text.find(['>', '<', '\n']).unwrap_or(text.len())) {
        (name, _) if name.len() > LONGEST_NAME => Err(Miss::Never),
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
    held: String,
}

impl Stops {
    pub fn new(mut strings: Vec<String>) -> Self {
        strings.retain(|string| !string.is_empty());
        Self { strings, held: String::new() }
    }

    pub fn would_stop(&self, text: &str) -> bool {
        self.strings.iter().any(|stop| format!("{}{text}", self.held).contains(stop))
    }

    /// The text that is safe to show, and the stop string that was completed first, if any.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.held += text;
        let found = self.strings.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at, stop)));
        match found.min() {
            Some((_, at, stop)) => (std::mem::take(&mut self.held)[..at].into(), Some(stop.clone())),
            None => (self.held.drain(..undecided_from(&self.held, &self.strings)).collect(), None),
        }
    }

    pub fn release(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
