//! The values that options take, and how they are spelt.

use clap::ValueEnum;
use strata_command::units::parse_tokens;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Context {
    Tokens(u32),
    Max,
}

pub(super) fn parse_context(text: &str) -> Result<Context, String> {
    if text.trim().eq_ignore_ascii_case("max") {
        return Ok(Context::Max);
    }
    parse_tokens(text).map(Context::Tokens).map_err(|error| format!("{error}; or max"))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slots {
    Count(u32),
    All,
}

pub(super) fn parse_slots(text: &str) -> Result<Slots, &'static str> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(Slots::All);
    }
    text.trim().parse().map(Slots::Count).map_err(|_| "expected a whole number, or all")
}

pub(super) fn parse_yarn(text: &str) -> Result<f32, &'static str> {
    let factor = text.trim().parse().ok().filter(|factor| (1.0..=1024.0).contains(factor));
    factor.ok_or("expected a factor from 1 to 1024, such as 4")
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Split {
    Auto,
    #[value(alias = "layer")]
    Layers,
    Peer,
}

/// Gives one of the plan's enums its spelling on the command line.
macro_rules! spelt {
    ($name:ident for $planned:ty { $($variant:ident = $text:literal $(| $alias:literal)*),+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
        pub enum $name {
            $(#[value(name = $text $(, alias = $alias)*)] $variant),+
        }

        impl From<$name> for $planned {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),+ }
            }
        }

        impl From<$planned> for $name {
            fn from(value: $planned) -> Self {
                match value { $(<$planned>::$variant => Self::$variant),+ }
            }
        }
    };
}

spelt!(Kv for strata_plan::op::KvFormat { F16 = "f16" | "fp16", Int8 = "int8" | "q8" | "q8_0", Q4 = "q4" | "q4_0" });
spelt!(Os for strata_plan::Os { Linux = "linux", Windows = "windows" | "wsl" });
spelt!(Precision for strata_plan::Precision { Fast = "fast", Float = "float" });
spelt!(Cpu for strata_plan::Cpu {
    X86_64 = "x86-64" | "x86_64" | "amd64",
    X86_64V3 = "x86-64-v3" | "x86_64_v3" | "avx2",
    X86_64V4 = "x86-64-v4" | "x86_64_v4" | "avx512",
    Aarch64 = "aarch64" | "arm64"
});

/// A value as it is typed.
pub fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// The known words that are near enough to be what was meant, the nearest first.
pub fn nearest<T>(typed: &str, known: impl IntoIterator<Item = (String, T)>) -> Vec<T> {
    let mut scored: Vec<_> = known.into_iter().map(|(word, item)| (strsim::jaro_winkler(typed, &word), item)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take_while(|(likeness, _)| *likeness > 0.7).map(|(_, item)| item).collect()
}
