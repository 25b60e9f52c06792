//! Command-line options. For the server they are the defaults that a request may override.

use clap::{Args, ValueEnum};

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Generation")]
#[group(id = "generation")]
pub struct Options {
    /// The most tokens in an answer [default: the rest of the context]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_tokens: Option<u32>,
    /// 0 always takes the likeliest token [default: the model's own, else 1]
    #[arg(long, value_name = "T")]
    pub temperature: Option<f32>,
    /// Sample among the K likeliest tokens; 0 is off [default: the model's own]
    #[arg(long, value_name = "K")]
    pub top_k: Option<u32>,
    /// Sample among the likeliest tokens that add up to P [default: the model's own]
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// Leave out tokens less than P times as likely as the best [default: the model's own]
    #[arg(long, value_name = "P")]
    pub min_p: Option<f32>,
    /// Lower the logits of tokens that the answer already has
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub presence_penalty: Option<f32>,
    /// Lower them again for each time that it has them
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub frequency_penalty: Option<f32>,
    /// Divide them; 1 is off
    #[arg(long, value_name = "X")]
    pub repetition_penalty: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
    /// How hard a reasoning model thinks [default: as its template says]
    #[arg(long, value_name = "EFFORT")]
    pub reasoning: Option<Effort>,
    /// End the reasoning after N tokens
    #[arg(long, value_name = "N")]
    pub reasoning_budget: Option<u32>,
    /// What a request for `high` effort gets; Claude Code asks for it on every turn
    #[arg(long, value_name = "EFFORT")]
    pub high_effort: Option<Effort>,
    /// Let reasoning use the whole token limit; otherwise a quarter is kept for the answer
    #[arg(long)]
    pub no_answer_reserve: bool,
    /// Let an answer repeat one token or one short cycle for ever
    #[arg(long)]
    pub no_loop_guard: bool,
    /// Do not repair tool calls that the model has damaged
    #[arg(long)]
    pub no_repair: bool,
    /// Where guesses at the next tokens come from; they change the speed only
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    pub speculation: Speculation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl std::str::FromStr for Effort {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        ValueEnum::from_str(name, true)
            .map_err(|_| "the reasoning effort must be one of none, minimal, low, medium, high, xhigh and max".into())
    }
}

impl Effort {
    /// What a template may call this level, the closest first.
    pub(crate) fn names(self) -> &'static [&'static str] {
        match self {
            Self::None => &[],
            Self::Minimal => &["minimal", "low"],
            Self::Low => &["low"],
            Self::Medium => &["medium"],
            Self::High => &["high", "xhigh"],
            Self::Xhigh => &["xhigh", "high"],
            Self::Max => &["max", "xhigh", "high"],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Speculation {
    /// Whichever pays best at the moment
    #[default]
    Auto,
    /// The plan's draft block
    Draft,
    /// Earlier text of the conversation
    Lookup,
    Off,
}
