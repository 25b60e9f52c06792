//! The real engine and server on a scripted model, for tests only.

mod model;
mod script;
#[cfg(test)]
mod tests;

use clap::Parser;
use std::process::ExitCode;
use std::sync::Arc;
use strata_generate::{Dialect, Engine, Error};

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    shape: model::Shape,
    #[command(flatten)]
    generation: strata_generate::Options,
    #[command(flatten)]
    server: strata_server::Options,
}

fn serve(arguments: Arguments) -> Result<(), Error> {
    let listener = arguments.server.bind()?;
    let dialect = Arc::new(Dialect::new(&script::text(), &arguments.generation)?);
    strata_server::serve(&mut Engine::new(&mut model::Scripted::new(arguments.shape), dialect), listener, "scripted")
}

fn main() -> ExitCode {
    serve(Arguments::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            error.exit_code().into()
        },
        |()| ExitCode::SUCCESS,
    )
}
