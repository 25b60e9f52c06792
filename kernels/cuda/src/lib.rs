//! Every operation as launches of CUDA kernels, which are compiled for one shape, weight type and GPU.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

mod attention;
mod delta_net;
mod encoder;
mod feed_forward;
mod flash;
mod gemm;
mod hyper_connection;
mod kernel;
mod lowering;
mod matmul;
mod offload;
mod paging;
mod peer;
mod rows;
mod sources;
mod top_k;
mod tuning;
mod watchdog;

pub use attention::attending_seconds;
pub use hyper_connection::fusable_norm;
pub use offload::{ExpertSource, Prediction, StagedExperts, lower_offloaded};
pub use peer::lower_peer;
pub use sources::HEADERS;
pub use tuning::{ENTRIES as TUNING_ENTRIES, Overrides as TuningOverrides};
pub use watchdog::LONGEST_LAUNCH_SECONDS;

use lowering::Lowering;
use strata_plan::abi::Abi;
use strata_plan::op::{Op, RmsNorm};
use strata_plan::{Access, BufferId, Count, Device, Extent, Precision, with_op};

/// The program that an operation is lowered for.
#[derive(Clone, Copy, Debug)]
pub struct Pass<'a> {
    pub device: &'a Device,
    pub tuning: &'a TuningOverrides,
    pub checked: bool,
    pub precision: Precision,
    /// A prefill chunk. Every other program is a graph of decode kernels, for at most `MAX_ROWS` tokens.
    pub prefill: bool,
    pub capacity: u32,
    /// These three as in [`strata_plan::Model`].
    pub context: u32,
    pub sequences: u32,
    pub pool: u32,
    /// The device's own copy of the control record.
    pub control: BufferId,
    /// The norm of this hyper-connection, if the operation before has taken it.
    pub finished_norm: Option<RmsNorm>,
    /// The norm of the next one, which this operation takes as it updates the residual; see [`fusable_norm`].
    pub next_norm: Option<RmsNorm>,
}

impl Pass<'_> {
    /// The control record with its table of rows.
    fn control_extent(&self) -> Extent {
        Extent::fixed(Abi::CURRENT.control_bytes(self.capacity))
    }

    /// A kernel that works on one sequence at a time has this many blocks along a dimension of its grid. Each looks at
    /// that row, and goes on only if a sequence starts there.
    fn sequence_starts(&self) -> u32 {
        if self.prefill || self.sequences == 1 { 1 } else { self.capacity }
    }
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
    pub dependent: bool,
    pub traffic: Extent,
    pub flops_per_token: u64,
    /// An upper estimate, for the most tokens at the end of the context.
    pub seconds: f64,
    pub accesses: Vec<Access>,
}

/// A shape that no kernel handles; the text names it and the limit.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

/// Names a new scratch buffer on the pass's device. Its accesses give its size.
pub type NewScratch<'a> = &'a mut dyn FnMut(&str) -> BufferId;

/// The launch that opens every program: it copies the host's control record and rows to the device's.
pub fn begin(pass: &Pass, host_control: BufferId) -> Result<Call, Unsupported> {
    let mut no_scratch = |_: &str| pass.control;
    let from_host = Pass { control: host_control, ..*pass };
    let mut lowering = Lowering::new(&from_host, &mut no_scratch);
    lowering.declare(pass.control, pass.control_extent());
    let (threads, pieces) = (64, (pass.control_extent().fixed / 16) as u32);
    let kernel = lowering.kernel("begin", "begin", threads).write("DEVICE_CONTROL", pass.control);
    let mut call = kernel.call([pieces.div_ceil(threads), 1, 1])?;
    call.dependent = false;
    Ok(call)
}

/// The launches that carry out `op`, in order, on one queue.
pub fn lower(op: &Op, pass: &Pass, scratch: NewScratch) -> Result<Vec<Call>, Unsupported> {
    let lowering = &mut Lowering::of(op, pass, scratch);
    with_op!(op, |op| op.lower(lowering))
}

/// An operation's launches.
trait Lower {
    fn lower(&self, lowering: &mut Lowering) -> Calls;
}

type Calls = Result<Vec<Call>, Unsupported>;

fn require_multiple(what: &str, value: u32, unit: u32) -> Result<(), Unsupported> {
    require(value > 0 && value.is_multiple_of(unit), || format!("{what} is {value}, not a multiple of {unit}"))
}

fn require_at_most(what: &str, value: u32, most: u32) -> Result<(), Unsupported> {
    require(value <= most, || format!("{what} is {value}, above {most}"))
}

fn require(holds: bool, cause: impl FnOnce() -> String) -> Result<(), Unsupported> {
    if holds {
        Ok(())
    } else {
        Err(Unsupported(format!("{}, which the GPU kernels cannot run; use --gpu none", cause())))
    }
}
