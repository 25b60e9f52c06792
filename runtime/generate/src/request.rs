//! The one request and the one stream of events behind every interface.

use crate::constraint::Constraint;
use crate::output::Rules;
use crate::{Error, Sampling, Tool};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use strata_image::Image;

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_ALTERNATIVES: u32 = 20;

/// Made by a [`crate::ChatFormat`]; the public fields start as the command line's defaults.
#[derive(Clone)]
pub struct Request {
    pub sampling: Sampling,
    /// Clamped to the rest of the context.
    pub max_tokens: Option<u32>,
    /// No token may end the answer before there are this many.
    pub min_tokens: u32,
    pub reasoning_budget: Option<u32>,
    /// Reasoning leaves a quarter of the token limit to the answer.
    pub answer_reserve: bool,
    /// An answer that keeps repeating itself is stopped.
    pub loop_guard: bool,
    /// They end the answer's text, and mean nothing in reasoning or in a call.
    pub stop: Vec<String>,
    /// The stop string that ended the text is part of it.
    pub shows_stop: bool,
    /// They end the answer as the model's own end token does.
    pub stop_tokens: Vec<u32>,
    /// Control tokens are spelt out in the text.
    pub shows_control: bool,
    /// Report each answer token's log-probability, with this many alternatives.
    pub logprobs: Option<u32>,
    pub ignore_end: bool,
    pub(crate) prompt: Vec<u32>,
    /// Those that the prompt has rows of.
    pub(crate) images: Vec<Arc<Image>>,
    /// Ascending positions at which later prompts are likely to branch off.
    pub(crate) boundaries: Vec<u32>,
    pub(crate) opening: Opening,
    /// Those that may be called.
    pub(crate) tools: Vec<Tool>,
    pub(crate) rules: Rules,
    pub(crate) constraint: Constraint,
    pub(crate) unenforced: BTreeSet<&'static str>,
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

    /// Keywords of its schemas that cannot be enforced, and that it did not insist on.
    pub fn unenforced(&self) -> impl Iterator<Item = &'static str> {
        self.unenforced.iter().copied()
    }

    /// About the memory that it holds until its answer has ended.
    pub fn bytes(&self) -> usize {
        let tools: usize = self.tools.iter().map(Tool::bytes).sum();
        let stops: usize = self.stop.iter().map(String::len).sum();
        let images: usize = self.images.iter().map(|image| image.bytes()).sum();
        size_of_val(&*self.prompt) + images + 16 * self.sampling.bias.len() + stops + tools + self.constraint.bytes()
    }

    /// The longest that its sequence can become.
    pub(crate) fn most_positions(&self, context: u32) -> usize {
        self.max_tokens.map_or(usize::MAX, |limit| self.prompt.len() + limit as usize).min(context as usize)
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
        if self.stop_tokens.len() > MAX_STOP_STRINGS {
            return refuse(format!("there may be {MAX_STOP_STRINGS} stop tokens at most"));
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

/// How far a prompt has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefill {
    pub total: u32,
    pub cached: u32,
    /// The cached tokens included.
    pub processed: u32,
    pub time: Duration,
}

pub trait Listener {
    fn event(&mut self, event: Event);

    /// Called before every step of the engine, whoever it is for. Returning false ends the request there and keeps what was read.
    fn proceed(&mut self, progress: Progress) -> bool;

    /// Called when the request is admitted, and after each part of its prompt.
    fn prefill(&mut self, _prefill: Prefill) {}
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    End,
    Calls,
    Stop(String),
    /// The request's token limit was reached.
    Length,
    ContextFull,
    /// The model kept repeating a cycle of so many tokens.
    Repetition {
        period: u32,
    },
    Cancelled,
    /// The schema could not be followed any further. The model is unharmed.
    Failed(String),
    /// A row of logits was not finite. What the request left in the prefix cache is gone, and the engine goes on.
    NonFinite(String),
}

impl Finish {
    /// Whether the model had more to say.
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::Length | Self::ContextFull | Self::Repetition { .. })
    }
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
    pub repaired_calls: u32,
    /// Whether there was any text or call, as opposed to reasoning alone.
    pub answered: bool,
    /// From its admission to its first token, and from there to its end. Both include the turns of other requests.
    pub prompt_time: Duration,
    pub decode_time: Duration,
}

impl Outcome {
    /// Of a request that got nowhere.
    pub(crate) fn cancelled(request: &Request) -> Self {
        Self {
            finish: Finish::Cancelled,
            prompt_tokens: request.prompt.len() as u32,
            cached_tokens: 0,
            matched_tokens: 0,
            generated_tokens: 0,
            reasoning_tokens: 0,
            drafted_tokens: 0,
            accepted_tokens: 0,
            repaired_calls: 0,
            answered: false,
            prompt_time: Duration::ZERO,
            decode_time: Duration::ZERO,
        }
    }

    /// Why the answer broke off, if it did. The engine can still take other requests.
    pub fn failure(&self) -> Option<strata_command::Error> {
        match &self.finish {
            Finish::Failed(cause) => Some(strata_command::Error::Usage(cause.clone())),
            Finish::NonFinite(cause) => Some(strata_command::Error::Fault(cause.clone())),
            _ => None,
        }
    }

    /// Tokens a second, not counting the first, which comes with the prompt.
    pub fn decode_speed(&self) -> f64 {
        f64::from(self.generated_tokens.saturating_sub(1)) / self.decode_time.as_secs_f64().max(1e-9)
    }
}
