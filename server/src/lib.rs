//! The HTTP APIs and the chat page.
//!
//! The engine stays on the caller's thread and takes jobs from a queue. Everything else (reading, checking, rendering,
//! tokenising, heartbeats) runs on other threads, and never waits for the model.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

mod access;
mod api;
mod body;
mod connections;
mod error;
mod fields;
mod log;
mod metrics;
mod options;
mod port;
mod queue;
mod reply;
mod routes;
mod stopping;
mod transcript;

pub use options::Options;
pub use port::Port;

use log::Log;
use metrics::Metrics;
use queue::Queue;
use std::net::SocketAddr;
use std::sync::Arc;
use strata_command::{Error, Result};
use strata_generate::{Dialect, Engine};

/// Requests that are parsed and tokenised at once.
const PREPARING_THREADS: usize = 4;
/// Templates and schemas are walked recursively.
const STACK_BYTES: usize = 16 << 20;

/// What the threads share.
struct Server {
    model: String,
    context: u32,
    started: u64,
    dialect: Arc<Dialect>,
    options: Options,
    address: SocketAddr,
    queue: Queue,
    metrics: Metrics,
    bodies: body::Budget,
    threads: api::responses::Threads,
    log: Log,
}

/// Serves until a signal has been obeyed, or until the model fails and every open request has been told.
pub fn serve(engine: &mut Engine, port: Port, model: &str) -> Result<()> {
    let (address, options) = (port.address, port.options.clone());
    let failure = |error: std::io::Error| Error::Fault(format!("cannot start the server: {error}"));
    let server = Arc::new(Server {
        model: model.into(),
        context: engine.context(),
        started: api::now(),
        dialect: engine.dialect().clone(),
        queue: Queue::new(options.queue as usize),
        metrics: Metrics::new(engine.gauges()),
        bodies: body::Budget::default(),
        threads: Default::default(),
        log: Log::start().map_err(failure)?,
        options,
        address,
    });
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(PREPARING_THREADS)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
        .map_err(failure)?;
    let (finished, finish) = tokio::sync::watch::channel(false);
    let accepting = {
        let _entered = runtime.enter();
        runtime.spawn(stopping::drain_on_signal(server.clone()).map_err(failure)?);
        runtime.spawn(connections::accept(port.listen()?, server.clone(), finish))
    };
    server.log.line(greeting(&server));

    let result = queue::work(engine, &server);
    let _ = finished.send(true);
    let _ = runtime.block_on(accepting);
    runtime.shutdown_background();
    server.log.flush();
    Ok(result?)
}

/// Clients do not ask a server for its context size, so they have to be told.
fn greeting(Server { model, context, address, .. }: &Server) -> String {
    let (compact_at, output) = (context - context / 8, context / 4);
    format!(
        "{model} is ready at http://{address} with a context of {context} tokens\n  \
         OpenAI clients  base URL http://{address}/v1\n  \
         Claude Code     ANTHROPIC_BASE_URL=http://{address} CLAUDE_CODE_MAX_CONTEXT_TOKENS={context}\n  \
         Codex           model_context_window = {context}, model_auto_compact_token_limit = {compact_at}\n  \
         OpenCode        \"limit\": {{\"context\": {context}, \"output\": {output}}}"
    )
}
