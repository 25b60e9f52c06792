//! Runs a plan. It knows no model: only buffers, their roles, and steps.

pub mod driver;

use std::process::ExitCode;

/// The whole of `strata-run`, on the driver that `open_driver` gives.
pub fn main_with(_open_driver: driver::OpenDriver) -> ExitCode {
    eprintln!("error: this build cannot run plans yet");
    ExitCode::from(2)
}
