//! Every operation on the CPU.
//!
//! This crate's Rust interface is internal to the workspace and unstable.
//! It has `unsafe` code for intrinsics, for reading tiles without bounds tests, and since threads share an
//! operation's buffers.

mod activations;
mod attend;
mod attention;
mod decoders;
mod delta_net;
mod encoder;
mod experts;
mod feed_forward;
mod hyper_connection;
mod indexer;
mod kv_row;
mod limits;
mod linear;
mod matmul;
mod memory;
mod ngram;
mod parts;
mod pool;
mod residual;
mod ring;
mod rope;
mod scratch;
mod simd;
mod softmax;
#[cfg(test)]
mod tests;
mod tile;
mod top_k;
mod vector;

pub use experts::ExpertJob;
pub use memory::Memory;
pub use ngram::table_rows;
pub use pool::Poll;
pub use simd::InstructionSet;
pub use tile::decode_row;

use crate::simd::Supported;
use crate::tile::Line;
use memory::Buffers;
use pool::Pool;
use scratch::Scratch;
use strata_plan::abi::{Control, MAX_ROLLBACK, Row};
use strata_plan::op::{FeedForward, Op, Routed};
use strata_plan::{BufferId, Precision, RowTable, Size, with_op};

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
    /// The magnitude at which a SwiGLU's hidden values saturate.
    hidden_limit: f32,
    /// Outside prefill, the order of a row's sums does not depend on the other rows, and so neither do its bits.
    rows_apart: bool,
}

/// An operation's CPU code.
trait Operator {
    fn check_limits(&self) -> Result<(), Fault>;

    /// Takes the workspace that [`Self::run`] does, for this many rows that end by position `end`.
    fn take_space(&self, _tokens: usize, _end: usize, _scratch: &mut Scratch) {}

    /// Whether it shares work between a sequence's rows in a way that changes their rounding.
    fn mixes_rows(&self) -> bool {
        false
    }

    fn run(&self, run: Run) -> Result<(), Fault>;
}

/// What an operation works with. One that has state or a cache sees one sequence at a time, as though it were alone.
struct Run<'a> {
    pool: &'a mut Pool,
    arithmetic: Arithmetic,
    buffers: &'a Buffers<'a>,
    scratch: Scratch<'a>,
    rows: &'a [Row],
    /// Of the first row.
    position: usize,
    tokens: usize,
    control: Control,
    prefill: bool,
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
        Ok(Self {
            pool,
            arithmetic: Arithmetic { set, precision, hidden_limit: f32::INFINITY, rows_apart: true },
            workspace: lines,
        })
    }

    /// A GPU stores a SwiGLU's hidden values as f16. A CPU that works beside one saturates them likewise, so that no
    /// result depends on where its expert ran.
    pub fn saturate_hidden(&mut self) {
        self.arithmetic.hidden_limit = vector::LARGEST_HALF;
    }

    /// The largest magnitude among the hidden values of the routed experts and of the dense network, where `op` has just
    /// run on this many tokens.
    pub fn largest_hidden(&mut self, op: &FeedForward, tokens: u32) -> Result<[Option<f32>; 2], Fault> {
        let mut counting = Scratch::counting();
        feed_forward::Space::take(op, tokens as usize, &mut counting);
        let mut scratch = Scratch::at_least(&mut self.workspace, counting.taken_bytes())?;
        Ok(feed_forward::Space::take(op, tokens as usize, &mut scratch).largest_hidden())
    }

    /// Has each thread but the caller's call `action` once, with a number of its own from 1 up.
    pub fn on_each_worker(&mut self, action: impl Fn(usize) + Sync) {
        self.pool.on_each_worker(action);
    }

    /// Runs one operation of a prefill program, or else of any other.
    pub fn run(&mut self, op: &Op, table: &RowTable, prefill: bool, memory: &Memory) -> Result<(), Fault> {
        check(op)?;
        let most = if prefill { u32::MAX } else { MAX_ROLLBACK };
        if let Some(rows) = table.segments().find(|rows| rows[0].count > most) {
            return Err(Fault::Invalid(format!("a sequence has {} rows in a step, of at most {most}", rows.len())));
        }
        let operands = op.operands();
        let mut run = |rows: &[Row]| {
            let (position, tokens) = (rows[0].position, rows.len() as u32);
            let run = Run {
                pool: &mut self.pool,
                arithmetic: Arithmetic { rows_apart: !prefill, ..self.arithmetic },
                buffers: &Buffers::new(memory, table.control(), &operands, rows[0]),
                scratch: Scratch::at_least(&mut self.workspace, workspace_bytes(op, tokens, position + tokens))?,
                rows,
                position: position as usize,
                tokens: rows.len(),
                control: table.control(),
                prefill,
            };
            with_op!(op, |op| op.run(run))
        };
        if !prefill && with_op!(op, |op| op.mixes_rows()) {
            return (0..).zip(table.rows()).try_for_each(|(first, &row)| run(&[Row { first, count: 1, ..row }]));
        }
        // The rest treat every row alike, and so read their weights once for all sequences.
        let by_sequence = operands.iter().any(|each| matches!(each.size, Size::PerSequence(_) | Size::PerSpan { .. }));
        if by_sequence { table.segments().try_for_each(run) } else { run(table.rows()) }
    }

    /// Sets each token's row of `output` to the weighted sum of its jobs' experts, applied to its row of `input`.
    ///
    /// `blobs` holds the experts' blobs one after another, `input` is the bits of f16 `[tokens][width]`, and `output`
    /// is `[tokens][width]`. Jobs may come in any order, `used` for each token at most, and take two passes over the
    /// pool. The workspace of the feed-forward operation that `routed` belongs to is enough. This thread calls `poll`
    /// between its tasks.
    pub fn run_experts(
        &mut self,
        routed: &Routed,
        blobs: &[u8],
        jobs: &[ExpertJob],
        input: &[u16],
        output: &mut [f32],
        poll: Poll,
    ) -> Result<(), Fault> {
        feed_forward::given_jobs(self, routed, blobs, jobs, input, output, poll)
    }
}

/// The workspace that `op` needs for up to `capacity` tokens, anywhere in `context` positions, on any threads.
pub fn workspace_bytes(op: &Op, capacity: u32, context: u32) -> u64 {
    let mut scratch = Scratch::counting();
    with_op!(op, |op| op.take_space(capacity as usize, context as usize, &mut scratch));
    scratch.taken_bytes()
}

/// Whether the sizes in `op` agree with each other, and are within the CPU's limits.
pub fn check(op: &Op) -> Result<(), Fault> {
    strata_plan::check_shapes(op).map_err(|error| Fault::Invalid(error.message))?;
    with_op!(op, |op| op.check_limits())
}
