//! What the user asks for. Flags and recipes share these definitions, so they cannot drift apart.

mod input;
mod recipe;
mod text_file;
mod values;

pub use input::Request;
pub use values::{Context, Cpu, Kv, Os, Precision, Slots, Split, nearest, spelling};

use clap::Args;
use std::path::PathBuf;
use strata_command::units::{exact_size, parse_size, parse_tokens};
use strata_cuda::TuningOverrides;
use values::{parse_context, parse_slots, parse_yarn};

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
    /// An image encoder (an mmproj file), or `none` [default: for a model from the Hub, the one beside it]
    #[arg(long, alias = "mmproj", value_name = "FILE")]
    pub vision: Option<PathBuf>,
    /// A Jinja chat template, or a tokenizer_config.json that has one, in place of the model's
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// The plan to write [default: plan.sp]
    #[arg(short, long, value_name = "PLAN.sp")]
    pub output: Option<PathBuf>,
    /// Where the repacked weights go [default: beside the plan]
    #[arg(long, value_name = "FOLDER")]
    pub pack_dir: Option<PathBuf>,
    #[command(flatten)]
    pub machine: Machine,
    /// Context in tokens: 262144, 256k or max [default: 128k if that fits, and more in VRAM that is to spare]
    #[arg(long, alias = "context", value_name = "N", value_parser = parse_context, help_heading = "Plan")]
    pub ctx: Option<Context>,
    /// Conversations that are decoded together; --ctx is the most for any one [default: up to 8, if that costs under 2%]
    #[arg(long, value_name = "N", help_heading = "Plan")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(strata_plan::abi::MAX_SEQUENCES)))]
    pub sequences: Option<u32>,
    /// Stretch the trained context by this factor, which changes short answers too [default: the model's, or 1]
    #[arg(long, value_name = "FACTOR", value_parser = parse_yarn, help_heading = "Plan")]
    pub yarn: Option<f32>,
    /// The most tokens for one image; a larger one is shrunk [default: 1024]
    #[arg(long, value_name = "N", help_heading = "Plan")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(strata_plan::MAX_IMAGE_TOKENS)))]
    pub image_tokens: Option<u32>,
    /// The KV cache's format [default: f16, or int8 when tight]
    #[arg(long, ignore_case = true, help_heading = "Plan")]
    pub kv: Option<Kv>,
    /// Tokens of KV cache kept on the GPU, which pages the rest in from RAM [default: all, or 16k if that is faster]
    #[arg(long, value_name = "N", value_parser = parse_tokens, help_heading = "Plan")]
    pub kv_resident: Option<u32>,
    /// Routed experts of each layer to keep in VRAM, or all; the host holds the rest [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = parse_slots, help_heading = "Plan")]
    pub expert_slots: Option<Slots>,
    /// A dense model's last layers to run on the CPU [default: none, unless the model is too large for the card]
    #[arg(long, value_name = "N", help_heading = "Plan")]
    pub cpu_layers: Option<u32>,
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
    /// For those who tune kernels, so only `docs/tuning.md` has it.
    #[arg(long, value_name = "NAME=VALUE,..", hide = true)]
    pub tune: Option<TuningOverrides>,
}

impl Settings {
    /// These settings, with `other`'s wherever they say nothing.
    fn or(self, other: Self) -> Self {
        Self {
            model: self.model.or(other.model),
            draft: self.draft.or(other.draft),
            vision: self.vision.or(other.vision),
            image_tokens: self.image_tokens.or(other.image_tokens),
            chat_template: self.chat_template.or(other.chat_template),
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
            sequences: self.sequences.or(other.sequences),
            yarn: self.yarn.or(other.yarn),
            kv: self.kv.or(other.kv),
            kv_resident: self.kv_resident.or(other.kv_resident),
            expert_slots: self.expert_slots.or(other.expert_slots),
            cpu_layers: self.cpu_layers.or(other.cpu_layers),
            split: self.split.or(other.split),
            chunk: self.chunk.or(other.chunk),
            conversations: self.conversations.or(other.conversations),
            precision: self.precision.or(other.precision),
            checked: self.checked.or(other.checked),
            cubin_arch: self.cubin_arch.or(other.cubin_arch),
            tune: self.tune.or(other.tune),
        }
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let optional = [&mut self.draft, &mut self.vision].into_iter().flatten().filter(|path| !is_none(path));
        let others = [&mut self.model, &mut self.chat_template, &mut self.output, &mut self.pack_dir];
        others.into_iter().flatten().chain(optional)
    }
}

pub fn is_none(path: &std::path::Path) -> bool {
    path.as_os_str().eq_ignore_ascii_case("none")
}

/// One word for a shell.
pub fn quoted(text: &str) -> String {
    let plain = text.chars().all(|c| c.is_alphanumeric() || "._-+:,/".contains(c));
    if plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
