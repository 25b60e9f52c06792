//! The tags of a call, and what they look like when a model damages one.

use super::scan::{End, Miss, after};

pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const CALL_LIST: &str = "<|tool_call|>";
pub(crate) const FUNCTION: &str = "<function=";
pub(crate) const PARAMETER: &str = "<parameter=";
pub(crate) const PARAMETER_END: &str = "</parameter>";
pub(crate) const FUNCTION_END: &str = "</function>";
pub(crate) const CALL_END: &str = "</tool_call>";

/// A tag with the longest name fits.
const LONGEST_LINE: usize = 300;
const MAX_EDITS: usize = 2;

/// The next line, or as much as comes before another tag, if it begins as a tag does. Then what follows it.
pub(super) fn line(text: &str, end: End) -> Result<(&str, &str), Miss> {
    let text = text.trim_start();
    if !text.starts_with('<') {
        // The bracket may be missing, or be something else.
        let starts = [text, &text[text.ceil_char_boundary(1)..]];
        let stems = [CALL, FUNCTION, PARAMETER, PARAMETER_END, FUNCTION_END, CALL_END].map(|tag| &tag[1..]);
        let any = |test: fn(&str, &str) -> bool| starts.iter().any(|text| stems.iter().any(|stem| test(text, stem)));
        if !any(|text, stem| text.starts_with(stem)) {
            return Err(if any(|text, stem| stem.starts_with(text)) { end.awaited() } else { Miss::Never });
        }
    }
    let stop = text.bytes().take(LONGEST_LINE).skip(1).position(|byte| byte == b'\n' || byte == b'<');
    match stop {
        Some(length) => Ok((text[..=length].trim_end(), &text[length + 1..])),
        None if text.len() >= LONGEST_LINE => Err(Miss::Never),
        None if end == End::Turn => Ok((text.trim_end(), "")),
        None => Err(Miss::NotYet),
    }
}

/// Whether a line is the tag misspelt, cut short, or with something added before its last bracket.
pub(super) fn resembles(line: &str, tag: &str) -> bool {
    let stem = tag.trim_end_matches('>');
    let shortened = line.strip_suffix('>').is_some_and(|start| start.len() > 5 && tag.starts_with(start));
    let extended = line.strip_prefix(stem).is_some_and(|more| more.starts_with(['=', ' ']) && more.ends_with('>'));
    let is_close = line.len().abs_diff(tag.len()) <= 4 * MAX_EDITS && strsim::levenshtein(line, tag) <= MAX_EDITS;
    tag.starts_with(line) || shortened || extended || is_close
}

/// What follows a closing tag, and whether the tag is intact.
pub(super) fn closer<'a>(text: &'a str, tag: &str, end: End) -> Result<(&'a str, bool), Miss> {
    if let Some(rest) = end.decide(after(text, tag))? {
        return Ok((rest, true));
    }
    let (line, rest) = line(text, end)?;
    let opens = line == CALL || line.starts_with(PARAMETER) || line.starts_with(FUNCTION);
    if !opens && resembles(line, tag) { Ok((rest, false)) } else { Err(Miss::Never) }
}

/// The one name that a damaged `<tag=NAME>` holds.
pub(super) fn name_in<'a>(line: &str, tag: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let line = line.trim_end_matches(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let attribute = tag.replace('=', " name=");
    only(names.filter(|name| {
        let Some(head) = line.strip_suffix(name).map(|head| head.trim_end_matches(['"', '\'', ' '])) else {
            return false;
        };
        // What comes after the equals sign belongs to the name, which is then another.
        let is_whole = head.split_once('=').is_none_or(|(_, more)| !more.contains(char::is_alphanumeric));
        is_whole && (head == attribute || strsim::levenshtein(head, tag) <= MAX_EDITS)
    }))
}

/// The one name that differs from this only in case and punctuation, or else only in a namespace.
pub(super) fn respelt<'a>(written: &str, names: impl Iterator<Item = &'a str> + Clone) -> Option<&'a str> {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    letters(written).next()?;
    let mut alike = names.clone().filter(|name| letters(name).eq(letters(written))).peekable();
    if alike.peek().is_some() {
        return only(alike);
    }
    let qualifies = |long: &str, short: &str| long.strip_suffix(short).is_some_and(|space| space.ends_with('.'));
    only(names.filter(|name| qualifies(name, written) || written.strip_prefix("functions.") == Some(name)))
}

pub(super) fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

/// The text before the first of the marks, or all of it once the answer is over.
pub(super) fn until<'a>(text: &'a str, marks: [&str; 2], end: End) -> Result<&'a str, Miss> {
    // The second search need not pass the first's find.
    let first = text.find(marks[0]);
    match text[..first.unwrap_or(text.len())].find(marks[1]).or(first) {
        Some(at) => Ok(&text[..at]),
        None if end == End::Open => Err(Miss::NotYet),
        None => Ok(text),
    }
}

/// What is left of the call in which the text begins.
pub(super) fn rest_of_call(text: &str, end: End) -> Result<&str, Miss> {
    until(text, [CALL_END, "\n<tool_call>"], end)
}

/// The keys of the intact parameter tags.
pub(super) fn keys(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split(PARAMETER).skip(1).filter_map(|rest| Some(rest.split_once('>')?.0))
}

/// How many more values the text closes than it opens. A tag in the middle of a line closes none.
pub(super) fn unopened(text: &str) -> usize {
    let closes =
        |&(at, tag): &(usize, &str)| text[..at].ends_with('\n') || text[at + tag.len()..].starts_with(['\n', '<']);
    text.match_indices(PARAMETER_END).filter(closes).count().saturating_sub(text.matches(PARAMETER).count())
}
