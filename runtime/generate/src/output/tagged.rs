//! Reads a call in Qwen's tags, and streams it as it comes.
//!
//! ```text
//! <tool_call>
//! <function=NAME>
//! <parameter=KEY>
//! VALUE
//! </parameter>
//! </function>
//! </tool_call>
//! ```
//!
//! Values are not escaped, so a tag may be structure or text. The intact reading comes first. Where a damaged one is
//! possible, the text is held until the rest of the call has settled it, so nothing that was sent is taken back.

use super::Emit;
use super::scan::{End, Miss, after, named, undecided_from};
use super::tags::{self, CALL, CALL_END, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END};
use super::values::{Signature, Types};
use crate::{Event, Tool};
use serde_json::Value;

/// How a grammar ends a value.
pub(crate) const VALUE_END: &str = "\n</parameter>\n";

/// A call from just after its name.
pub(super) struct TaggedCall {
    schema: Value,
    signature: Signature,
    repairs: bool,
    /// A grammar holds the model to the form, so there is nothing to weigh.
    constrained: bool,
    pub repaired: bool,
    seen: Vec<String>,
    /// Whether the JSON object has been opened.
    written: bool,
    argument: Option<Argument>,
}

struct Argument {
    /// `None` for a value that belongs to no parameter, and is dropped.
    key: Option<String>,
    types: Types,
    /// What has not been passed on.
    text: String,
    /// Whether the line break after the tag is still to come.
    framed: bool,
    is_empty: bool,
    /// Whether the value is a string whose opening quote has been passed on.
    streaming: bool,
    /// Parameter tags that the value has opened and not closed.
    open_tags: u32,
    mentions_a_call: bool,
}

impl Argument {
    /// The value is about calls, so the tags in it are its own.
    fn quotes(&self) -> bool {
        self.open_tags > 0 || self.mentions_a_call
    }

    fn push(&mut self, text: &str) {
        self.text += text;
        self.is_empty &= text.is_empty();
    }

    /// Takes note of a tag that stays in the value.
    fn note(&mut self, text: &str, end: End) -> Result<(), Miss> {
        let is = |tag| end.decide(after(text, tag)).map(|rest| rest.is_some());
        let (opens, closes, calls) = (is("<parameter")?, is(PARAMETER_END)?, is(FUNCTION)? || is(CALL)?);
        self.open_tags = (self.open_tags + u32::from(opens)).saturating_sub(closes.into());
        self.mentions_a_call |= calls;
        Ok(())
    }
}

enum Next {
    Parameter(Option<String>),
    End,
}

/// The structure that comes next, what follows it, and whether it was damaged.
type Step<'a> = Result<(Next, &'a str, bool), Miss>;

impl TaggedCall {
    /// Only the call of a declared tool is repaired.
    pub fn new(tool: Option<&Tool>, repairs: bool, repaired: bool) -> Self {
        let schema = tool.map_or(Value::Null, |tool| tool.parameters.clone());
        Self {
            signature: Signature::of(&schema),
            schema,
            repairs: repairs && tool.is_some(),
            constrained: false,
            repaired,
            seen: Vec::new(),
            written: false,
            argument: None,
        }
    }

    pub fn constrain(&mut self) {
        (self.constrained, self.repairs) = (true, false);
    }

    /// Consumes what it can of the pending text, and says whether the call is complete.
    pub fn read(&mut self, pending: &mut String, end: End, emit: Emit) -> bool {
        let mut json = String::new();
        let mut text = pending.as_str();
        let complete = loop {
            let mut argument = self.argument.take();
            let step = match &mut argument {
                Some(argument) => self.read_value(argument, &mut text, end),
                None => self.first_step(text, end),
            };
            if let Some(argument) = &mut argument {
                self.write(argument, step.is_ok(), &mut json);
            }
            let (next, rest, repaired) = match step {
                Ok(step) => step,
                Err(Miss::Never) if argument.is_none() && !text.is_empty() => {
                    self.repaired |= self.repairs;
                    text = &text[text.ceil_char_boundary(1)..];
                    continue;
                }
                Err(_) => {
                    self.argument = argument;
                    break false;
                }
            };
            (text, self.repaired) = (rest, self.repaired || repaired);
            let Next::Parameter(key) = next else {
                json += if self.written { "}" } else { "{}" };
                break true;
            };
            self.seen.extend(key.clone());
            self.argument = Some(Argument {
                types: Types::of(&self.schema, key.as_deref().unwrap_or_default()),
                key,
                text: String::new(),
                framed: true,
                is_empty: true,
                streaming: false,
                open_tags: 0,
                mentions_a_call: false,
            });
        };
        pending.drain(..pending.len() - text.len());
        if !json.is_empty() {
            emit(Event::CallArguments(json));
        }
        complete
    }

    fn is_new(&self, key: &str) -> bool {
        !self.seen.iter().any(|seen| seen == key)
    }

    /// The declared keys that have not come yet.
    fn unseen(&self) -> impl Iterator<Item = &str> + Clone {
        self.signature.keys.iter().map(String::as_str).filter(|key| self.is_new(key))
    }

    /// The intact structure that may follow a name or a value.
    fn intact<'a>(&self, text: &'a str, end: End) -> Step<'a> {
        if let Some((written, rest)) = end.decide(named(text, PARAMETER))?.filter(|(key, _)| self.is_new(key)) {
            let is_unknown = self.repairs && !self.unseen().any(|key| key == written);
            let key = is_unknown.then(|| tags::respelt(written, self.unseen())).flatten().unwrap_or(written);
            return Ok((Next::Parameter(Some(key.into())), rest, key != written));
        }
        match after(after(text, FUNCTION_END)?, CALL_END) {
            Err(Miss::NotYet) if end != End::Open => Ok((Next::End, "", self.repairs && end == End::Turn)),
            closed => closed.map(|rest| (Next::End, rest, false)),
        }
    }

    fn first_step<'a>(&self, text: &'a str, end: End) -> Step<'a> {
        match end.decide(self.intact(text, end))? {
            Some(step) => return Ok(step),
            None if !self.repairs => return Err(Miss::Never),
            None => {}
        }
        // Before any value, one intact closing tag is enough.
        if let Some(step) = end.decide(Self::damaged_end(text, (1, 0), false, end))? {
            return Ok(step);
        }
        if let Some(step) = end.decide(self.damaged_parameter(text, end))? {
            return Ok(step);
        }
        let rest = tags::rest_of_call(text, end)?;
        let first = rest.split(PARAMETER).next().unwrap_or_default();
        match first.contains(PARAMETER_END) {
            true => Ok((Next::Parameter(self.lost_key(rest, true)), text, true)),
            false => Err(Miss::Never),
        }
    }

    /// Moves text into the value until structure follows.
    fn read_value<'a>(&mut self, argument: &mut Argument, text: &mut &'a str, end: End) -> Step<'a> {
        if argument.framed && !text.is_empty() {
            *text = text.strip_prefix('\n').unwrap_or(text);
            argument.framed = false;
        }
        if self.constrained {
            let (value, rest) = text.split_at(undecided_from(text, &[VALUE_END]));
            argument.push(value);
            *text = rest;
            return self.intact(rest.strip_prefix(VALUE_END).ok_or(Miss::NotYet)?, end);
        }
        loop {
            if !argument.is_empty {
                let (value, rest) = text.split_at(text.find(['\n', '<']).unwrap_or(text.len()));
                argument.push(value);
                *text = rest;
            }
            let tag = text.strip_prefix('\n').unwrap_or(text);
            if text.is_empty() || (tag.is_empty() && end == End::Open) {
                return Err(Miss::NotYet);
            }
            if argument.is_empty
                && let Some(rest) = end.decide(self.doubled(argument, tag, end))?
            {
                (*text, self.repaired) = (rest.strip_prefix('\n').unwrap_or(rest), true);
                continue;
            }
            // Even an empty value has a line of its own, so a tag after that is not the value's first line.
            argument.is_empty &= tag.len() == text.len();
            let own_line = argument.is_empty || tag.len() < text.len();
            if !tag.starts_with(char::is_whitespace)
                && let Some(step) = end.decide(self.value_end(argument, tag, own_line, end))?
            {
                return Ok(step);
            }
            if text.starts_with('<') {
                argument.note(text, end)?;
            }
            let (letter, rest) = text.split_at(text.ceil_char_boundary(1));
            argument.push(letter);
            *text = rest;
        }
    }

    /// What follows a second copy of the tag that opened the value.
    fn doubled<'a>(&self, argument: &Argument, text: &'a str, end: End) -> Result<&'a str, Miss> {
        if !self.repairs || !text.starts_with('<') {
            return Err(Miss::Never);
        }
        let (key, rest) = named(text, PARAMETER)?;
        let is_double = argument.key.as_deref() == Some(key) && tags::unopened(tags::rest_of_call(rest, end)?) <= 1;
        if is_double { Ok(rest) } else { Err(Miss::Never) }
    }

    fn value_end<'a>(&self, argument: &Argument, text: &'a str, own_line: bool, end: End) -> Step<'a> {
        let closed = end.decide(after(text, PARAMETER_END))?;
        if let Some(step) = closed.map(|rest| end.decide(self.intact(rest, end))).transpose()?.flatten() {
            return Ok(step);
        }
        if !self.repairs || (closed.is_none() && !own_line) {
            return Err(Miss::Never);
        }
        let closer = end.decide(tags::closer(text, PARAMETER_END, end))?;
        let mut rest = closer.map_or(text, |(rest, _)| rest);
        let is_plain = own_line && !argument.quotes();
        let lacks_a_key = closed.is_some() && self.signature.required.iter().any(|key| self.is_new(key));
        // A doubled tag, unless the blank line between the two is an empty value that has lost its own.
        if is_plain && closed.is_some() && !argument.is_empty && !(lacks_a_key && rest.starts_with("\n\n")) {
            rest = end.decide(after(rest, PARAMETER_END))?.unwrap_or(rest);
        }
        if is_plain
            && let Some((key, value)) = end.decide(named(rest, PARAMETER))?
            && self.unseen().any(|unseen| unseen == key)
        {
            // If the key comes again, or a closing tag is left over, this value only quotes the tag.
            let ahead = tags::rest_of_call(value, end)?;
            if tags::unopened(ahead) <= 1 && tags::keys(ahead).all(|later| later != key) {
                return Ok((Next::Parameter(Some(key.into())), value, true));
            }
        }
        let counts = (u32::from(closer.is_some()), u32::from(closed.is_some()));
        if let Some(step) = end.decide(Self::damaged_end(rest, counts, argument.quotes(), end))? {
            return Ok(step);
        }
        let rest = closed.filter(|_| is_plain).ok_or(Miss::Never)?;
        if let Some(step) = end.decide(self.damaged_parameter(rest, end))? {
            return Ok(step);
        }
        // What follows is a value without its tag only if the call would otherwise lack a required one.
        if !lacks_a_key {
            return Err(Miss::Never);
        }
        let ahead = tags::rest_of_call(rest, end)?;
        let key = self.lost_key(ahead, false).filter(|_| tags::unopened(ahead) == 1).ok_or(Miss::Never)?;
        Ok((Next::Parameter(Some(key)), rest, true))
    }

    /// A parameter whose opening tag is damaged.
    fn damaged_parameter<'a>(&self, text: &'a str, end: End) -> Step<'a> {
        let (line, rest) = tags::line(text, end)?;
        let key = tags::name_in(line, PARAMETER, self.unseen());
        let is_stump = line == "<parameter=>" || (line.starts_with(PARAMETER) && !line.ends_with('>'));
        if line == PARAMETER_END || (key.is_none() && !is_stump && !tags::resembles(line, PARAMETER)) {
            return Err(Miss::Never);
        }
        let ahead = tags::rest_of_call(rest, end)?;
        let key = key.map(String::from).or_else(|| self.lost_key(ahead, true));
        let is_sure = tags::unopened(ahead) <= 1 && (key.is_some() || is_stump);
        if is_sure { Ok((Next::Parameter(key), rest, true)) } else { Err(Miss::Never) }
    }

    /// The one required key that the call has nowhere else. With `surely_lost`, a schema that requires nothing may
    /// have one key left too.
    fn lost_key(&self, ahead: &str, surely_lost: bool) -> Option<String> {
        let required = &self.signature.required;
        let counts = |key: &&str| {
            required.binary_search_by(|name| name.as_str().cmp(key)).is_ok() || (surely_lost && required.is_empty())
        };
        let later: Vec<_> = tags::keys(ahead).collect();
        tags::only(self.unseen().filter(counts).filter(|key| !later.contains(key))).map(String::from)
    }

    /// The last closing tags, some of them damaged or missing. The counts are of those before, and the intact ones.
    fn damaged_end(mut text: &str, (mut count, mut intact): (u32, u32), quotes: bool, end: End) -> Step<'_> {
        for tag in [FUNCTION_END, CALL_END] {
            if let Some((rest, is_intact)) = end.decide(tags::closer(text, tag, end))? {
                (count, intact) = (count + 1, intact + u32::from(is_intact));
                text = end.decide(after(rest, tag))?.unwrap_or(rest);
            }
        }
        let is_the_end = match text.trim_start() {
            _ if intact == 0 => false,
            "" if end == End::Turn => true,
            "" => return Err(Miss::NotYet),
            _ if quotes || count < 2 => false,
            // Had these tags been quoted, the value would have yet to be closed.
            _ if end.decide(after(text, CALL))?.is_some() || end.decide(after(text, FUNCTION))?.is_some() => true,
            _ if end == End::Cut => return Err(Miss::NotYet),
            _ => !tags::until(text, ["\n<tool_call>", "\n<function="], end)?.contains(PARAMETER_END),
        };
        if is_the_end { Ok((Next::End, text, true)) } else { Err(Miss::Never) }
    }

    fn write(&mut self, argument: &mut Argument, closed: bool, json: &mut String) {
        let Some(key) = &argument.key else { return argument.text.clear() };
        let mut begin = |value: &str| {
            let lead = if std::mem::replace(&mut self.written, true) { ',' } else { '{' };
            *json += &format!("{lead}{}:{value}", Value::from(key.as_str()));
        };
        if !argument.streaming && argument.types.is_surely_a_string(&argument.text) {
            begin("\"");
            argument.streaming = true;
        }
        if argument.streaming {
            let quoted = Value::from(std::mem::take(&mut argument.text)).to_string();
            *json += &quoted[1..quoted.len() - usize::from(!closed)];
        } else if closed {
            let mended = self.repairs.then(|| argument.types.mend(&argument.text)).flatten();
            self.repaired |= mended.is_some();
            mended.or_else(|| argument.types.convert(&argument.text)).inspect(|value| begin(value));
        }
    }
}
