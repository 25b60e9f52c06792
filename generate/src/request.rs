//! The one request and the one stream of events behind every interface.

use crate::grammar::Grammar;
use crate::{Error, Gauges, Sampling, Tool};
use std::time::Duration;

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_ALTERNATIVES: u32 = 20;

/// Made by a [`crate::Dialect`]; the public fields start as the command line's defaults.
pub struct Request {
    pub sampling: Sampling,
    /// Clamped to the rest of the context.
    pub max_tokens: Option<u32>,
    pub reasoning_budget: Option<u32>,
    /// They end the answer's text, and mean nothing in reasoning or in a call.
    pub stop: Vec<String>,
    /// Report each answer token's log-probability, with this many alternatives.
    pub logprobs: Option<u32>,
    pub ignore_end: bool,
    pub(crate) prompt: Vec<u32>,
    /// Ascending positions at which later prompts are likely to branch off.
    pub(crate) boundaries: Vec<u32>,
    pub(crate) opening: Opening,
    /// Those that may be called.
    pub(crate) tools: Vec<Tool>,
    pub(crate) single_call: bool,
    /// The tokens with which the answer must begin.
    pub(crate) forced: Vec<u32>,
    /// What the answer must match after them.
    pub(crate) grammar: Option<Grammar>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    /// No template, so no tag means anything.
    Raw,
    Answer,
    /// The prompt ends inside an open think block.
    Reasoning,
}

impl Request {
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// Says why the engine would refuse this request.
    pub fn check(&self, context: u32) -> Result<(), Error> {
        let refuse = |message: String| Err(Error::Usage(message));
        if self.prompt.is_empty() {
            return refuse("the prompt is empty".into());
        }
        if self.prompt.len() >= context as usize {
            return Err(Error::Overflow { tokens: self.prompt.len(), context });
        }
        if self.max_tokens == Some(0) {
            return refuse("the token limit is 0, and must be at least 1".into());
        }
        if self.stop.len() > MAX_STOP_STRINGS || self.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return refuse(format!("there may be {MAX_STOP_STRINGS} stop strings of {MAX_STOP_BYTES} bytes at most"));
        }
        if let Some(count) = self.logprobs.filter(|&count| count > MAX_ALTERNATIVES) {
            return refuse(format!("{count} log-probabilities were asked for, and the most is {MAX_ALTERNATIVES}"));
        }
        self.sampling.check()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Reasoning(String),
    Text(String),
    /// With the tool's name.
    CallStart(String),
    /// More of a JSON object. A call that is cut off gets neither the rest of it nor a [`Self::CallEnd`].
    CallArguments(String),
    CallEnd,
    /// Comes before the token's text. Both are the model's own figures, before any sampling setting.
    Logprobs {
        chosen: Logprob,
        best: Vec<Logprob>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub position: u32,
    pub generated: u32,
}

pub trait Listener {
    fn event(&mut self, event: Event);

    /// Called before every run of the model. Returning false ends the request there and keeps what was read.
    fn proceed(&mut self, progress: Progress) -> bool;

    /// Called about once a second.
    fn gauges(&mut self, _gauges: Gauges) {}
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    End,
    Calls,
    Stop(String),
    /// The token limit or the context was reached, or the model broke off inside a call.
    Length,
    Cancelled,
    /// The schema could not be followed any further. The model is unharmed.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub finish: Finish,
    pub prompt_tokens: u32,
    /// Of the prompt, those that did not have to be read.
    pub cached_tokens: u32,
    /// How far the prompt agreed with a remembered conversation, which may be past the last snapshot.
    pub matched_tokens: u32,
    pub generated_tokens: u32,
    /// Of those generated.
    pub reasoning_tokens: u32,
    pub drafted_tokens: u32,
    pub accepted_tokens: u32,
    /// Whether there was any text or call, as opposed to reasoning alone.
    pub answered: bool,
    pub prompt_time: Duration,
    pub decode_time: Duration,
}

impl Outcome {
    /// Tokens a second, not counting the first, which comes with the prompt.
    pub fn decode_speed(&self) -> f64 {
        f64::from(self.generated_tokens.saturating_sub(1)) / self.decode_time.as_secs_f64().max(1e-9)
    }
}
