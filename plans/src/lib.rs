//! The plan: its types, file format and verifier. It knows neither CUDA nor any model.
//!
//! The file format is stable; this crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

pub mod abi;
pub mod cubin;
mod features;
pub mod file;
mod memory;
mod offload;
#[macro_use]
pub mod op;
mod operands;
mod planned_bytes;
mod program;
mod rows;
mod target;
mod text;
mod verify;
mod vision;
mod weight_type;
mod wire;

pub use memory::*;
pub use offload::*;
pub use operands::{Element, Operand, Size};
pub use program::*;
pub use rows::*;
pub use target::*;
pub use text::*;
pub use verify::{Rule, Verified, VerifyError, check_shapes, verify, verify_without_cubins};
pub use vision::*;
pub use weight_type::*;

/// Everything that the runtime needs in order to run one model on one machine.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Of the file that it was read from, or else the one that is written.
    pub format_version: u32,
    pub abi: abi::Abi,
    pub model: Model,
    pub target: Target,
    pub files: Vec<WeightFile>,
    pub arenas: Vec<Arena>,
    pub buffers: Vec<Buffer>,
    pub ports: Ports,
    pub kernels: Vec<Kernel>,
    pub programs: Vec<Program>,
    pub text: Text,
    /// Present exactly if there is a [`ProgramKind::Encode`].
    pub vision: Option<Vision>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub name: String,
    /// Logits per position.
    pub vocabulary: u32,
    /// The most positions of one sequence.
    pub context: u32,
    /// Sequences that can have their state loaded at once, and so share a decode step.
    pub sequences: u32,
    /// Positions in the KV caches and the history, which the sequences share. It is at least the context.
    pub pool: u32,
}

/// The buffers through which the runtime talks to every program.
#[derive(Clone, Debug, PartialEq)]
pub struct Ports {
    /// Host: an [`abi::Control`] and its table of [`abi::Row`]s, which the runtime writes before each run.
    pub control: BufferId,
    /// Host: the u32 token at each cache index. The runtime writes a run's tokens there before the run.
    pub history: BufferId,
    /// Host: an [`abi::Fault`], zero until a kernel's guard trips.
    pub fault: BufferId,
    /// Host: an [`abi::TopK`] for each of [`Plan::logit_rows`].
    pub top_k: BufferId,
    /// Any place: f32 `[logit rows][vocabulary]`.
    pub logits: BufferId,
    /// Host: where the runtime keeps snapshots and parked conversations. No step touches it.
    pub conversations: BufferId,
}
