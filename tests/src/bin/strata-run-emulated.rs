//! `strata-run` on emulated GPUs. Flags that start with `--emulate-` are the emulator's, and the rest the runtime's.

use clap::Parser;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::{Arc, LazyLock};
use strata_run::driver::{self, Driver};
use strata_tests::emulator::{EmulatedDriver, Options, planned_gpus};

fn main() -> ExitCode {
    strata_run::main_with(arguments(false), open)
}

fn arguments(emulators: bool) -> impl Iterator<Item = OsString> {
    let wanted = move |argument: &OsString| argument.as_encoded_bytes().starts_with(b"--emulate-") == emulators;
    std::env::args_os().take(1).chain(std::env::args_os().skip(1).filter(wanted))
}

/// As with a real driver, what the process holds outlasts any one opening.
fn open() -> driver::Result<Arc<dyn Driver>> {
    static DRIVER: LazyLock<Arc<EmulatedDriver>> = LazyLock::new(|| Arc::new(emulated_driver()));
    Ok(DRIVER.clone())
}

fn emulated_driver() -> EmulatedDriver {
    let mut options = Options::parse_from(arguments(true));
    if options.gpus.is_empty() {
        let plan = arguments(false).skip(1).find_map(|path| strata_plan::file::decode(&std::fs::read(path).ok()?).ok());
        options.gpus = plan.map(|plan| planned_gpus(&plan.target)).unwrap_or_default();
    }
    EmulatedDriver::new(options)
}
