//! What `stratac` and `strata-run` do alike: errors and exit codes, printing, and reading and writing files.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

pub mod console;
mod error;
pub mod paths;
pub mod plan_file;
pub mod requests;
pub mod staged;
mod table;
pub mod units;

pub use error::{Error, Result};
pub use table::Table;

use clap::Parser;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::LazyLock;

pub static VERSION: LazyLock<String> =
    LazyLock::new(|| format!("{} (plan format {})", env!("CARGO_PKG_VERSION"), strata_plan::file::FORMAT_VERSION));

/// Parses a command line, which starts with the program's name, runs it and reports how it ended.
pub fn main<C: Parser>(arguments: impl IntoIterator<Item = OsString>, run: impl FnOnce(C) -> Result<()>) -> ExitCode {
    let options = C::parse_from(arguments);
    // Without this, a partial file lasts until the next run removes it.
    let _ = strata_system::clean_up_on_stop(staged::remove_unfinished);
    match run(options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console::log(&format!("error: {error}"));
            ExitCode::from(error.exit_code())
        }
    }
}

pub fn print_completions<C: Parser>(shell: clap_complete::Shell) -> Result<()> {
    let (mut command, mut script) = (C::command(), Vec::new());
    let name = command.get_name().to_owned();
    clap_complete::generate(shell, &mut command, name, &mut script);
    console::print(&String::from_utf8_lossy(&script))
}
