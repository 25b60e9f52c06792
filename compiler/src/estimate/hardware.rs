//! The rates of a machine, from the catalogue and from what a machine of its kind usually has.

use crate::machine::CATALOGUE;
use strata_plan::{Cpu, Os, Target};

/// Two channels of DDR5.
const DESKTOP: (u32, f64) = (6, 60e9);
const SERVER: (u32, f64) = (16, 100e9);

#[derive(Clone, Debug)]
pub struct Hardware {
    pub gpus: Vec<Gpu>,
    pub host: Host,
}

/// Rates are nominal, and in bytes or operations a second.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub multiprocessors: f64,
    pub bandwidth: f64,
    /// Of one multiprocessor, for f16 with f32 sums.
    pub tensor_rate: f64,
    /// From pinned memory.
    pub link: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub cores: u32,
    pub bandwidth: f64,
    pub cpu: Cpu,
    pub os: Os,
}

impl Hardware {
    /// `cores` are those of the host, if it is this machine.
    pub fn of(target: &Target, cores: Option<u32>) -> Self {
        let architecture = |arch| CATALOGUE.architecture(arch).expect("a target has only known architectures");
        let is_server = target.devices.first().is_some_and(|device| architecture(device.arch).in_servers);
        let gpus = target.devices.iter().map(|device| {
            let known = architecture(device.arch);
            // A desktop board shares its sixteen lanes between two cards.
            let shares_lanes = target.devices.len() > 1 && !is_server;
            let has_eight_lanes = shares_lanes || device.multiprocessors <= known.eight_lanes_up_to;
            Gpu {
                multiprocessors: device.multiprocessors.max(1).into(),
                bandwidth: 1e9 * f64::from(device.gigabytes_per_second.max(1)),
                tensor_rate: 1e12 * known.teraflops_per_multiprocessor,
                link: 1e9 * known.link_gigabytes_per_second * if has_eight_lanes { 0.5 } else { 1.0 },
            }
        });
        let (usual_cores, bandwidth) = if is_server { SERVER } else { DESKTOP };
        let host = Host { cores: cores.unwrap_or(usual_cores), bandwidth, cpu: target.host.cpu, os: target.host.os };
        Self { gpus: gpus.collect(), host }
    }

    /// `6 cores, 60 GB/s of RAM and a link of 48 GB/s`.
    pub fn assumptions(&self) -> String {
        let (cores, ram) = (self.host.cores, self.host.bandwidth / 1e9);
        let cores = format!("{cores} {}", if cores == 1 { "core" } else { "cores" });
        match self.gpus.first() {
            Some(gpu) => format!("{cores}, RAM at {ram:.0} GB/s and PCIe at {:.0} GB/s", gpu.link / 1e9),
            None => format!("{cores} and RAM at {ram:.0} GB/s"),
        }
    }
}
