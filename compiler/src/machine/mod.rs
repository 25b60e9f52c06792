//! From the options to a target with budgets.
//!
//! Budgets come from totals and never from what is free just now, so that the same inputs give the same plan.

mod catalogue;
mod names;
#[allow(unsafe_code, reason = "calls the driver")]
mod probe;

pub use catalogue::{CATALOGUE, Card};
pub use names::{other_sizes, typed};
pub use probe::local_cards;

use crate::options::{self, Machine, Settings, spelling};
use crate::{Error, Result};
use names::{Budget, Gpu};
use strata_command::units::{GIB, MIB, size};
use strata_plan::{Cpu, Device, Host, Os, Precision, Target};

/// The runtime's code, threads and connections, and the requests that it serves.
const PROCESS_BYTES: u64 = 96 * MIB + strata_command::requests::REQUEST_BYTES;
/// The tokenizer's tables and the sampler's rows, for each token of the vocabulary.
const BYTES_PER_TOKEN: u64 = 512;
/// The driver's own host memory, and the staging through which weights are loaded.
const HOST_BYTES_PER_GPU: u64 = 512 * MIB;
/// Under WDDM, more than this mapped into two contexts has left the driver refusing allocations.
const PINNED_BYTES_WITH_SEVERAL_GPUS: u64 = 8 * GIB;

/// The target for a model with this vocabulary. Its devices' overheads are left to the fit, which knows the kernels.
pub fn target(settings: &Settings, vocabulary: u32, build_command: &str) -> Result<Target> {
    let cubin_arch = settings.cubin_arch.as_deref().map(|text| {
        let arch = names::parse_arch(text).unwrap_or_else(|| Err("expected an architecture such as sm_90".into()));
        arch.map_err(|cause| Error::Usage(format!("--cubin-arch {text}: {cause}")))
    });
    let (devices, mut host) = resolve(&settings.machine, cubin_arch.transpose()?, settings.split.is_some())?;
    host.overhead_bytes =
        PROCESS_BYTES + BYTES_PER_TOKEN * u64::from(vocabulary) + HOST_BYTES_PER_GPU * devices.len() as u64;
    Ok(Target {
        devices,
        host,
        precision: settings.precision.map_or(Precision::Fast, Into::into),
        checked: settings.checked == Some(true),
        nvrtc: None,
        build_command: build_command.into(),
    })
}

/// `RTX 5080 (sm_120), windows, x86-64-v3`.
pub fn describe(target: &Target) -> String {
    let devices = target.devices.iter().map(|device| match (device.arch, device.cubin_arch) {
        (arch, cubin_arch) if arch == cubin_arch => format!("{} (sm_{arch})", device.name),
        (arch, cubin_arch) => format!("{} (sm_{arch}, assembled for sm_{cubin_arch})", device.name),
    });
    let gpus = if target.devices.is_empty() { "no GPU".into() } else { devices.collect::<Vec<_>>().join(" + ") };
    format!(
        "{gpus}, {}, {}",
        spelling(options::Os::from(target.host.os)),
        spelling(options::Cpu::from(target.host.cpu))
    )
}

/// The target of these options with only some of its devices, in this order.
pub fn with_devices(target: &Target, machine: &Machine, chosen: &[usize]) -> Result<Target> {
    let mut part =
        Target { devices: chosen.iter().map(|&index| target.devices[index].clone()).collect(), ..target.clone() };
    part.host.overhead_bytes -= HOST_BYTES_PER_GPU * (target.devices.len() - chosen.len()) as u64;
    let ram = machine.ram.map_or_else(local_ram, Ok)?;
    part.host.pinned_budget_bytes = pinnable(machine, ram, part.host.os, chosen.len()).min(part.host.budget_bytes);
    Ok(part)
}

/// Windows stops pinning a little short of half of RAM; Linux stalls when most of it is pinned.
fn pinnable(machine: &Machine, ram: u64, os: Os, gpus: usize) -> u64 {
    machine.pin.unwrap_or(match os {
        Os::Windows if gpus > 1 => (ram / 5 * 2).min(PINNED_BYTES_WITH_SEVERAL_GPUS),
        Os::Windows => ram / 5 * 2,
        Os::Linux => ram / 4 * 3,
    })
}

/// The devices and the host that the options describe, with this machine's wherever they say nothing.
/// Of this machine's GPUs it takes the largest, or `several`: all that are supported.
pub fn resolve(machine: &Machine, cubin_arch: Option<u32>, several: bool) -> Result<(Vec<Device>, Host)> {
    let named = machine.gpu.as_deref().unwrap_or("auto");
    let gpus = gpus(named, several)?;
    if gpus.is_empty() && cubin_arch.is_some() {
        return Err(Error::Usage("--cubin-arch needs a GPU to plan for; name one with --gpu".into()));
    }
    let pool = gpus.iter().find(|gpu| gpu.card.unified);
    // Variants that are only being tried on another GPU run on that GPU's host.
    let implied = pool.filter(|gpu| cubin_arch.is_none_or(|arch| arch == gpu.card.arch));
    let os = machine.os.map_or(if implied.is_some() { Os::Linux } else { strata_system::driver_os() }, Into::into);
    let cpu = machine.cpu.map_or(if implied.is_some() { Cpu::Aarch64 } else { strata_system::cpu_level() }, Into::into);
    if let Some(gpu) = implied
        && ((os, cpu) != (Os::Linux, Cpu::Aarch64) || gpus.len() > 1)
    {
        return Err(Error::Usage(format!(
            "the {} is the only GPU of an aarch64 Linux machine; leave out --os, --cpu and any other GPU",
            gpu.card.name
        )));
    }

    let ram = match (machine.ram, pool) {
        (Some(ram), Some(gpu)) => ram.min(gpu.card.total_bytes(os)),
        (Some(ram), None) => ram,
        (None, Some(gpu)) => gpu.card.total_bytes(os),
        (None, None) => local_ram()?,
    };
    let budget_bytes = match pool {
        // Overfilling a shared pool hangs the machine, and as little as 102 of its 120 GiB is free after boot.
        Some(gpu) => capped(gpu.memory, ram - (ram / 6).min(18 * GIB)),
        None if os == Os::Windows => ram - (ram / 4).min(6 * GIB),
        None => ram - (ram / 8).min(4 * GIB),
    };
    if let Some(pin) = machine.pin.filter(|&pin| pin > ram) {
        let (pin, ram) = (size(pin), size(ram));
        return Err(Error::Usage(format!("--pin {pin} is more than the {ram} of RAM; lower it, or raise --ram")));
    }
    let pin = pinnable(machine, ram, os, gpus.len());
    let host = Host { os, cpu, budget_bytes, pinned_budget_bytes: pin.min(budget_bytes), overhead_bytes: 0 };
    // The driver knows which cards drive a display. Of cards that are only named, the first is taken to.
    let display = |index, gpu: &Gpu| gpu.card.display && (index == 0 || is_auto(named));
    let devices = gpus.iter().enumerate().map(|(index, gpu)| device(gpu, display(index, gpu), &host, cubin_arch));
    Ok((devices.collect::<Result<_>>()?, host))
}

fn device(Gpu { card, memory }: &Gpu, display: bool, host: &Host, cubin_arch: Option<u32>) -> Result<Device> {
    let architecture = CATALOGUE
        .architecture(card.arch)
        .ok_or_else(|| Error::Unfit(CATALOGUE.refusal(&format!("the {}", card.name), card.arch)))?;
    let whole = card.total_bytes(host.os).saturating_sub(CATALOGUE.reserve_bytes(host.os, display));
    Ok(Device {
        name: card.name.clone(),
        arch: card.arch,
        cubin_arch: cubin_arch.unwrap_or(card.arch),
        multiprocessors: card.multiprocessors,
        shared_bytes_per_block: architecture.shared_bytes_per_block,
        gigabytes_per_second: card.gigabytes_per_second,
        unified: card.unified,
        budget_bytes: if card.unified { host.budget_bytes } else { capped(*memory, whole) },
        overhead_bytes: 0,
    })
}

fn capped(memory: Budget, whole: u64) -> u64 {
    match memory {
        Budget::Whole => whole,
        Budget::AtMost(cap) => cap.min(whole),
        Budget::Exactly(bytes) => bytes,
    }
}

/// Whether `--gpu` asks for this machine's own.
pub fn is_auto(gpus: &str) -> bool {
    gpus.split(':').next().is_some_and(|name| name.trim().eq_ignore_ascii_case("auto"))
}

fn gpus(text: &str, several: bool) -> Result<Vec<Gpu>> {
    let usage = |cause| Error::Usage(format!("--gpu {text}: {cause}"));
    if ["none", "cpu"].iter().any(|word| text.trim().eq_ignore_ascii_case(word)) {
        return Ok(Vec::new());
    }
    if !is_auto(text) {
        return text.split(',').map(|gpu| names::parse_gpu(gpu).map_err(usage)).collect();
    }
    let memory = names::split_memory(text).map_err(usage)?.1.map_or(Budget::Whole, Budget::AtMost);
    let cards = local_cards()
        .map_err(|cause| Error::Unfit(format!("{cause}; see what nvidia-smi says, name a GPU, or use --gpu none")))?;
    let supported: Vec<_> = cards.iter().filter(|card| CATALOGUE.architecture(card.arch).is_some()).collect();
    if several && supported.len() > 1 {
        return Ok(supported.into_iter().map(|card| Gpu { card: card.clone(), memory }).collect());
    }
    let best = cards.iter().rev().max_by_key(|card| (CATALOGUE.architecture(card.arch).is_some(), card.linux_mib));
    Ok(best.map(|card| Gpu { card: card.clone(), memory }).into_iter().collect())
}

fn local_ram() -> Result<u64> {
    let ram = strata_system::ram()
        .map_err(|error| Error::Usage(format!("cannot tell how much RAM this machine has ({error}); give --ram")))?;
    // The total moves by a few pages from one boot to the next.
    Ok(ram.total_bytes / (64 * MIB) * (64 * MIB))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(gpu: &str, os: options::Os) -> Machine {
        Machine { gpu: Some(gpu.into()), ram: Some(64 * GIB), os: Some(os), ..Machine::default() }
    }

    fn budgets_mib(gpu: &str, os: options::Os) -> Vec<u64> {
        resolve(&machine(gpu, os), None, false).unwrap().0.iter().map(|device| device.budget_bytes / MIB).collect()
    }

    #[test]
    fn a_card_keeps_a_reserve_by_os_and_a_cap_does_not() {
        assert_eq!(budgets_mib("sm_86:12GB", options::Os::Linux), [11906 - 768]);
        assert_eq!(budgets_mib("rtx3060, rtx3060", options::Os::Windows), [12287 - 1536, 12287 - 1024]);
        assert_eq!(budgets_mib("h100:11GiB,sm_86:7GiB", options::Os::Linux), [11 * 1024, 7 * 1024]);
        assert_eq!(budgets_mib("rtx3060:11.9GiB", options::Os::Linux), [11906 - 768]);
    }

    #[test]
    fn an_unlisted_card_keeps_the_reserve_of_a_listed_one() {
        for os in [options::Os::Linux, options::Os::Windows] {
            assert_eq!(budgets_mib("sm_86-20GB", os), budgets_mib("RTX A4500", os));
        }
        assert_eq!(budgets_mib("sm_75-22GB", options::Os::Windows), [22_347 - 1536]);
    }

    #[test]
    fn windows_pins_less_for_two_gpus_than_for_one_of_them() {
        let pinned = |os, pin, chosen: &[usize]| {
            let settings = Settings { machine: Machine { pin, ..machine("3090,3090", os) }, ..Settings::default() };
            let pair = target(&settings, 1000, "").unwrap();
            assert_eq!(with_devices(&pair, &settings.machine, &[0, 1]).unwrap(), pair);
            with_devices(&pair, &settings.machine, chosen).unwrap().host.pinned_budget_bytes / GIB
        };
        assert_eq!([&[0, 1][..], &[1]].map(|chosen| pinned(options::Os::Windows, None, chosen)), [8, 25]);
        assert_eq!(pinned(options::Os::Windows, Some(20 * GIB), &[0, 1]), 20);
        assert_eq!(pinned(options::Os::Linux, None, &[0, 1]), 48);
    }

    #[test]
    fn windows_leaves_less_ram_and_pins_under_half() {
        let host = |os| resolve(&machine("none", os), None, false).unwrap().1;
        let (linux, windows) = (host(options::Os::Linux), host(options::Os::Windows));
        assert_eq!((linux.budget_bytes, linux.pinned_budget_bytes), (60 * GIB, 48 * GIB));
        assert_eq!(windows.budget_bytes, 58 * GIB);
        assert!(windows.pinned_budget_bytes < 28 * GIB);
        assert!(resolve(&Machine { pin: Some(65 * GIB), ..machine("none", options::Os::Linux) }, None, false).is_err());
    }

    #[test]
    fn a_gb10_is_one_pool_on_aarch64_linux() {
        let (devices, host) =
            resolve(&Machine { gpu: Some("sm_121".into()), ..Machine::default() }, None, false).unwrap();
        assert_eq!((host.os, host.cpu, host.budget_bytes), (Os::Linux, Cpu::Aarch64, 122_502 * MIB - 18 * GIB));
        assert!(devices[0].unified && devices[0].budget_bytes == host.budget_bytes);
        assert!(resolve(&machine("sm_121", options::Os::Windows), None, false).is_err());
    }

    #[test]
    fn an_empty_context_on_an_h100_takes_what_was_measured() {
        let (devices, _) = resolve(&machine("h100", options::Os::Linux), None, false).unwrap();
        assert_eq!(CATALOGUE.context_bytes(&devices[0], CATALOGUE.driver.stack_bytes), (526 + 64) * MIB);
    }
}
