//! A GPU for machines that have none. The real kernel sources are compiled for the host against
//! `tests/emulator/primitives.cuh`, and the real executor drives them through [`EmulatedDriver`].

mod assembler;
mod cubin;
mod driver;
mod machine;
mod options;
mod pinning;
mod streams;

pub use assembler::HostAssembler;
pub use cubin::cubin;
pub use driver::EmulatedDriver;
pub use options::{Options, emulated_gpu, planned_gpus};
