//! The command line.

use crate::options::{Machine, Settings};
use clap::{Args, Parser, Subcommand};
use std::ffi::OsString;
use std::path::PathBuf;
use strata_command::VERSION;

/// Compiles a GGUF model into a plan that is proved to fit one machine, for strata-run to carry out.
#[derive(Parser)]
#[command(name = "stratac", version = VERSION.as_str(), after_help = "\
Examples:
  stratac run model.gguf                      build a plan or reuse one, and chat
  stratac build model.gguf                    for this machine, with the largest context that fits
  stratac fit model.gguf --gpu rtx5090        would it fit there?
  stratac explain plan.sp --html plan.html    see what was decided

Wherever a model is named, OWNER/REPO or OWNER/REPO:QUANT names one on the Hugging Face Hub.

Exit codes: 2 usage, 3 a bad or damaged file, 4 does not fit or the wrong machine, 5 a fault.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Fetch a model, build a plan for this machine or reuse one, and start strata-run
    #[command(mut_arg("output", |output| output.hide(true)), after_help = "\
Examples:
  stratac run ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF
  stratac run ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:IQ3_S --ctx 128k -- --serve
  stratac run model.gguf -- --prompt \"Why is the sky blue?\"")]
    Run(Run),
    /// Compile a model into a plan and a weight pack
    #[command(after_help = "\
Examples:
  stratac build model.gguf -o plan.sp
  stratac build model.gguf --gpu none --ctx 8k
  stratac build --gpu sm_121 --ctx 262144 --dry-run
  stratac build workstation.toml --model other.gguf")]
    Build(Build),
    /// Say what would go where in memory, from the model's headers alone
    #[command(after_help = "\
Examples:
  stratac fit model.gguf --gpu \"RTX 4070 Ti\" --os windows --ram 64GB
  stratac fit model.gguf --gpu h100:48GiB --ctx max --json")]
    Fit(Fit),
    /// Verify a plan, and say whether it would run on a given machine
    #[command(after_help = "\
Examples:
  stratac check plan.sp --deep
  stratac check plan.sp --gpu sm_120:16GB --os windows")]
    Check(Check),
    /// Show a plan's memory, steps, kernels and speed limit
    #[command(after_help = "\
Examples:
  stratac explain plan.sp --layer 3
  stratac explain plan.sp --html plan.html")]
    Explain(Explain),
    /// List the GPUs in the catalogue, and what this machine has
    Gpus {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Save what `fit` and `build --dry-run` need of a model, without its weights
    #[command(after_help = "Example:\n  stratac headers model-00001-of-00002.gguf -o model.headers")]
    Headers {
        /// The model, any of its shards, or the folder that holds it
        #[arg(value_name = "MODEL.gguf")]
        model: PathBuf,
        /// The file to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// List the plans, packs and downloads that are kept on disk, or remove some
    Cache(Cache),
    /// Install NVIDIA's CUDA compiler library into the cache folder, through pip
    InstallNvrtc,
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(stratac completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Run {
    /// A model on the Hub or on disk, or a recipe [default: strata.toml, else the only model in this folder]
    #[arg(value_name = "OWNER/REPO[:QUANT] | MODEL.gguf | RECIPE.toml")]
    pub input: Option<PathBuf>,
    /// Options for strata-run
    #[arg(last = true, value_name = "OPTIONS")]
    pub options: Vec<OsString>,
    /// Ask the Hub for newer files, and build the plan again
    #[arg(long)]
    pub refresh: bool,
    #[command(flatten)]
    pub kernels: Kernels,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Cache {
    /// Remove what is kept under this name; may be repeated
    #[arg(long, value_name = "NAME")]
    pub remove: Vec<String>,
    /// Also remove its files from the Hugging Face cache, which other programs may use
    #[arg(long, requires = "remove")]
    pub downloads: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Fit {
    /// A model on disk or on the Hub, or a recipe [default: strata.toml, else the only model in this folder]
    #[arg(value_name = "MODEL.gguf | OWNER/REPO[:QUANT] | RECIPE.toml")]
    pub input: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Build {
    /// Compile and verify everything from the model's headers, and write no plan or pack
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub kernels: Kernels,
    #[command(flatten)]
    pub fit: Fit,
}

#[derive(Args)]
pub struct Kernels {
    /// The NVRTC library, or a folder or toolkit that holds it [default: search]
    #[arg(long, value_name = "PATH")]
    pub nvrtc: Option<PathBuf>,
    /// Where compiled kernels are kept [default: strata/kernels in the user's cache folder]
    #[arg(long, value_name = "FOLDER")]
    pub cache: Option<PathBuf>,
}

#[derive(Args)]
pub struct Check {
    #[arg(value_name = "PLAN.sp")]
    pub plan: PathBuf,
    /// Also read every weight and compare it with its hash
    #[arg(long)]
    pub deep: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub struct Explain {
    #[arg(value_name = "PLAN.sp")]
    pub plan: PathBuf,
    /// The layer whose steps are listed
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub layer: u32,
    /// Print JSON
    #[arg(long, conflicts_with = "html")]
    pub json: bool,
    /// Write one self-contained web page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

impl Command {
    pub fn prints_json(&self) -> bool {
        match self {
            Self::Build(Build { fit: Fit { json, .. }, .. })
            | Self::Fit(Fit { json, .. })
            | Self::Check(Check { json, .. })
            | Self::Explain(Explain { json, .. })
            | Self::Cache(Cache { json, .. })
            | Self::Gpus { json } => *json,
            Self::Run(_) | Self::Headers { .. } | Self::InstallNvrtc | Self::Completions { .. } => false,
        }
    }
}
