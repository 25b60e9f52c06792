//! The data in `catalogue.toml`.

use serde::{Deserialize, Serialize};
use std::sync::LazyLock;
use strata_command::units::{KIB, MIB};
use strata_plan::{Device, Os};

pub static CATALOGUE: LazyLock<Catalogue> = LazyLock::new(|| {
    let mut catalogue: Catalogue = toml::from_str(include_str!("catalogue.toml")).expect("the catalogue is valid");
    catalogue.cards.extend(catalogue.series.iter().flat_map(Series::cards));
    catalogue
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Catalogue {
    pub driver: DriverCosts,
    reserve_mib: Reserves,
    pub architectures: Vec<Architecture>,
    /// The reference cards, and then those of each series.
    pub cards: Vec<Card>,
    series: Vec<Series>,
    pub unsupported: Vec<Unsupported>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Series {
    arch: u32,
    #[serde(default)]
    display: bool,
    #[serde(default)]
    ecc: bool,
    cards: Vec<(String, u64, u32, u32)>,
}

impl Series {
    fn cards(&self) -> impl Iterator<Item = Card> {
        self.cards.iter().map(|(name, nominal_gb, multiprocessors, gigabytes_per_second)| {
            let (linux_mib, windows_mib) = estimated_totals(nominal_gb * if self.ecc { 960 } else { 1024 });
            Card {
                name: name.clone(),
                aliases: Vec::new(),
                arch: self.arch,
                nominal_gb: *nominal_gb,
                linux_mib,
                windows_mib: self.display.then_some(windows_mib),
                multiprocessors: *multiprocessors,
                gigabytes_per_second: *gigabytes_per_second,
                display: self.display,
                unified: false,
                estimated: true,
                minor: true,
            }
        })
    }
}

/// What CUDA reports of this many MiB under Linux and under Windows: just below each total that has been seen.
pub fn estimated_totals(mib: u64) -> (u64, u64) {
    ((mib * 98 / 100).saturating_sub(330), mib * 992 / 1000)
}

#[derive(Deserialize)]
pub struct Unsupported {
    pub arch: u32,
    pub names: Vec<String>,
}

#[derive(Deserialize)]
pub struct DriverCosts {
    context_mib: u64,
    pub stack_bytes: u32,
    module_kib: u64,
    graph_step_kib: u64,
    margin_mib: u64,
}

#[derive(Deserialize)]
struct Reserves {
    linux: Reserve,
    windows: Reserve,
}

#[derive(Deserialize)]
struct Reserve {
    display: u64,
    headless: u64,
}

#[derive(Deserialize)]
pub struct Architecture {
    pub arch: u32,
    pub shared_bytes_per_block: u32,
    threads_per_multiprocessor: u64,
    pub teraflops_per_multiprocessor: f64,
    pub link_gigabytes_per_second: f64,
    /// Cards with at most this many multiprocessors have half the lanes.
    #[serde(default)]
    pub eight_lanes_up_to: u32,
    #[serde(default)]
    pub in_servers: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    pub name: String,
    #[serde(default)]
    pub aliases: Vec<String>,
    pub arch: u32,
    /// The size on the box.
    pub nominal_gb: u64,
    pub linux_mib: u64,
    pub windows_mib: Option<u64>,
    pub multiprocessors: u32,
    pub gigabytes_per_second: u32,
    #[serde(default)]
    pub display: bool,
    #[serde(default)]
    pub unified: bool,
    #[serde(default)]
    pub estimated: bool,
    /// Not a reference card, so it is meant only where none of those could be.
    #[serde(skip)]
    pub minor: bool,
}

impl Card {
    pub fn total_bytes(&self, os: Os) -> u64 {
        self.windows_mib.filter(|_| os == Os::Windows).unwrap_or(self.linux_mib) * MIB
    }
}

impl Catalogue {
    pub fn architecture(&self, arch: u32) -> Option<&Architecture> {
        self.architectures.iter().find(|known| known.arch == arch)
    }

    /// Why there is no plan for `subject`, a GPU of an architecture that is not in the catalogue.
    pub fn refusal(&self, subject: &str, arch: u32) -> String {
        let known: Vec<_> = self.architectures.iter().map(|known| format!("sm_{}", known.arch)).collect();
        let cause = match arch {
            60..70 => " (Pascal), which is too old: the kernels need an RTX card, a GTX 16, a V100 or later. They are",
            ..60 => ", which is too old: the kernels need an RTX card, a GTX 16, a V100 or later. They are",
            _ => ", and the kernels are",
        };
        format!("{subject} is sm_{arch}{cause} only for {}. --gpu none runs on the CPU", known.join(", "))
    }

    pub fn reserve_bytes(&self, os: Os, display: bool) -> u64 {
        let reserve = if os == Os::Windows { &self.reserve_mib.windows } else { &self.reserve_mib.linux };
        MIB * if display { reserve.display } else { reserve.headless }
    }

    /// What the driver takes on `device` for its context and the threads' stacks.
    pub fn context_bytes(&self, device: &Device, stack_bytes: u32) -> u64 {
        let threads = self.architecture(device.arch).map_or(0, |known| known.threads_per_multiprocessor);
        (self.driver.context_mib + self.driver.margin_mib) * MIB
            + u64::from(device.multiprocessors) * threads * u64::from(stack_bytes)
    }

    /// What it takes for modules and graphs.
    pub fn program_bytes(&self, modules: usize, graph_steps: usize) -> u64 {
        (modules as u64 * self.driver.module_kib + graph_steps as u64 * self.driver.graph_step_kib) * KIB
    }
}
