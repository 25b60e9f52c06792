//! The machine to emulate and the faults to inject, as the flags of `strata-run-emulated`.

use super::pinning::Pinning;
use clap::Parser;
use strata_plan::{Device, Target};
use strata_run::driver::DeviceInfo;

#[derive(Clone, Debug, Default, Parser)]
#[command(name = "strata-run-emulated", about = "strata-run on emulated GPUs. Write these flags as --flag=VALUE.")]
pub struct Options {
    /// The GPUs, as ARCH:BYTES (86:12000000000). Those that the plan was made for by default
    #[arg(long = "emulate-gpus", value_delimiter = ',', value_parser = parse_gpu)]
    pub gpus: Vec<DeviceInfo>,
    /// The newest CUDA that the driver supports, 12090 for 12.9
    #[arg(long = "emulate-driver")]
    pub version: Option<u32>,
    /// CALL:N makes that driver call fail from its Nth use on, counting from 1 (cuMemAlloc:2)
    #[arg(long = "emulate-error", value_parser = parse_named_number)]
    pub error: Option<(String, u32)>,
    /// KERNEL:N makes that kernel's Nth launch, counting from 1, end in an illegal address
    #[arg(long = "emulate-crash", value_parser = parse_named_number)]
    pub crash: Option<(String, u32)>,
    /// KERNEL:N makes that kernel's Nth launch, counting from 1, never end
    #[arg(long = "emulate-hang", value_parser = parse_named_number)]
    pub hang: Option<(String, u32)>,
    /// KERNEL:ARGUMENT sets the argument's first word to 0x7f7f7f7f after every launch of that kernel
    #[arg(long = "emulate-corruption", value_parser = parse_named_number)]
    pub corruption: Option<(String, u32)>,
    /// KERNEL:N stops the host after that kernel's Nth launch, until a later launch of it has ended or none is left
    #[arg(long = "emulate-pause", value_delimiter = ',', value_parser = parse_named_number)]
    pub pauses: Vec<(String, u32)>,
    /// While a kernel waits for the host, no other stream moves
    #[arg(long = "emulate-one-queue", action = clap::ArgAction::Set, default_value_t = false)]
    pub one_queue: bool,
    #[command(flatten)]
    pub pinning: Pinning,
}

pub fn emulated_gpu(arch: u32, total_bytes: u64) -> DeviceInfo {
    let shared_kibibytes = match arch {
        70 => 96,
        75 => 64,
        80 => 163,
        90 | 100 => 227,
        _ => 99,
    };
    DeviceInfo {
        name: format!("Emulated sm_{arch}"),
        uuid: [0; 16],
        arch,
        multiprocessors: 4,
        shared_bytes_per_block: shared_kibibytes << 10,
        total_bytes,
        integrated: arch == 121,
    }
}

/// GPUs with just the memory and the limits that a plan counts on.
pub fn planned_gpus(target: &Target) -> Vec<DeviceInfo> {
    let gpu = |device: &Device| DeviceInfo {
        shared_bytes_per_block: device.shared_bytes_per_block,
        multiprocessors: device.multiprocessors,
        integrated: device.unified,
        ..emulated_gpu(device.cubin_arch, device.budget_bytes)
    };
    target.devices.iter().map(gpu).collect()
}

fn parse_gpu(text: &str) -> Result<DeviceInfo, &'static str> {
    let parse = |(arch, bytes): (&str, &str)| Some(emulated_gpu(arch.parse().ok()?, bytes.parse().ok()?));
    text.split_once(':').and_then(parse).ok_or("expected ARCH:BYTES")
}

fn parse_named_number(text: &str) -> Result<(String, u32), &'static str> {
    let parse = |(name, number): (&str, &str)| Some((name.to_owned(), number.parse().ok()?));
    text.split_once(':').and_then(parse).ok_or("expected NAME:NUMBER")
}
