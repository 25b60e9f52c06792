//! The data in `catalogue.toml`.

use serde::{Deserialize, Serialize};
use std::sync::LazyLock;
use strata_command::units::{KIB, MIB};
use strata_plan::{Device, Os};

pub static CATALOGUE: LazyLock<Catalogue> =
    LazyLock::new(|| toml::from_str(include_str!("catalogue.toml")).expect("the built-in catalogue is valid"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Catalogue {
    pub driver: DriverCosts,
    reserve_mib: Reserves,
    pub architectures: Vec<Architecture>,
    pub cards: Vec<Card>,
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

    pub fn architecture_names(&self) -> String {
        self.architectures.iter().map(|known| format!("sm_{}", known.arch)).collect::<Vec<_>>().join(", ")
    }

    pub fn reserve_bytes(&self, os: Os, display: bool) -> u64 {
        let reserve = if os == Os::Windows { &self.reserve_mib.windows } else { &self.reserve_mib.linux };
        MIB * if display { reserve.display } else { reserve.headless }
    }

    /// What the driver takes on `device` for its context, thread stacks, modules and graphs.
    pub fn driver_bytes(&self, device: &Device, stack_bytes: u32, modules: usize, graph_steps: usize) -> u64 {
        let threads = self.architecture(device.arch).map_or(0, |known| known.threads_per_multiprocessor);
        (self.driver.context_mib + self.driver.margin_mib) * MIB
            + u64::from(device.multiprocessors) * threads * u64::from(stack_bytes)
            + (modules as u64 * self.driver.module_kib + graph_steps as u64 * self.driver.graph_step_kib) * KIB
    }
}
