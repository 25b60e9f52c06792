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
mod budget;
mod clients;
mod connections;
mod error;
mod fields;
mod log;
mod metrics;
mod options;
mod page;
mod port;
mod preparation;
mod queue;
mod relay;
mod reply;
mod routes;
mod stopping;
mod transcript;
mod worker;

pub use options::Options;
pub use port::Port;
pub use worker::Loader;

use budget::Budget;
use error::ApiError;
use log::Log;
use metrics::Metrics;
use queue::Queue;
use std::net::SocketAddr;
use std::sync::Arc;
use strata_command::{Error, Result};
use strata_generate::{Capacities, ChatFormat};

/// What the threads share.
struct Server {
    model: String,
    context: u32,
    sequences: u32,
    /// Positions in the KV pool.
    pool: u32,
    started: u64,
    chat_format: Arc<ChatFormat>,
    options: Options,
    address: SocketAddr,
    queue: Queue,
    metrics: Metrics,
    budget: Arc<Budget>,
    lanes: preparation::Lanes,
    threads: api::responses::Threads,
    log: Log,
}

/// Serves until a signal has been obeyed, or until the model fails and every open request has been told.
/// `request_bytes` is the memory that all requests together may take.
pub fn serve(
    loader: &mut dyn Loader,
    chat_format: Arc<ChatFormat>,
    port: Port,
    model: &str,
    request_bytes: u64,
) -> Result<()> {
    strata_system::map_large_blocks();
    let (address, options) = (port.address, port.options.clone());
    let failure = |error: std::io::Error| Error::Fault(format!("cannot start the server: {error}"));
    let Capacities { context, sequences, pool, .. } = loader.model()?.capacities();
    let server = Arc::new(Server {
        model: model.into(),
        context,
        sequences,
        pool,
        started: api::now(),
        chat_format,
        queue: Queue::new(usize::from(options.queue) + sequences as usize),
        metrics: Metrics::new(loader.model()?.gauges()),
        budget: Budget::new(request_bytes as usize),
        lanes: Default::default(),
        threads: Default::default(),
        log: Log::start().map_err(failure)?,
        options,
        address,
    });
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().map_err(failure)?;
    let (finished, finish) = tokio::sync::watch::channel(false);
    let accepting = {
        let _entered = runtime.enter();
        runtime.spawn(stopping::drain_on_signal(server.clone()).map_err(failure)?);
        runtime.spawn(connections::accept(port.listen()?, server.clone(), finish))
    };
    server.log.line(clients::greeting(&server));

    let result = worker::work(loader, &server);
    if let Err(error) = &result {
        server.queue.abort(ApiError::Fault(error.to_string()));
    }
    let _ = finished.send(true);
    let _ = runtime.block_on(accepting);
    runtime.shutdown_background();
    server.log.flush();
    result
}
