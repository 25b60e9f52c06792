//! What the user asks for. Flags and recipes share these definitions, so they cannot drift apart.

mod input;
mod recipe;

pub use input::{Request, expand_home};

use crate::units::{exact_size, parse_size, parse_tokens};
use clap::{Args, ValueEnum};
use std::path::PathBuf;

/// The machine to plan for.
#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Machine")]
pub struct Machine {
    /// auto, none, or a comma list of NAME[:MEMORY]: sm_121, rtx5080, sm_86:12GB, h100:11GiB
    #[arg(long, alias = "gpus", value_name = "GPUS")]
    pub gpu: Option<String>,
    /// Host memory, of which the OS keeps a reserve
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub ram: Option<u64>,
    /// How much of it may be pinned
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub pin: Option<u64>,
    /// Disk space for the files that the plan reads
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub disk: Option<u64>,
    /// The operating system, which sets the reserves
    #[arg(long, ignore_case = true)]
    pub os: Option<Os>,
    /// The CPU's instruction set
    #[arg(long, ignore_case = true)]
    pub cpu: Option<Cpu>,
}

impl Machine {
    /// As they would be typed, each after a space.
    pub fn flags(&self) -> String {
        let flags = [
            ("gpu", self.gpu.as_deref().map(quoted)),
            ("ram", self.ram.map(exact_size)),
            ("pin", self.pin.map(exact_size)),
            ("disk", self.disk.map(exact_size)),
            ("os", self.os.map(spelling)),
            ("cpu", self.cpu.map(spelling)),
        ];
        flags.into_iter().filter_map(|(name, value)| Some(format!(" --{name} {}", value?))).collect()
    }
}

#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Files")]
pub struct Settings {
    /// The model, in place of the one that a recipe names
    #[arg(long, value_name = "FILE")]
    pub model: Option<PathBuf>,
    /// A draft (MTP) block for speculative decoding, or `none` to leave out the model's own
    #[arg(long, value_name = "FILE")]
    pub draft: Option<PathBuf>,
    /// The plan to write [default: plan.sp]
    #[arg(short, long, value_name = "PLAN.sp")]
    pub output: Option<PathBuf>,
    /// Where the repacked weights go [default: beside the plan]
    #[arg(long, value_name = "FOLDER")]
    pub pack_dir: Option<PathBuf>,
    #[command(flatten)]
    pub machine: Machine,
    /// Context in tokens: 262144, 256k or max [default: max, but at most 32k without a GPU]
    #[arg(long, alias = "context", value_name = "N", value_parser = parse_context, help_heading = "Plan")]
    pub ctx: Option<Context>,
    /// The KV cache's format [default: f16, or int8 when tight]
    #[arg(long, ignore_case = true, help_heading = "Plan")]
    pub kv: Option<Kv>,
    /// Tokens of KV cache kept on the GPU
    #[arg(long, value_name = "N", value_parser = parse_tokens, help_heading = "Plan")]
    pub kv_resident: Option<u32>,
    /// Routed experts of each layer to keep in VRAM, or all; the host holds the rest [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = parse_slots, help_heading = "Plan")]
    pub expert_slots: Option<Slots>,
    /// How several GPUs share the model [default: auto]. Given at all, it lets --gpu auto take every GPU
    #[arg(long, ignore_case = true, help_heading = "Plan")]
    pub split: Option<Split>,
    /// Prompt tokens read at once [default: the fastest, or fewer when tight]
    #[arg(long, value_name = "N", value_parser = parse_tokens, help_heading = "Plan")]
    pub chunk: Option<u32>,
    /// Host memory for snapshots and parked conversations [default: 8 snapshots and one context, if there is room]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Plan")]
    pub conversations: Option<u64>,
    /// Whether the CPU may round activations to 8 bits [default: fast]
    #[arg(long, ignore_case = true, help_heading = "Plan")]
    pub precision: Option<Precision>,
    /// Test every access of every kernel against its declaration
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true, help_heading = "Plan")]
    pub checked: Option<bool>,
    /// Keep the target's kernel variants and limits, but assemble for this architecture, to try them on it
    #[arg(long, value_name = "sm_XX", help_heading = "Plan")]
    pub cubin_arch: Option<String>,
}

impl Settings {
    /// These settings, with `other`'s wherever they say nothing.
    fn or(self, other: Self) -> Self {
        Self {
            model: self.model.or(other.model),
            draft: self.draft.or(other.draft),
            output: self.output.or(other.output),
            pack_dir: self.pack_dir.or(other.pack_dir),
            machine: Machine {
                gpu: self.machine.gpu.or(other.machine.gpu),
                ram: self.machine.ram.or(other.machine.ram),
                pin: self.machine.pin.or(other.machine.pin),
                disk: self.machine.disk.or(other.machine.disk),
                os: self.machine.os.or(other.machine.os),
                cpu: self.machine.cpu.or(other.machine.cpu),
            },
            ctx: self.ctx.or(other.ctx),
            kv: self.kv.or(other.kv),
            kv_resident: self.kv_resident.or(other.kv_resident),
            expert_slots: self.expert_slots.or(other.expert_slots),
            split: self.split.or(other.split),
            chunk: self.chunk.or(other.chunk),
            conversations: self.conversations.or(other.conversations),
            precision: self.precision.or(other.precision),
            checked: self.checked.or(other.checked),
            cubin_arch: self.cubin_arch.or(other.cubin_arch),
        }
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let draft = self.draft.as_mut().filter(|draft| !is_none(draft));
        [self.model.as_mut(), draft, self.output.as_mut(), self.pack_dir.as_mut()].into_iter().flatten()
    }
}

fn is_none(draft: &std::path::Path) -> bool {
    draft.as_os_str().eq_ignore_ascii_case("none")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Context {
    Tokens(u32),
    Max,
}

fn parse_context(text: &str) -> Result<Context, String> {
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

fn parse_slots(text: &str) -> Result<Slots, &'static str> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(Slots::All);
    }
    text.trim().parse().map(Slots::Count).map_err(|_| "expected a whole number, or all")
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Kv {
    #[value(alias = "fp16")]
    F16,
    #[value(aliases = ["q8", "q8_0"])]
    Int8,
    #[value(alias = "q4_0")]
    Q4,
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
    ($name:ident { $($variant:ident = $text:literal $(| $alias:literal)*),+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
        pub enum $name {
            $(#[value(name = $text $(, alias = $alias)*)] $variant),+
        }

        impl From<$name> for strata_plan::$name {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),+ }
            }
        }

        impl From<strata_plan::$name> for $name {
            fn from(value: strata_plan::$name) -> Self {
                match value { $(strata_plan::$name::$variant => Self::$variant),+ }
            }
        }
    };
}

spelt!(Os { Linux = "linux", Windows = "windows" | "wsl" });
spelt!(Precision { Fast = "fast", Float = "float" });
spelt!(Cpu {
    X86_64 = "x86-64" | "x86_64" | "amd64",
    X86_64V3 = "x86-64-v3" | "x86_64_v3" | "avx2",
    X86_64V4 = "x86-64-v4" | "x86_64_v4" | "avx512",
    Aarch64 = "aarch64" | "arm64"
});

/// One word for a shell.
fn quoted(text: &str) -> String {
    let plain = text.chars().all(|c| c.is_alphanumeric() || "._-+:,".contains(c));
    if plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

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
