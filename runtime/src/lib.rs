//! Runs a plan. It knows no model: only buffers, their roles, and steps.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![deny(unsafe_code)]

mod bench;
mod check;
mod cli;
#[allow(unsafe_code, reason = "calls the driver")]
pub mod driver;
mod executor;
mod files;
mod gpus;
#[allow(unsafe_code, reason = "gives the CPU's code the addresses of buffers")]
mod host;
mod machine;
#[allow(unsafe_code, reason = "owns the arenas")]
mod memory;
mod npy;
mod score;
mod session;
mod start;
mod stream;
mod terminal;
#[allow(unsafe_code, reason = "shares memory with running kernels")]
mod tiers;
#[allow(unsafe_code, reason = "fills the arenas from many threads")]
mod weights;

/// Public only for the workspace's tests.
#[doc(hidden)]
pub use session::Session;

use cli::Cli;
use driver::OpenDriver;
use start::Start;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;
use strata_command::{Error, Result, plan_file, print_completions};
use strata_generate::Engine;

/// The whole of `strata-run`, on the driver that `open_driver` gives. The first argument is the program's name.
pub fn main_with(arguments: impl IntoIterator<Item = OsString>, open_driver: OpenDriver) -> ExitCode {
    let started = Instant::now();
    strata_command::main(arguments, |cli| run(&cli, open_driver, started))
}

fn run(cli: &Cli, open_driver: OpenDriver, started: Instant) -> Result<()> {
    let Some(path) = &cli.plan else { return cli.completions.map_or(Ok(()), print_completions::<Cli>) };
    cli.check_outputs()?;
    let plan = Arc::new(plan_file::read(path)?);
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
        let port = cli.serve.then(|| cli.server.bind()).transpose()?;
        let (mut session, dialect) = start.session_and_dialect(&cli.generation)?;
        let mut engine = Engine::new(&mut session, dialect);
        match (port, &cli.prompt) {
            (Some(port), _) => strata_server::serve(&mut engine, port, &plan.model.name),
            (None, Some(prompt)) => terminal::answer(&mut engine, prompt),
            (None, None) => terminal::chat(&mut engine),
        }?;
        drop(engine);
        session.close()
    }
}
