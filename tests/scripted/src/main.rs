//! The real engine and server on a scripted model, for tests only.

#![forbid(unsafe_code)]

mod model;
mod script;
#[cfg(test)]
mod tests;

use clap::Parser;
use std::process::ExitCode;
use std::sync::Arc;
use strata_command::Result;
use strata_generate::{Dialect, Engine};

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    shape: model::Shape,
    #[command(flatten)]
    generation: strata_generate::Options,
    #[command(flatten)]
    server: strata_server::Options,
}

fn serve(arguments: Arguments) -> Result<()> {
    let port = arguments.server.bind()?;
    let dialect = Arc::new(Dialect::new(&script::text(), &arguments.generation)?);
    strata_server::serve(&mut Engine::new(&mut model::Scripted::new(arguments.shape), dialect), port, "scripted")
}

fn main() -> ExitCode {
    strata_command::main(std::env::args_os(), serve)
}
