//! The plan: its types, file format and verifier. It knows neither CUDA nor any model.
//!
//! The file format is stable; this crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

pub mod abi;
pub mod cubin;
pub mod file;
mod memory;
pub mod op;
mod planned_bytes;
mod program;
mod target;
mod text;
mod tiers;
mod verify;
mod weight_type;

pub use memory::*;
pub use program::*;
pub use target::*;
pub use text::*;
pub use tiers::*;
pub use verify::{Rule, VerifyError, verify};
pub use weight_type::*;

use serde::{Deserialize, Serialize};

/// Everything that the runtime needs in order to run one model on one machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub model: Model,
    pub target: Target,
    pub files: Vec<WeightFile>,
    pub arenas: Vec<Arena>,
    pub buffers: Vec<Buffer>,
    pub ports: Ports,
    pub kernels: Vec<Kernel>,
    pub programs: Vec<Program>,
    pub text: Text,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    /// Logits per position.
    pub vocabulary: u32,
    /// Positions that the plan has room for.
    pub context: u32,
}

/// The buffers through which the runtime talks to every program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ports {
    /// Host: an [`abi::Control`], which the runtime writes before each run.
    pub control: BufferId,
    /// Host: the u32 token at each position. The runtime writes a run's tokens there before the run.
    pub history: BufferId,
    /// Host: an [`abi::Fault`], zero until a kernel's guard trips.
    pub fault: BufferId,
    /// Host: an [`abi::Shortlist`] for each of [`abi::MAX_WINDOW`] rows.
    pub shortlists: BufferId,
    /// Any place: f32 `[MAX_WINDOW][vocabulary]`.
    pub logits: BufferId,
    /// Host: where the runtime keeps snapshots and parked conversations. No step touches it.
    pub conversations: BufferId,
}
