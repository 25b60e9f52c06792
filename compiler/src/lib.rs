//! Compiles a GGUF model into a verified plan.

mod arch;
mod error;
pub mod gguf;
mod graph;
pub mod layout;
pub mod model;
pub mod pack;
mod staged;
mod tokenizer;

pub use error::{Error, Result};
mod assembler;

pub use assembler::Assembler;

/// Runs the command line, with `assembler` in place of NVRTC if there is one.
pub fn main_with(_assembler: Option<Box<dyn Assembler>>) -> std::process::ExitCode {
    eprintln!("error: no command is built in yet");
    std::process::ExitCode::from(2)
}
