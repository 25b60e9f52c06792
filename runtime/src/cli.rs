//! The command line.

use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgGroup, Args, Parser, value_parser};
use std::path::{Path, PathBuf};
use std::time::Duration;
use strata_command::paths::{check_output, expand_home};
use strata_command::{VERSION, staged};
use strata_cpu::InstructionSet;
use strata_plan::abi::MAX_ROLLBACK;

const EXAMPLES: &str = "\
Examples:
  strata-run plan.sp                                         chat in the terminal
  strata-run plan.sp --prompt 'Why is the sky blue?'         answer one question
  strata-run plan.sp --prompt 'Review this.' --file a.rs     ask about a file
  strata-run plan.sp --prompt 'Read this.' --image a.png     ask about an image
  strata-run plan.sp --serve --port 8080                     serve the OpenAI and Anthropic APIs
  strata-run plan.sp --score tokens.npy --logits out.npy     write logits for given tokens
  strata-run plan.sp --bench --depths 8192,32768             measure prefill and decode
  strata-run plan.sp --self-test                             check every operation on this machine

Exit codes: 2 usage, 3 a bad or damaged file, 4 the wrong machine or too little memory, 5 a fault while running.";

/// Runs a plan made by stratac. With no other option, it opens a chat in the terminal.
#[derive(Debug, Parser)]
#[command(name = "strata-run", version = VERSION.as_str(), after_help = EXAMPLES, arg_required_else_help = true)]
#[command(group(ArgGroup::new("mode")), group(ArgGroup::new("at_depths").args(["bench", "self_test"])))]
#[command(group(ArgGroup::new("with_images").args(["prompt", "score"])))]
#[command(mut_args(only_when_serving))]
pub struct Cli {
    /// The plan, from `stratac build`
    #[arg(value_name = "PLAN.sp", required_unless_present = "completions", value_parser = path())]
    pub plan: Option<PathBuf>,

    /// Answer this and end
    #[arg(long, value_name = "TEXT", group = "mode", allow_hyphen_values = true)]
    pub prompt: Option<String>,

    /// Images to put before --prompt, or at the image tokens of --score: PNG, JPEG, WebP or GIF
    #[arg(long, value_name = "FILE", requires = "with_images", num_args = 1.., value_parser = path())]
    pub image: Vec<PathBuf>,

    /// Serve the OpenAI and Anthropic APIs, and a chat page
    #[arg(long, group = "mode")]
    pub serve: bool,

    /// Print a shell's completion script
    #[arg(long, value_name = "SHELL", conflicts_with_all = ["plan", "mode"])]
    pub completions: Option<clap_complete::Shell>,

    #[command(flatten)]
    pub prompting: Prompting,

    #[command(flatten)]
    pub generation: strata_generate::Options,

    #[command(flatten)]
    pub server: strata_server::Options,

    #[command(flatten, next_help_heading = "Scoring")]
    pub scoring: Scoring,

    #[command(flatten, next_help_heading = "Measuring and testing")]
    pub measuring: Measuring,

    #[command(flatten, next_help_heading = "Machine")]
    pub machine: Machine,
}

/// The key is left out, since the environment may hold one whatever the mode.
fn only_when_serving(option: Arg) -> Arg {
    let for_server = option.get_help_heading() == Some("Server") && option.get_env().is_none();
    if for_server { option.requires("serve") } else { option }
}

impl Cli {
    /// Refuses an output that would replace an input. A routing profile may replace the one that it includes.
    pub fn check_outputs(&self) -> crate::Result<()> {
        let experts = &self.machine.experts;
        let named = [&experts.routing, &self.plan, &self.scoring.score].map(Option::as_deref);
        let read: Vec<_> =
            named.into_iter().chain(self.prompting.file.iter().chain(&self.image).map(|file| Some(&**file))).collect();
        for (output, inputs) in [(&self.scoring.logits, &read[..]), (&experts.save_routing, &read[1..])] {
            if let Some(output) = output.as_deref().filter(|output| !staged::is_stream(output)) {
                check_output(output, &inputs.iter().flatten().copied().collect::<Vec<&Path>>())?;
            }
        }
        Ok(())
    }
}

#[derive(Debug, Args)]
#[group(conflicts_with_all = ["serve", "score", "bench", "self_test"])]
pub struct Prompting {
    /// The system prompt, for --prompt or the chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,

    /// Text files to put before --prompt; - is standard input
    #[arg(long, value_name = "FILE", requires = "prompt", num_args = 1.., value_parser = path())]
    pub file: Vec<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Scoring {
    /// Read these int32 token ids and write their logits
    #[arg(long, value_name = "TOKENS.npy", group = "mode", requires = "logits", value_parser = path())]
    pub score: Option<PathBuf>,

    /// Where the f32 logits go
    #[arg(long, value_name = "OUT.npy", requires = "score", value_parser = path())]
    pub logits: Option<PathBuf>,

    /// Tokens to read at a time: up to 8 as decode steps, more as prompt chunks [default and most: the plan's chunk]
    #[arg(long, value_name = "N", requires = "score", value_parser = value_parser!(u32).range(1..))]
    pub step: Option<u32>,

    /// Keep the logits of positions N-1, 2N-1 and so on
    #[arg(long, value_name = "N", requires = "score", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub every: u32,
}

#[derive(Debug, Args)]
pub struct Measuring {
    /// Measure prefill and decode, in tokens per second
    #[arg(long, group = "mode")]
    pub bench: bool,

    /// Time each kernel instead, and give its share of the card's ceiling
    #[arg(long, requires = "bench")]
    pub profile: bool,

    /// Also measure a decode step of this many tokens
    #[arg(long, value_name = "N", requires = "bench", value_parser = value_parser!(u32).range(1..=i64::from(MAX_ROLLBACK)))]
    pub window: Option<u32>,

    /// Also measure generation with the guesses that --speculation allows; this reads the prompt again
    #[arg(long, requires = "bench", conflicts_with = "profile")]
    pub speculate: bool,

    /// Make this share of the draft block's guesses right, 0 to 1; the result is derived, not the model's own
    #[arg(long, value_name = "P", requires = "speculate", value_parser = share)]
    pub acceptance: Option<f64>,

    /// Decode this many sequences together, and give their total
    #[arg(long, value_name = "N", requires = "bench", conflicts_with_all = ["profile", "window", "speculate"], value_parser = value_parser!(u32).range(1..))]
    pub sequences: Option<u32>,

    /// Print a JSON object on each line
    #[arg(long, requires = "bench")]
    pub json: bool,

    /// Compare every operation with the CPU's float code, and print a report for a bug tracker
    #[arg(long, group = "mode")]
    pub self_test: bool,

    /// Tokens in each prompt chunk that the self-test compares
    #[arg(long, value_name = "N", requires = "self_test", default_value_t = 75, value_parser = value_parser!(u32).range(1..))]
    pub tokens: u32,

    /// Positions to measure or test at [default: 8192 for --bench; where attention turns sparse for --self-test]
    #[arg(long, value_name = "N,..", requires = "at_depths", value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    pub depths: Vec<u32>,
}

#[derive(Clone, Debug, Args)]
pub struct Machine {
    /// The card for each planned device, by CUDA's index or by UUID; 0,0 puts two on one card [default: the first that suit]
    #[arg(long, value_name = "GPU,..", value_delimiter = ',')]
    pub devices: Vec<String>,

    /// CPU threads [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// The CPU instructions to use [default: the best that this CPU has]
    #[arg(long, value_parser = instruction_sets())]
    pub isa: Option<InstructionSet>,

    /// Give up on a GPU that spends longer than this in one kernel; a pause of this process does not count
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub deadline: Duration,

    /// Run without graphs and wait for each step, so that a driver error or a hang names its own step
    #[arg(long)]
    pub step_by_step: bool,

    /// Skip the known-answer tests and the rehearsal that a GPU plan starts with
    #[arg(long)]
    pub skip_checks: bool,

    #[command(flatten, next_help_heading = "Experts that do not fit the GPU")]
    pub experts: Experts,
}

#[derive(Clone, Debug, Args)]
pub struct Experts {
    /// Fill the GPU's slots from this routing profile
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub routing: Option<PathBuf>,

    /// Write a routing profile, every minute and at the end; it includes the one that --routing gives
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub save_routing: Option<PathBuf>,

    /// The share of misses, 0 to 1, that the GPU pulls; the CPU computes the rest [default: the fastest, as measured]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub link_share: Option<f64>,
}

fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| expand_home(&path))
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a number from 0 to 1")
}

fn instruction_sets() -> impl TypedValueParser<Value = InstructionSet> {
    PossibleValuesParser::new(InstructionSet::ALL.map(InstructionSet::name))
        .try_map(|name| name.parse::<InstructionSet>())
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a number of seconds above 0")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    fn parses(arguments: &str) -> bool {
        Cli::try_parse_from(["strata-run"].into_iter().chain(arguments.split(' '))).is_ok()
    }

    #[test]
    fn the_manual_and_the_help_have_the_same_flags() {
        let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/command-line.md")).unwrap();
        let words = manual.split_once("\n## strata-run\n").unwrap().1.split(|c: char| !c.is_alphanumeric() && c != '-');
        let flags =
            words.filter_map(|word| word.strip_prefix("--")).filter(|flag| flag.starts_with(char::is_alphabetic));
        let command = <Cli as clap::CommandFactory>::command();
        let known: BTreeSet<_> = command.get_arguments().filter_map(clap::Arg::get_long).collect();
        assert_eq!(flags.collect::<BTreeSet<_>>(), known);
    }

    #[test]
    fn modes_exclude_each_other_and_own_their_options() {
        for good in [
            "p.sp",
            "--completions bash",
            "p.sp --prompt -1+2? --max-tokens 9 --temperature 0 --seed 1 --speculation off",
            "p.sp --system terse",
            "p.sp --file a b --file - --prompt why --system terse",
            "p.sp --serve --host ::1 --port 0 --api-key k",
            "p.sp --score t.npy --logits o.npy --step 7 --every 16 --devices 0,0",
            "p.sp --bench --profile --depths 8192,32768 --window 4 --json",
            "p.sp --bench --sequences 16 --depths 2048",
            "p.sp --bench --speculate --acceptance 0.67",
            "p.sp --serve --idle-unload 300",
            "p.sp --self-test --tokens 9 --depths 100 --isa portable --deadline 0.5",
        ] {
            assert!(parses(good), "{good}");
        }
        for bad in [
            "--bench",
            "p.sp --serve --prompt hello",
            "p.sp --file a",
            "p.sp --serve --file a",
            "p.sp --serve --system terse",
            "p.sp --bench --self-test",
            "p.sp --score t.npy",
            "p.sp --score t.npy --logits o.npy --every 0",
            "p.sp --profile",
            "p.sp --depths 100",
            "p.sp --bench --window 9",
            "p.sp --bench --acceptance 0.5",
            "p.sp --bench --sequences 2 --speculate",
            "p.sp --idle-unload 300",
            "p.sp --deadline nan",
            "p.sp --threads 0",
            "p.sp --serve --max-tokens 0",
            "p.sp --link-share 1.5",
        ] {
            assert!(!parses(bad), "{bad}");
        }
    }
}
