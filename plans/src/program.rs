//! What runs: programs, their steps, and what each step may touch.

use crate::op::Op;
use crate::{BufferId, ExpertStep};
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub kind: ProgramKind,
    /// The most tokens in one run. Any count from 1 up to it may be run.
    pub capacity: u32,
    /// What the program computes, the same on every device.
    pub operations: Vec<Operation>,
    /// How it does so here. Steps are issued in this order, and each queue runs its own in order.
    pub steps: Vec<Step>,
    /// Runs of a chunk's steps that form a pipeline: while one stage works on a chunk, the stage before it may work on
    /// the next. The steps between two stages hand a chunk over, while no stage runs. Empty if there is no pipeline.
    pub stages: Vec<Range<u32>>,
}

impl Program {
    /// If an operation starts at step `first`: the launch before, if that has begun its work and left it in scratch.
    pub fn fused_step(&self, first: usize) -> Option<usize> {
        let step = &self.steps[first];
        let before = self.steps[..first].last().filter(|before| matches!(before.action, Action::Launch(_)))?;
        let earlier = before.operation.filter(|&earlier| step.operation.is_some_and(|own| own != earlier))?;
        let written = before.accesses.iter().filter(|access| access.mode == Mode::Write).map(|access| access.buffer);
        let mut passed = written.filter(|&buffer| step.accesses.iter().any(|access| access.buffer == buffer));
        let operands = || self.operations[earlier as usize].op.operands();
        passed.any(|buffer| operands().iter().all(|operand| operand.buffer != buffer)).then_some(first - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProgramKind {
    /// Reads tokens and leaves logits and their top k for each. Only this kind takes several sequences in a run.
    /// A sequence's next run may start anywhere from its first row's position to its end, which rolls the rest back.
    Decode,
    /// Reads prompt tokens for good, and leaves no logits.
    Prefill,
    /// Leaves logits and their top k for rows of the chunk that has just run. Runs at position 0 and changes no state.
    Head,
    /// Guesses the token after the one at its position, which is the conversation's end or follows an earlier
    /// guess. Leaves logits and their top k in row 0, and no trace that a later decode step or chunk can see.
    Draft,
    /// Computes one layer's picks from the slots of a GPU that does nothing else. The host starts it while it serves a
    /// decode step, after writing inputs, weights, each pick's slot and zero sums to a [`crate::Mailbox`] of the peer's own.
    Peer,
    /// Makes the embeddings of one tile of an image, between two [`crate::VisionPorts`]. It changes no state.
    Encode,
}

impl ProgramKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Decode => "window",
            Self::Prefill => "chunk",
            Self::Head => "head",
            Self::Draft => "draft",
            Self::Peer => "peer",
            Self::Encode => "encoder",
        }
    }

    /// Whether a GPU runs it as a graph of small kernels. The others are launched step by step, on grids that follow
    /// their rows, and their scratch may borrow the expert cache.
    pub fn is_graph(self) -> bool {
        !matches!(self, Self::Prefill | Self::Encode)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Operation {
    /// For people: `attention`, `experts`.
    pub name: String,
    pub layer: Option<u32>,
    pub op: Op,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The operation that this step is part of. Hand-offs between queues have none.
    pub operation: Option<u32>,
    pub queue: Queue,
    pub action: Action,
    pub accesses: Vec<Access>,
}

/// The host issues every step, so a host step is complete before any later step of any queue begins.
/// Nothing else orders two queues but a signal and its wait. A run ends when all queues are empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    Host,
    Gpu { device: u32, stream: u32 },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Runs the step's whole operation on the CPU.
    Host,
    Launch(Launch),
    /// From the first access to the second, which have the same extent.
    Copy,
    Signal {
        event: u32,
    },
    Wait {
        event: u32,
    },
    Experts(ExpertStep),
}

/// A kernel's first access is always a [`crate::abi::Control`].
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub kernel: u32,
    pub grid: [Count; 3],
    pub scalars: [u32; 4],
    /// May start before the launch ahead of it has ended; the kernel itself waits (programmatic dependent launch).
    pub dependent: bool,
    /// Bytes read and written, and arithmetic done, for profiles: the least that one sequence's rows need.
    pub traffic: Extent,
    pub flops_per_token: u64,
}

/// `fixed + ceil(tokens * per_token / divisor)` blocks. Only a chunk's grids may vary, since the rest are graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub fixed: u32,
    pub per_token: u32,
    pub divisor: u32,
}

impl Count {
    pub const fn fixed(fixed: u32) -> Self {
        Self { fixed, per_token: 0, divisor: 1 }
    }

    pub fn at(self, tokens: u32) -> u64 {
        u64::from(self.fixed) + (u64::from(tokens) * u64::from(self.per_token)).div_ceil(u64::from(self.divisor))
    }
}

/// The bytes from `offset` in a buffer that a step may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub buffer: BufferId,
    pub mode: Mode,
    pub offset: u64,
    pub extent: Extent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    /// Depends on nothing that was there before.
    Write,
    Update,
}

/// `fixed + per_token * tokens + per_span * floor((start + tokens) / span)` bytes, by the run's [`crate::abi::Control`].
///
/// A kernel addresses weights and per-position buffers with 64 bits and every other buffer with 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub fixed: u64,
    pub per_token: u32,
    pub per_span: u32,
    pub span: u32,
}

impl Extent {
    pub const fn fixed(fixed: u64) -> Self {
        Self { fixed, per_token: 0, per_span: 0, span: 1 }
    }

    pub const fn per_token(per_token: u32) -> Self {
        Self { per_token, ..Self::fixed(0) }
    }

    pub const fn per_span(per_span: u32, span: u32) -> Self {
        Self { per_span, span, ..Self::fixed(0) }
    }

    pub fn at(self, start: u32, tokens: u32) -> u64 {
        let spans = (u64::from(start) + u64::from(tokens)) / u64::from(self.span);
        self.fixed + u64::from(self.per_token) * u64::from(tokens) + u64::from(self.per_span) * spans
    }
}

/// One cubin, with one entry point.
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    /// The entry point, which says what the kernel does. Kernels for other shapes or types share it.
    pub name: String,
    /// For people: the shapes and types that this one was compiled for.
    pub variant: String,
    /// What the image was assembled for: 86 for `sm_86`.
    pub arch: u32,
    pub threads: u32,
    pub dynamic_shared_bytes: u32,
    pub resources: Resources,
    /// Stored in a section of its own.
    pub image: Vec<u8>,
}

impl Kernel {
    /// Whether it is a GEMM whose activations were rounded to 8 bits.
    pub fn multiplies_int8(&self) -> bool {
        self.name.ends_with("_int8")
    }

    pub fn uses_wgmma(&self) -> bool {
        self.variant.starts_with("wgmma")
    }

    /// What each block takes.
    pub fn shared_bytes(&self) -> u64 {
        u64::from(self.resources.static_shared_bytes) + u64::from(self.dynamic_shared_bytes)
    }
}

impl std::fmt::Display for Kernel {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} [{}]", self.name, self.variant)
    }
}

/// As read from the cubin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub registers: u32,
    pub static_shared_bytes: u32,
    /// Stack and spills per thread, which the driver backs with device memory.
    pub local_bytes: u32,
}
