//! Every operation as launches of CUDA kernels, which are compiled for one shape, weight type and GPU.

use strata_plan::op::Op;
use strata_plan::{Access, BufferId, Count, Device, Extent};

/// The files that a kernel's source may include, by name.
pub const HEADERS: &[(&str, &str)] = &[];

/// The program that an operation is lowered for.
#[derive(Clone, Copy, Debug)]
pub struct Pass<'a> {
    pub device: &'a Device,
    pub checked: bool,
    /// A prompt chunk. Every other program is a graph, for at most `MAX_WINDOW` tokens.
    pub chunk: bool,
    pub capacity: u32,
    pub context: u32,
    /// The device's own copy of the control record.
    pub control: BufferId,
}

/// A whole translation unit with one entry point. Equal kernels need compiling only once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelSource {
    pub name: &'static str,
    pub variant: String,
    pub source: String,
    pub threads: u32,
    pub dynamic_shared_bytes: u32,
}

/// A launch step, but for the kernel's index in the plan.
#[derive(Clone, Debug)]
pub struct Call {
    pub kernel: KernelSource,
    pub grid: [Count; 3],
    pub scalars: [u32; 4],
    pub early: bool,
    pub traffic: Extent,
    pub flops_per_token: u64,
    pub accesses: Vec<Access>,
}

/// A shape that no kernel handles; the text names it and the limit.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

/// Names a new scratch buffer on the pass's device. Its accesses give its size.
pub type NewScratch<'a> = &'a mut dyn FnMut(&str) -> BufferId;

/// The launch that opens every program: it copies the host's control record to the device's.
pub fn begin(_pass: &Pass, _host_control: BufferId) -> Result<Call, Unsupported> {
    Err(Unsupported("no CUDA kernels are built in".into()))
}

/// The launches that carry out `op`, in order, on one queue.
pub fn lower(_op: &Op, _pass: &Pass, _scratch: NewScratch) -> Result<Vec<Call>, Unsupported> {
    Err(Unsupported("no CUDA kernels are built in".into()))
}

/// Has each of one queue's launches, given in order, fetch the weights of later ones into the L2 cache.
pub fn add_prefetches(_calls: &mut [&mut Call], _pass: &Pass) {}
