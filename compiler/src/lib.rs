//! Compiles a GGUF model into a verified plan.
//!
//! `options` and `machine` say what is wanted, and `arch` turns the `model` into a `graph`. A `layout` takes that through
//! the passes `partition`, `lower` and `memory`, and `fit` tries layouts for the fastest by the `estimate` that is within
//! its budgets. `cubins` and `pack` make the kernels and the weights, and `commands` ties them together.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![deny(unsafe_code)]

mod arch;
mod assembler;
mod cli;
mod commands;
mod cubins;
mod estimate;
mod explain;
mod fit;
mod graph;
mod hub;
mod ledger;
mod lower;
mod machine;
mod memory;
#[allow(unsafe_code, reason = "calls NVRTC")]
mod nvrtc;
mod options;
mod output;
mod partition;
mod space;
mod store;
mod tables;
mod tokenizer;
mod turns;

// Public only for the workspace's tests.
#[doc(hidden)]
pub mod gguf;
#[doc(hidden)]
pub mod layout;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod pack;

pub use assembler::Assembler;
pub use strata_command::{Error, Result};

use std::ffi::OsString;
use std::process::ExitCode;

/// Runs a command line, which starts with the program's name, with `assembler` in place of NVRTC if there is one.
pub fn main_with(arguments: impl IntoIterator<Item = OsString>, assembler: Option<Box<dyn Assembler>>) -> ExitCode {
    strata_command::main(arguments, |cli::Cli { command }| {
        let json = command.prints_json();
        commands::run(command, assembler).unwrap_or_else(|error| {
            if json {
                output::print_json(&serde_json::json!({ "error": error.to_string(), "exit_code": error.exit_code() }))?;
            }
            Err(error)
        })
    })
}
