//! Every operation on the CPU.

mod activations;
mod attend;
mod attention;
mod check;
mod delta_net;
mod experts;
mod feed_forward;
mod indexer;
mod kv_row;
mod memory;
mod mix;
mod multiply;
mod ngram;
mod parts;
mod pool;
mod project;
mod rank;
mod residual;
mod ring;
mod rope;
mod scratch;
mod softmax;
#[cfg(test)]
mod tests;
mod vector;

pub use crate::simd::InstructionSet;
pub use check::check;
pub use experts::ExpertJob;
pub use memory::Memory;

use crate::simd::Supported;
use crate::weights::tile::Line;
use memory::Buffers;
use pool::Pool;
use scratch::Scratch;
use strata_plan::abi::{Control, MAX_WINDOW};
use strata_plan::op::{Op, Routed};
use strata_plan::{BufferId, Precision};

/// Why an operation stopped. It may have written part of its results.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// An index into `buffer` that came from data: a token, a table row, an expert.
    #[error("index {index} is not below its limit of {limit}")]
    Index { buffer: BufferId, index: u64, limit: u64 },
    /// The operation needs more of `buffer` than its step declares for that use.
    #[error("an access ends at byte {end}, and the step declares {declared} bytes")]
    Bounds { buffer: BufferId, end: u64, declared: u64 },
    /// The operation cannot run as it is described; the text says why.
    #[error("{0}")]
    Invalid(String),
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("this CPU lacks the {0} instructions; the best that it has are {best}", best = InstructionSet::best())]
    InstructionSet(InstructionSet),
    #[error("cannot allocate {0} bytes of workspace for the CPU; free some memory, or build for a smaller chunk")]
    Workspace(u64),
    #[error("cannot start {threads} threads: {source}; ask for fewer")]
    Threads { threads: usize, source: std::io::Error },
}

/// A pool of threads and their workspace. The calling thread is one of them.
pub struct Cpu {
    pool: Pool,
    arithmetic: Arithmetic,
    workspace: Vec<Line>,
}

#[derive(Clone, Copy)]
struct Arithmetic {
    set: Supported,
    precision: Precision,
}

/// What an operation works with.
struct Run<'a> {
    pool: &'a mut Pool,
    arithmetic: Arithmetic,
    buffers: &'a Buffers<'a>,
    scratch: Scratch<'a>,
    position: usize,
    tokens: usize,
}

impl Cpu {
    /// `workspace` is the largest [`workspace_bytes`] of the operations that will be run.
    pub fn new(threads: usize, set: InstructionSet, precision: Precision, workspace: u64) -> Result<Self, StartError> {
        let set = Supported::new(set).ok_or(StartError::InstructionSet(set))?;
        let length = usize::try_from(workspace.div_ceil(size_of::<Line>() as u64)).unwrap_or(usize::MAX);
        let mut lines = Vec::new();
        lines.try_reserve_exact(length).map_err(|_| StartError::Workspace(workspace))?;
        lines.resize(length, Line::ZERO);
        let pool = Pool::new(threads).map_err(|source| StartError::Threads { threads, source })?;
        Ok(Self { pool, arithmetic: Arithmetic { set, precision }, workspace: lines })
    }

    /// Has each thread but the caller's call `action` once, with a number of its own from 1 up.
    pub fn on_each_worker(&mut self, action: impl Fn(usize) + Sync) {
        self.pool.on_each_worker(action);
    }

    /// Runs one operation of a chunk program, or else of any other.
    pub fn run(&mut self, op: &Op, control: Control, chunk: bool, memory: &Memory) -> Result<(), Fault> {
        check(op)?;
        let Control { position, tokens, .. } = control;
        let most = if chunk { u32::MAX - position } else { MAX_WINDOW.min(u32::MAX - position) };
        if !(1..=most).contains(&tokens) {
            return Err(Fault::Invalid(format!("a run at position {position} has {tokens} tokens, not 1 to {most}")));
        }
        let run = Run {
            pool: &mut self.pool,
            arithmetic: self.arithmetic,
            buffers: &Buffers::new(memory, control),
            scratch: Scratch::at_least(&mut self.workspace, workspace_bytes(op, tokens, position + tokens))?,
            position: position as usize,
            tokens: tokens as usize,
        };
        match op {
            Op::Embed(op) => residual::embed(op, run),
            Op::Norm(op) => residual::norm(op, run),
            Op::Mix(op) => mix::mix(op, run),
            Op::Project(op) => project::project(op, run),
            Op::ProjectAdd(op) => project::project_add(op, run),
            Op::DeltaNet(op) => delta_net::delta_net(op, chunk, run),
            Op::Attention(op) => attention::attention(op, run),
            Op::FeedForward(op) => feed_forward::feed_forward(op, run),
            Op::NgramGather(op) => ngram::gather(op, run),
            Op::NgramAdd(op) => ngram::add(op, run),
            Op::Pick(op) => residual::pick(op, control, run),
            Op::Shortlist(op) => rank::shortlist(op, run),
            Op::DraftInput(op) => residual::draft_input(op, run),
            Op::KeepHidden(op) => residual::keep_hidden(op, run),
        }
    }

    /// Sets each token's row of `output` to the weighted sum of its jobs' experts, applied to its row of `input`.
    ///
    /// `blobs` holds the experts' blobs one after another, `input` is the bits of f16 `[tokens][width]`, and `output`
    /// is `[tokens][width]`. Jobs may come in any order, `used` for each token at most, and take two passes over the
    /// pool. The workspace of the feed-forward operation that `routed` belongs to is enough.
    pub fn run_experts(
        &mut self,
        routed: &Routed,
        blobs: &[u8],
        jobs: &[ExpertJob],
        input: &[u16],
        output: &mut [f32],
    ) -> Result<(), Fault> {
        feed_forward::given_jobs(self, routed, blobs, jobs, input, output)
    }
}

/// The workspace that `op` needs for up to `capacity` tokens, anywhere in `context` positions, on any threads.
pub fn workspace_bytes(op: &Op, capacity: u32, context: u32) -> u64 {
    let (scratch, tokens) = (&mut Scratch::counting(), capacity as usize);
    match op {
        Op::Mix(op) => _ = mix::Space::take(op, tokens, scratch),
        Op::Project(op) => _ = project::input_space(&op.products, tokens, scratch),
        Op::ProjectAdd(op) => _ = activations::Activations::take(tokens, op.matrix.shape.columns, scratch),
        Op::DeltaNet(op) => _ = delta_net::convolved_space(op, tokens, scratch),
        Op::Attention(op) => _ = attention::Space::take(op, tokens, context as usize, scratch),
        Op::FeedForward(op) => _ = feed_forward::Space::take(op, tokens, scratch),
        Op::NgramAdd(op) => _ = ngram::normalised_space(op, tokens, scratch),
        Op::DraftInput(op) => _ = residual::draft_space(op, tokens, scratch),
        Op::Embed(_) | Op::Norm(_) | Op::NgramGather(_) | Op::Pick(_) | Op::Shortlist(_) | Op::KeepHidden(_) => {}
    }
    scratch.taken_bytes()
}
