//! Every operation as launches of CUDA kernels, which are compiled for one shape, weight type and GPU.

mod attention;
mod delta_net;
mod feed_forward;
mod kernel;
mod lowering;
mod mix;
mod offload;
mod paging;
mod peer;
mod products;
mod rows;
mod shortlist;
mod sources;
mod tuning;

pub use offload::{ExpertSource, lower_offloaded};
pub use peer::lower_peer;
pub use sources::HEADERS;

use lowering::Lowering;
use strata_plan::op::Op;
use strata_plan::{Access, BufferId, Count, Device, Extent};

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
pub fn begin(pass: &Pass, host_control: BufferId) -> Result<Call, Unsupported> {
    let mut no_scratch = |_: &str| pass.control;
    let from_host = Pass { control: host_control, ..*pass };
    let mut lowering = Lowering::new(&from_host, Vec::new(), &mut no_scratch);
    lowering.declare(pass.control, Extent::fixed(size_of::<strata_plan::abi::Control>() as u64));
    let mut call = lowering.kernel("begin", "begin", 32).write("DEVICE_CONTROL", pass.control).call([1, 1, 1])?;
    call.early = false;
    Ok(call)
}

/// The launches that carry out `op`, in order, on one queue.
pub fn lower(op: &Op, pass: &Pass, scratch: NewScratch) -> Result<Vec<Call>, Unsupported> {
    let lowering = &mut Lowering::new(pass, crate::accesses(op), scratch);
    match op {
        Op::Embed(op) => rows::embed(lowering, op),
        Op::Norm(op) => rows::norm(lowering, op.input, op.gain, op.epsilon, op.output).map(|call| vec![call]),
        Op::Mix(op) => mix::lower(lowering, op),
        Op::Project(op) => products::project(lowering, op.input, &op.products, op.scale, 1),
        Op::ProjectAdd(op) => products::project_add(lowering, op.input, op.matrix, op.update),
        Op::DeltaNet(op) => delta_net::lower(lowering, op),
        Op::Attention(op) => attention::lower(lowering, op),
        Op::FeedForward(op) => feed_forward::lower(lowering, op, None),
        Op::NgramGather(_) => Err(Unsupported("the n-gram table is read on the host".into())),
        Op::NgramAdd(op) => rows::ngram_add(lowering, op),
        Op::Pick(op) => rows::pick(lowering, op),
        Op::Shortlist(op) => shortlist::lower(lowering, op),
        Op::DraftInput(op) => rows::draft_input(lowering, op),
        Op::KeepHidden(op) => rows::keep_hidden(lowering, op),
    }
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
