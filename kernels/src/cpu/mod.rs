//! Every operation on the CPU.

mod memory;

pub use crate::simd::InstructionSet;
pub use memory::Memory;

use strata_plan::abi::Control;
use strata_plan::op::Op;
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
pub struct Cpu;

impl Cpu {
    pub fn new(
        _threads: usize,
        _set: InstructionSet,
        _precision: Precision,
        _workspace: u64,
    ) -> Result<Self, StartError> {
        Ok(Self)
    }

    /// Runs one operation of a chunk program, or else of any other.
    pub fn run(&mut self, _op: &Op, _control: Control, _chunk: bool, _memory: &Memory) -> Result<(), Fault> {
        Err(Fault::Invalid("no CPU operations are built in".into()))
    }
}

/// The workspace that `op` needs for up to `capacity` tokens, anywhere in `context` positions, on any number of threads.
pub fn workspace_bytes(_op: &Op, _capacity: u32, _context: u32) -> u64 {
    0
}
