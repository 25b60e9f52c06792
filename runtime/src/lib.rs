//! Runs a plan. It knows no model: only buffers, their roles, and steps.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

mod bench;
mod check;
mod cli;
pub mod driver;
mod error;
mod executor;
mod files;
mod gpus;
mod host;
mod machine;
mod memory;
mod npy;
mod score;
mod session;
mod start;
mod stream;
mod tiers;
mod weights;

pub use session::Session;

use clap::{CommandFactory, Parser};
use cli::Cli;
use driver::OpenDriver;
use error::{Error, Result};
use start::Start;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;
use strata_generate::{Engine, terminal};

/// The whole of `strata-run`, on the driver that `open_driver` gives. The first argument is the program's name.
pub fn main_with(arguments: impl IntoIterator<Item = OsString>, open_driver: OpenDriver) -> ExitCode {
    let started = Instant::now();
    match run(&Cli::parse_from(arguments), open_driver, started) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log(format_args!("error: {error}"));
            ExitCode::from(error.exit_code())
        }
    }
}

fn run(cli: &Cli, open_driver: OpenDriver, started: Instant) -> Result<()> {
    let Some(path) = &cli.plan else { return cli.completions.map_or(Ok(()), print_completions) };
    let plan = Arc::new(files::read_plan(path)?);
    let start = Start { plan: plan.clone(), path, options: &cli.machine, open_driver, started };
    let (scoring, measuring) = (&cli.scoring, &cli.measuring);
    if let Some((tokens, logits)) = scoring.score.as_ref().zip(scoring.logits.as_ref()) {
        let job = score::Job::new(&plan, tokens, logits, scoring.step, scoring.every)?;
        let mut session = start.session()?;
        job.run(&mut session)?;
        session.close()
    } else if measuring.self_test {
        check::self_test(&mut start.executor()?, start.cpu(), measuring.tokens, &measuring.depths)
    } else if measuring.bench {
        let options = bench::Options::new(&plan, measuring)?;
        let (mut session, dialect) = start.session_and_dialect(&cli.generation)?;
        if measuring.profile {
            bench::profile(&mut session, &options)?;
        } else {
            bench::bench(&mut session, &options, &dialect, started)?;
        }
        session.close()
    } else {
        let listener = cli.serve.then(|| cli.server.bind()).transpose()?;
        let (mut session, dialect) = start.session_and_dialect(&cli.generation)?;
        let mut engine = Engine::new(&mut session, dialect);
        match (listener, &cli.prompt) {
            (Some(listener), _) => strata_server::serve(&mut engine, listener, &plan.model.name),
            (None, Some(prompt)) => terminal::answer(&mut engine, prompt),
            (None, None) => terminal::chat(&mut engine),
        }?;
        drop(engine);
        session.close()
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "strata-run", &mut script);
    say(String::from_utf8_lossy(&script).trim_end())
}

/// A line of results. Unlike `println!`, it does not panic when the reader has gone.
fn say(line: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(|error| Error::file("standard output", error))
}

fn log(line: impl Display) {
    // With nowhere to report to, the exit code still tells.
    let _ = writeln!(std::io::stderr(), "{line}");
}
