//! Compares this machine with the one that the plan was made for, before any weight is loaded.

use crate::driver::{self, DeviceInfo};
use crate::{Error, Result};
use strata_command::units::{size, size_and_bytes};
use strata_plan::{Cpu, Device, Place, Plan, Target};

/// A GPU of this machine.
#[derive(Clone, Debug)]
pub struct Card {
    pub ordinal: u32,
    pub info: DeviceInfo,
}

impl Card {
    /// As `nvidia-smi -L` prints it.
    fn uuid(&self) -> String {
        let hex: String = self.info.uuid.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    /// An index, or the start of a UUID.
    fn answers_to(&self, name: &str) -> bool {
        if name.len() < 4 {
            return name.parse() == Ok(self.ordinal);
        }
        let bare = |uuid: &str| uuid.to_ascii_lowercase().trim_start_matches("gpu-").to_owned();
        !bare(name).is_empty() && bare(&self.uuid()).starts_with(&bare(name))
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let DeviceInfo { name, arch, total_bytes, .. } = &self.info;
        write!(formatter, "GPU {} ({name}, sm_{arch}, {} MiB, {})", self.ordinal, total_bytes >> 20, self.uuid())
    }
}

pub fn rebuild_advice(target: &Target, gpu: &str) -> String {
    let split = if target.devices.len() > 1 && gpu.starts_with("auto") { " --split auto" } else { "" };
    format!("build a plan for this machine with `{} --gpu {gpu}{split}`", target.build_command)
}

/// Follows "free memory" in a message.
pub const PAGE_FILE_ADVICE: &str = if cfg!(windows) { ", enlarge the page file" } else { "" };

/// The card for each planned device: those that `wanted` names, or else the first that suit.
pub fn choose_cards(target: &Target, found: Vec<DeviceInfo>, wanted: &[String]) -> Result<Vec<Card>> {
    let cards: Vec<_> = (0..).zip(found).map(|(ordinal, info)| Card { ordinal, info }).collect();
    let inventory = match cards.as_slice() {
        [] => "no GPU".to_owned(),
        cards => cards.iter().map(Card::to_string).collect::<Vec<_>>().join(" and "),
    };
    let advice = rebuild_advice(target, if cards.is_empty() { "none" } else { "auto" });
    let mut chosen: Vec<Card> = Vec::new();
    for (index, device) in target.devices.iter().enumerate() {
        let needs = format!("the plan's device {index} ({}) has cubins for sm_{} only", device.name, device.cubin_arch);
        let card = match wanted.get(index) {
            Some(name) => match cards.iter().filter(|card| card.answers_to(name)).collect::<Vec<_>>()[..] {
                [card] if card.info.arch == device.cubin_arch => Ok(card),
                [card] => Err(format!("{needs}, and --devices gives it {card}; name another, or {advice}")),
                _ => Err(format!("`{name}` in --devices does not name one GPU; this machine has {inventory}")),
            },
            None => first_suitable(device, &cards, &chosen, &target.devices[index + 1..]).ok_or_else(|| {
                let taken = cards.iter().any(|card| card.info.arch == device.cubin_arch);
                let sharing = if taken { "share a card with --devices, or " } else { "" };
                format!("{needs}, and this machine has {inventory}; {sharing}{advice}")
            }),
        };
        chosen.push(card.map_err(Error::Unfit)?.clone());
    }
    Ok(chosen)
}

/// Leaves the larger cards to any `later` device of the same architecture that needs more than this one.
fn first_suitable<'a>(device: &Device, cards: &'a [Card], taken: &[Card], later: &[Device]) -> Option<&'a Card> {
    let free = cards.iter().filter(|card| taken.iter().all(|other| other.ordinal != card.ordinal));
    let yields =
        later.iter().any(|other| other.cubin_arch == device.cubin_arch && other.budget_bytes > device.budget_bytes);
    free.filter(|card| card.info.arch == device.cubin_arch).min_by_key(|card| {
        (device.budget_bytes.saturating_sub(card.info.total_bytes), yields.then_some(card.info.total_bytes >> 30))
    })
}

/// Cubins run on any driver of their compiler's major version, or a later one.
pub fn check_driver(target: &Target, version: u32) -> Result<()> {
    match target.nvrtc {
        Some((major, minor)) if version / 1000 < major => Err(Error::Unfit(format!(
            "the plan's cubins come from NVRTC {major}.{minor} and need a driver for CUDA {major}.0 or later, but this \
             one is for CUDA {}; update the driver, or build the plan again with NVRTC 12.9",
            driver::release(version)
        ))),
        _ => Ok(()),
    }
}

pub fn check_cpu(target: &Target, found: Cpu) -> Result<()> {
    let describe = |cpu| match cpu {
        Cpu::X86_64 => ("x86-64", ""),
        Cpu::X86_64V3 => ("x86-64-v3", " (AVX2)"),
        Cpu::X86_64V4 => ("x86-64-v4", " (AVX-512)"),
        Cpu::Aarch64 => ("aarch64", ""),
    };
    let ((planned, features), (name, _)) = (describe(target.host.cpu), describe(found));
    if target.accepts(found) {
        return Ok(());
    }
    Err(Error::Unfit(format!(
        "the plan is for an {planned} CPU{features}, and this one is {name}; build it again with `--cpu {name}`"
    )))
}

/// A card that shares the host's memory counts here, since its driver takes file cache for used memory.
pub fn check_ram(plan: &Plan, cards: &[Card]) -> Result<()> {
    let ram = strata_system::ram()
        .map_err(|error| Error::Unfit(format!("cannot tell how much memory this machine has: {error}")))?;
    let integrated = cards.iter().enumerate().filter(|(_, card)| card.info.integrated);
    let shared: u64 = integrated.map(|(device, _)| plan.bytes_in(Place::Gpu { device: device as u32 })).sum();
    let needed = plan.host_bytes() + shared;
    if needed <= ram.available_bytes {
        return Ok(());
    }
    Err(Error::Unfit(format!(
        "the plan needs {} of RAM{}, and {} of {} is available to this process, file cache included; \
         free {}, or build the plan again with `--ram {}MiB`",
        size_and_bytes(needed),
        if shared > 0 { " for the host and the GPU together" } else { "" },
        size_and_bytes(ram.available_bytes),
        size_and_bytes(ram.total_bytes),
        size_and_bytes(needed - ram.available_bytes),
        ram.available_bytes >> 20
    )))
}

/// Windows backs VRAM with RAM or the page file too. That may grow, so a shortage is only a warning.
pub fn commit_warning(plan: &Plan, available_bytes: u64) -> Option<String> {
    let devices = (0..plan.target.devices.len() as u32).map(|device| plan.device_bytes(device));
    let needed = plan.host_bytes() + devices.sum::<u64>();
    (needed > available_bytes).then(|| {
        format!(
            "warning: Windows counts the plan's RAM and VRAM, {} together, against its commit limit, of which {} is left; \
             if the page file cannot grow by {}, the start will fail",
            size(needed),
            size(available_bytes),
            size(needed - available_bytes)
        )
    })
}

/// `free_bytes` is what each planned device's card has left once its context and modules are in place.
pub fn check_vram(plan: &Plan, cards: &[Card], free_bytes: &[u64]) -> Result<()> {
    let sharing = |card: &Card| (0..).zip(cards).filter(|(_, other)| other.ordinal == card.ordinal).collect::<Vec<_>>();
    let needed =
        |card: &Card| sharing(card).iter().map(|&(device, _)| plan.bytes_in(Place::Gpu { device })).sum::<u64>();
    let is_short = |(card, free): &(&Card, &u64)| needed(card) > **free && !card.info.integrated;
    let Some((card, &free)) = cards.iter().zip(free_bytes).find(is_short) else { return Ok(()) };
    let budget =
        |(card, free): (&Card, &u64)| format!("sm_{}:{}MiB", card.info.arch, (free >> 20) / sharing(card).len() as u64);
    Err(Error::Unfit(format!(
        "the plan needs {} of VRAM besides the driver's own, and {card} has {} free; stop other programs on it to \
         free {}, or {}",
        size_and_bytes(needed(card)),
        size_and_bytes(free),
        size_and_bytes(needed(card) - free),
        rebuild_advice(&plan.target, &cards.iter().zip(free_bytes).map(budget).collect::<Vec<_>>().join(","))
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use strata_plan::{Host, Os, Precision};

    fn target(archs: &[u32], cpu: Cpu) -> Target {
        let device = |&arch| Device {
            name: "Planned".into(),
            arch,
            cubin_arch: arch,
            multiprocessors: 1,
            shared_bytes_per_block: 0,
            gigabytes_per_second: 1,
            unified: false,
            budget_bytes: 11 << 30,
            overhead_bytes: 0,
        };
        Target {
            devices: archs.iter().map(device).collect(),
            host: Host { os: Os::Linux, cpu, budget_bytes: 0, pinned_budget_bytes: 0, overhead_bytes: 0 },
            precision: Precision::Fast,
            checked: false,
            nvrtc: Some((13, 1)),
            build_command: "stratac build m.gguf".into(),
        }
    }

    fn choose(archs: &[u32], wanted: &[&str]) -> Result<Vec<u32>> {
        let card = |(arch, gibibytes, tag): (u32, u64, u8)| DeviceInfo {
            name: "Found".into(),
            uuid: [tag; 16],
            arch,
            multiprocessors: 1,
            shared_bytes_per_block: 0,
            total_bytes: gibibytes << 30,
            integrated: false,
        };
        let found = [(120, 16, 0xa0), (86, 8, 0x12), (86, 12, 0xc2)].map(card).to_vec();
        let wanted: Vec<_> = wanted.iter().map(|&name| name.to_owned()).collect();
        Ok(choose_cards(&target(archs, Cpu::X86_64), found, &wanted)?.iter().map(|card| card.ordinal).collect())
    }

    #[test]
    fn cards_are_chosen_by_architecture_size_index_or_uuid() {
        assert_eq!(choose(&[86, 120, 86], &[]).unwrap(), [2, 0, 1]);
        assert_eq!(choose(&[86, 86], &["1", "1"]).unwrap(), [1, 1]);
        assert_eq!(choose(&[86, 86], &["GPU-C2c2c2c2-c2", "12121212"]).unwrap(), [2, 1]);
    }

    #[test]
    fn a_near_architecture_is_refused_with_both_cards_and_the_command() {
        let error = choose(&[121], &[]).unwrap_err();
        assert_eq!(error.exit_code(), 4);
        for part in ["Planned", "sm_121", "Found", "sm_120", "GPU-a0a0a0a0-a0a0-", "`stratac build m.gguf --gpu auto`"]
        {
            assert!(error.to_string().contains(part), "{error}");
        }
        assert!(choose(&[86], &["0"]).unwrap_err().to_string().contains("gives it GPU 0"));
        assert!(choose(&[86], &["7"]).unwrap_err().to_string().contains("`7`"));
        assert!(choose(&[120, 120], &[]).unwrap_err().to_string().contains("share a card"));
    }

    #[test]
    fn an_older_driver_or_a_lesser_cpu_is_refused() {
        let target = target(&[], Cpu::X86_64V3);
        assert!(check_driver(&target, 13000).is_ok());
        assert!(check_driver(&target, 12090).unwrap_err().to_string().contains("CUDA 12.9"));
        assert!(check_cpu(&target, Cpu::X86_64V3).is_ok() && check_cpu(&target, Cpu::X86_64V4).is_ok());
        assert!(check_cpu(&target, Cpu::X86_64).unwrap_err().to_string().contains("AVX2"));
        assert!(check_cpu(&target, Cpu::Aarch64).is_err());
    }
}
