//! An answer as a list of parts, and the interface through which each API spells it.

use crate::api::{openai, unique_id};
use crate::error::ApiError;
use serde_json::Value;
use std::sync::LazyLock;
use strata_generate::{Event, Logprob, Outcome, Prefill};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Reasoning,
    Text,
    /// With the tool's name.
    Call(String),
}

pub(crate) struct Part {
    pub kind: Kind,
    pub index: usize,
    /// Unique, and without a prefix.
    pub id: String,
    /// For a call, its arguments.
    pub text: String,
    /// A call that never ended, whose arguments are not valid JSON.
    pub cut_off: bool,
}

/// The token that was chosen, and the best there were.
pub(crate) type Scored = (Logprob, Vec<Logprob>);

/// Stands for all of an answer's scores, in OpenAI's form. No client can guess it.
pub(crate) static SCORES: LazyLock<String> = LazyLock::new(unique_id);

/// Server-sent events that are ready to be written.
#[derive(Default)]
pub(crate) struct Frames(pub String);

impl Frames {
    pub fn data(&mut self, data: impl std::fmt::Display) {
        self.0 += &format!("data: {data}\n\n");
    }

    /// An event whose name is also its `type`.
    pub fn event(&mut self, name: &str, mut data: Value) {
        if let Some(fields) = data.as_object_mut() {
            fields.shift_insert(0, "type".into(), name.into());
        }
        self.0 += &format!("event: {name}\ndata: {data}\n\n");
    }
}

/// One API's way of giving one answer. All but [`Self::whole`] are for streams.
pub(crate) trait Wire: Send {
    /// About the memory that it needs for what it repeats of the request.
    fn bytes(&self) -> usize {
        0
    }

    /// Whether a stream ends with all of its log-probabilities once more.
    fn repeats_scores(&self) -> bool {
        false
    }

    /// The wire for a further answer, if this API's replies have a list of `choices`.
    fn for_answer(&self, _index: usize) -> Option<Box<dyn Wire>> {
        None
    }

    fn begin(&mut self, out: &mut Frames);

    fn prefill(&mut self, _prefill: Prefill, _out: &mut Frames) {}

    fn open(&mut self, _part: &Part, _out: &mut Frames) {}

    /// `scores` are those of the tokens since the last delta.
    fn delta(&mut self, part: &Part, text: &str, scores: &[Scored], out: &mut Frames);

    fn close(&mut self, _part: &Part, _out: &mut Frames) {}

    /// Something that this API's clients count as activity.
    fn heartbeat(&mut self, open: Option<&Part>, out: &mut Frames);

    fn end(&mut self, transcript: &Transcript, outcome: &Outcome, out: &mut Frames);

    /// Follows the end of the last answer, with the counts of all.
    fn end_stream(&mut self, _total: &Outcome, _out: &mut Frames) {}

    fn fail(&mut self, error: &ApiError, out: &mut Frames);

    fn whole(&mut self, transcript: &Transcript, outcome: &Outcome) -> Value;
}

/// Where a transcript reports its changes, if the reply is a stream.
pub(crate) type Stream<'a> = Option<(&'a mut dyn Wire, &'a mut Frames)>;

#[derive(Default)]
pub(crate) struct Transcript {
    pub parts: Vec<Part>,
    pub scores: Vec<Scored>,
    sent_scores: usize,
    last_is_open: bool,
}

impl Transcript {
    pub fn open_part(&self) -> Option<&Part> {
        self.parts.last().filter(|_| self.last_is_open)
    }

    pub fn unsent_scores(&self) -> &[Scored] {
        &self.scores[self.sent_scores..]
    }

    /// Writes all scores in the place of the first [`SCORES`]. As JSON values they would take ten times the memory.
    pub fn with_scores(&self, json: String) -> String {
        let Some((before, after)) = json.split_once(&format!("\"{}\"", *SCORES)) else { return json };
        let mut whole = format!("{before}[");
        for (index, scored) in self.scores.iter().enumerate() {
            whole.extend([if index == 0 { "" } else { "," }, &openai::logprob(scored).to_string()]);
        }
        whole + "]" + after
    }

    pub fn joined(&self, kind: &Kind) -> String {
        self.parts.iter().filter(|part| part.kind == *kind).map(|part| part.text.as_str()).collect()
    }

    pub fn add(&mut self, event: Event, stream: &mut Stream) {
        match event {
            Event::Reasoning(text) => self.add_prose(Kind::Reasoning, &text, stream),
            Event::Text(text) => self.add_prose(Kind::Text, &text, stream),
            Event::CallStart(name) => self.open(Kind::Call(name), stream),
            Event::CallArguments(json) => self.append(&json, stream),
            Event::CallEnd => {
                self.parts.last_mut().into_iter().for_each(|call| call.cut_off = false);
                self.close(stream);
            }
            Event::Logprobs { chosen, best } => self.scores.push((chosen, best)),
        }
    }

    pub fn close(&mut self, stream: &mut Stream) {
        if let (Some(part), Some((wire, out))) = (self.open_part(), stream) {
            wire.close(part, out);
        }
        self.last_is_open = false;
    }

    fn add_prose(&mut self, kind: Kind, text: &str, stream: &mut Stream) {
        if self.open_part().is_none_or(|part| part.kind != kind) {
            self.open(kind, stream);
        }
        self.append(text, stream);
    }

    fn open(&mut self, kind: Kind, stream: &mut Stream) {
        self.close(stream);
        let cut_off = matches!(kind, Kind::Call(_));
        let part = Part { kind, index: self.parts.len(), id: unique_id(), text: String::new(), cut_off };
        if let Some((wire, out)) = stream {
            wire.open(&part, out);
        }
        self.parts.push(part);
        self.last_is_open = true;
    }

    fn append(&mut self, text: &str, stream: &mut Stream) {
        let Some(part) = self.parts.last_mut() else { return };
        if let Some((wire, out)) = stream {
            wire.delta(part, text, &self.scores[self.sent_scores..], out);
            if !wire.repeats_scores() {
                self.scores.clear();
            }
            self.sent_scores = self.scores.len();
        }
        part.text += text;
    }
}
