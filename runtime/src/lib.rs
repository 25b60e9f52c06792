//! Runs a plan. It knows operations, buffers and steps, and no architecture.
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
mod gpu_stream;
mod gpus;
#[allow(unsafe_code, reason = "gives the CPU's code the addresses of buffers")]
mod host;
mod images;
mod machine;
#[allow(unsafe_code, reason = "owns the arenas")]
mod memory;
mod npy;
#[allow(unsafe_code, reason = "shares memory with running kernels")]
mod offload;
mod random_tokens;
mod read_ahead;
mod score;
#[allow(unsafe_code, reason = "gives the GPUs back")]
mod serving;
mod session;
mod start;
mod terminal;
#[allow(unsafe_code, reason = "fills the arenas from many threads")]
mod weights;

/// Public only for the workspace's tests.
#[doc(hidden)]
pub use session::Session;

use cli::Cli;
use driver::OpenDriver;
use serving::Served;
use start::Start;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;
use strata_command::requests::REQUEST_BYTES;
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
    strata_system::stay_at_full_speed();
    let plan = Arc::new(plan_file::read(path)?);
    let start = Start { plan: plan.clone(), path, options: &cli.machine, open_driver, started };
    let (scoring, measuring) = (&cli.scoring, &cli.measuring);
    if let Some((tokens, logits)) = scoring.score.as_ref().zip(scoring.logits.as_ref()) {
        let job = score::Job::new(&plan, tokens, &cli.image, logits, scoring.step, scoring.every)?;
        let mut session = start.session()?;
        job.run(&mut session)?;
        session.close()
    } else if measuring.self_test {
        check::self_test(&mut start.executor()?, start.cpu(), measuring.tokens, &measuring.depths)
    } else if measuring.bench {
        let options = bench::Options::new(&plan, measuring)?;
        let (mut session, chat_format) = start.session_and_chat_format(&cli.generation)?;
        if measuring.profile {
            bench::profile(&mut session, &options)?;
        } else {
            bench::bench(&mut session, &options, &chat_format, started)?;
        }
        session.close()
    } else if cli.serve {
        let port = cli.server.bind()?;
        let (session, chat_format) = start.session_and_chat_format(&cli.generation)?;
        let mut served = Served { start, session: Some(session) };
        strata_server::serve(&mut served, chat_format, port, &plan.model.name, REQUEST_BYTES)?;
        served.session.map_or(Ok(()), Session::close)
    } else {
        let question = cli.prompt.as_ref().map(|prompt| terminal::question(prompt, &cli.prompting)).transpose()?;
        let files = images::read_files(&plan, &cli.image)?;
        let (mut session, chat_format) = start.session_and_chat_format(&cli.generation)?;
        let images = images::decode(chat_format.image_reader(), &files)?;
        let mut engine = Engine::new(&mut session, chat_format);
        match question {
            Some(question) => terminal::answer(&mut engine, &question, images, &cli.prompting),
            None => terminal::chat(&mut engine, &cli.prompting),
        }?;
        drop(engine);
        session.close()
    }
}
