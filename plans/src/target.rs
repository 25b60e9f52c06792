//! The machine that a plan was made for.

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// Empty in a CPU plan.
    pub devices: Vec<Device>,
    pub host: Host,
    pub precision: Precision,
    /// Kernels test every access against its declaration.
    pub checked: bool,
    /// Major and minor version of the NVRTC that made the cubins.
    pub nvrtc: Option<(u32, u32)>,
    /// The command that built the plan, without its `--gpu`, for errors that tell how to build another.
    pub build_command: String,
}

impl Target {
    /// Whether the plan may run on a host with this CPU.
    pub fn accepts(&self, cpu: Cpu) -> bool {
        // A plan made with `--cubin-arch` is meant to be tried on a machine other than its own.
        let trial = self.devices.iter().any(|device| device.arch != device.cubin_arch);
        let higher =
            matches!((self.host.cpu, cpu), (Cpu::X86_64, Cpu::X86_64V3) | (Cpu::X86_64 | Cpu::X86_64V3, Cpu::X86_64V4));
        trial || higher || self.host.cpu == cpu
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub name: String,
    /// Compute capability, 86 for `sm_86`. It chose the kernel variants and the limits.
    pub arch: u32,
    /// What the cubins were assembled for, and so the only GPU that they run on. Differs from `arch` by `--cubin-arch`.
    pub cubin_arch: u32,
    pub multiprocessors: u32,
    /// The most that one block may opt in to.
    pub shared_bytes_per_block: u32,
    pub gigabytes_per_second: u32,
    /// Shares one pool with the host; both budgets are then that pool's.
    pub unified: bool,
    pub budget_bytes: u64,
    /// What the driver takes for its context, modules and graphs. The planned bytes are this plus the device's arenas.
    pub overhead_bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub os: Os,
    pub cpu: Cpu,
    pub budget_bytes: u64,
    pub pinned_budget_bytes: u64,
    /// The process itself, its tokenizer and its staging for loading.
    /// The planned bytes are this, the host and pinned arenas, and the hashed weights in mapped arenas.
    pub overhead_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Os {
    Linux,
    Windows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    X86_64,
    X86_64V3,
    X86_64V4,
    Aarch64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Products may round their activations to 8 bits, with a scale for every 32.
    Fast,
    /// Activations keep at least 16 bits.
    Float,
}
