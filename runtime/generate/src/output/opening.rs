//! Decides whether text begins a call, and what is only left over from the last one.

use super::Rules;
use super::json::JsonCall;
use super::scan::{End, Miss, after, named};
use super::tags::{self, CALL, CALL_END, CALL_LIST, FUNCTION, FUNCTION_END, PARAMETER};
use super::values::Signature;
use crate::Tool;
use strata_text::CallForm;

/// Where in the answer the text is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// Within a line, or in a fenced block of code, where only an intact opening tag counts.
    Prose,
    LineStart,
    /// At the start of a line of reasoning, where a call must be intact and name a declared tool.
    Reasoning,
    AfterCall {
        was_json: bool,
    },
}

pub(super) enum Opening {
    /// `length` bytes of it have been read.
    Tagged {
        name: String,
        length: usize,
        repaired: bool,
    },
    Json(JsonCall),
    /// So many bytes of markup that belong to the last call.
    Trailer {
        length: usize,
        repaired: bool,
    },
}

/// `text` does not begin with white space.
pub(super) fn opening(text: &str, tools: &[Tool], rules: Rules, place: Place, end: End) -> Result<Opening, Miss> {
    let rules = match place {
        Place::Reasoning => Rules { repairs: false, declared_only: true, ..rules },
        _ => rules,
    };
    let reader = Reader { text, tools, rules, end };
    if let Place::AfterCall { was_json } = place
        && let Some(trailer) = end.decide(reader.trailer(was_json))?
    {
        return Ok(trailer);
    }
    for opener in [CALL, CALL_LIST] {
        if let Some(body) = end.decide(after(text, opener))? {
            return reader.wrapped(body, place);
        }
    }
    if matches!(place, Place::LineStart | Place::AfterCall { .. }) { reader.unwrapped(place) } else { Err(Miss::Never) }
}

struct Reader<'a> {
    text: &'a str,
    tools: &'a [Tool],
    rules: Rules,
    end: End,
}

impl<'a> Reader<'a> {
    fn names(&self) -> impl Iterator<Item = &'a str> + Clone {
        self.tools.iter().map(|tool| tool.name.as_str())
    }

    fn declared(&self, written: &str) -> Option<&'a str> {
        let exact = self.names().find(|&name| name == written);
        exact.or_else(|| tags::respelt(written, self.names()).filter(|_| self.rules.repairs))
    }

    fn tagged(&self, name: &str, rest: &str, repaired: bool) -> Result<Opening, Miss> {
        Ok(Opening::Tagged { name: name.into(), length: self.text.len() - rest.len(), repaired })
    }

    fn json(&self, rest: &str, bare: bool, repaired: bool) -> Result<Opening, Miss> {
        Ok(Opening::Json(JsonCall::new(self.text.len() - rest.trim_start().len(), bare, repaired)))
    }

    fn trailer(&self, was_json: bool) -> Result<Opening, Miss> {
        let skip = |rest: &str, repaired| Ok(Opening::Trailer { length: self.text.len() - rest.len(), repaired });
        if let Some(rest) = self.text.strip_prefix([']', ',', ';']).filter(|_| was_json) {
            return skip(rest, false);
        }
        if let Some(rest) = self.end.decide(after(self.text, CALL_END))? {
            // A call in tags has had its closing tag, so this is a second.
            return skip(rest, self.rules.repairs && !was_json);
        }
        if !self.rules.repairs {
            return Err(Miss::Never);
        }
        // A tag that opens nothing is a closing tag with a fault.
        let (line, rest) = tags::line(self.text, self.end)?;
        let is_last = rest.trim_start().is_empty() && self.end == End::Turn;
        let opens = !is_last && !line.starts_with("</") && self.end.decide(after(rest, CALL))?.is_none();
        if !opens && [CALL_END, FUNCTION_END].iter().any(|tag| tags::resembles(line, tag)) {
            return skip(rest, true);
        }
        Err(Miss::Never)
    }

    /// After an intact opening tag.
    fn wrapped(&self, mut body: &str, place: Place) -> Result<Opening, Miss> {
        let (Rules { repairs, declared_only, .. }, end) = (self.rules, self.end);
        let doubled = if repairs { end.decide(after(body, CALL))? } else { None };
        body = doubled.unwrap_or(body);
        if let Some((written, rest)) = end.decide(named(body, FUNCTION))? {
            return match self.declared(written) {
                Some(name) => self.tagged(name, rest, doubled.is_some() || name != written),
                None if declared_only || doubled.is_some() => Err(Miss::Never),
                None => self.tagged(written, rest, false),
            };
        }
        let first = end.decide(after(body, "["))?.unwrap_or(body);
        if place != Place::Reasoning && end.decide(after(first, "{"))?.is_some() {
            return self.json(first, false, doubled.is_some());
        }
        if !repairs {
            return Err(Miss::Never);
        }
        let (line, rest) = tags::line(body, end)?;
        let name = tags::name_in(line, FUNCTION, self.names());
        if let Some(name) = name.or_else(|| tags::name_in(line, PARAMETER, self.names()))
            && end.decide(self.structure(rest))?.is_some()
        {
            return self.tagged(name, rest, true);
        }
        // The name is lost, but the keys may fit only one tool.
        let is_stump = line.starts_with(FUNCTION) || tags::resembles(line, "<function=>");
        let body = if is_stump { rest } else { body };
        named(body, PARAMETER)?;
        let keys: Vec<_> = tags::keys(tags::rest_of_call(body, end)?).collect();
        let fitting = self.tools.iter().filter(|tool| Signature::of(&tool.parameters).fits(&keys));
        self.tagged(&tags::only(fitting).filter(|tool| !tool.strict).ok_or(Miss::Never)?.name, body, true)
    }

    /// Whether what follows a name goes on as a call does.
    fn structure(&self, rest: &str) -> Result<(), Miss> {
        match self.end.decide(after(rest, PARAMETER))? {
            Some(_) => Ok(()),
            None => after(rest, FUNCTION_END).map(drop),
        }
    }

    /// The opening tag is damaged or missing, or this model writes none.
    fn unwrapped(&self, place: Place) -> Result<Opening, Miss> {
        let (Rules { repairs, form, .. }, end) = (self.rules, self.end);
        let is_native = form == CallForm::BareJson || place == Place::AfterCall { was_json: true };
        let mut body = self.text;
        if repairs
            && let Some((line, rest)) = end.decide(tags::line(body, end))?
            && tags::resembles(line, CALL)
        {
            body = rest;
        }
        let has_stump = body.len() < self.text.len();
        if is_native || (repairs && (has_stump || form != CallForm::Tags)) {
            let list = if form == CallForm::JsonList { end.decide(after(body, "["))? } else { None };
            let first = list.unwrap_or(body);
            if let Some(members) = end.decide(after(first, "{"))? {
                // Other JSON is prose, and must not be held back.
                for key in ["\"name\"", "'name'", "\"type\"", "\"arguments\"", "\"parameters\""] {
                    if end.decide(after(members, key))?.is_some() {
                        return self.json(first, true, has_stump || !is_native);
                    }
                }
            }
        }
        if !repairs {
            return Err(Miss::Never);
        }
        let (written, rest) = named(body, FUNCTION)?;
        let name = self.declared(written).ok_or(Miss::Never)?;
        self.structure(rest)?;
        self.tagged(name, rest, true)
    }
}
