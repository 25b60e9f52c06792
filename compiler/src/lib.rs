//! Compiles a GGUF model into a verified plan.
//!
//! `options` and `machine` say what is wanted, `fit` tries `layout`s of the `model` until one is within its budgets,
//! `cubins` and `pack` make the kernels and the weights, and `commands` ties them together.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

mod arch;
mod assembler;
mod cli;
mod commands;
mod cubins;
mod error;
mod explain;
mod fit;
pub mod gguf;
mod graph;
pub mod layout;
mod ledger;
mod machine;
pub mod model;
mod nvrtc;
mod options;
mod output;
pub mod pack;
mod staged;
mod tokenizer;
mod units;

pub use assembler::Assembler;
pub use error::{Error, Result};

use clap::Parser;
use std::ffi::OsString;
use std::process::ExitCode;

/// Runs a command line, which starts with the program's name, with `assembler` in place of NVRTC if there is one.
pub fn main_with(arguments: impl IntoIterator<Item = OsString>, assembler: Option<Box<dyn Assembler>>) -> ExitCode {
    let command = match cli::Cli::try_parse_from(arguments) {
        Ok(cli) => cli.command,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(error.exit_code() as u8);
        }
    };
    let json = command.prints_json();
    let outcome = commands::run(command, assembler).unwrap_or_else(|error| {
        if json {
            output::print_json(&serde_json::json!({ "error": error.to_string(), "exit_code": error.exit_code() }))?;
        }
        Err(error)
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::log(&format!("error: {error}"));
            ExitCode::from(error.exit_code())
        }
    }
}
