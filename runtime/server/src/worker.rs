//! The engine's thread: feeds it the queue's jobs, and unloads the model while there are none.

use crate::Server;
use crate::error::ApiError;
use crate::queue::{Job, Wake};
use crate::relay::Relay;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use strata_command::{Error, Result};
use strata_generate::{Engine, Fault, Idle, Model};

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);
/// A client that sends one request after another is back sooner than this.
const LASTING_IDLE: Duration = Duration::from_millis(100);

/// Owns the model that is served.
pub trait Loader {
    /// Loads it first, if it is not loaded. After a failure nothing of it is left in memory.
    fn model(&mut self) -> Result<&mut dyn Model>;

    /// Gives back all of its memory.
    fn unload(&mut self) -> Result<()>;
}

/// Works until the queue is closed and empty, or the model fails.
pub(crate) fn work(loader: &mut dyn Loader, server: &Server) -> Result<()> {
    loop {
        match loader.model() {
            Ok(model) => {
                if run_until_idle(&mut Engine::new(model, server.chat_format.clone()), server)? == Wake::Closed {
                    return Ok(());
                }
                loader.unload()?;
                strata_system::trim_heap();
                server.metrics.unloaded();
                server.log.line("idle, so the model is unloaded until the next request".into());
            }
            // Another program has the memory for now, which is what unloading is for.
            Err(Error::Unfit(cause)) => {
                server.log.line(format!("cannot load the model again: {cause}"));
                server.queue.fail_all(&ApiError::NotLoaded(cause));
            }
            Err(error) => return Err(error),
        }
        if server.queue.wait(None) == Wake::Closed {
            return Ok(());
        }
        server.log.line("loading the model for a request".into());
    }
}

fn run_until_idle(engine: &mut Engine, server: &Server) -> Result<Wake> {
    server.metrics.loaded(engine.gauges());
    let (mut relays, mut gauged) = (BTreeMap::new(), Instant::now());
    let abort = |fault: &Fault| server.queue.abort(ApiError::Fault(fault.to_string()));
    loop {
        if relays.is_empty() {
            for (pause, idle) in [(Duration::ZERO, Idle::Briefly), (LASTING_IDLE, Idle::Lastingly)] {
                if server.queue.wait(Some(pause)) == Wake::Timeout {
                    engine.idle(idle).inspect_err(abort)?;
                }
            }
            if let wake @ (Wake::Timeout | Wake::Closed) = server.queue.wait(server.options.idle_unload) {
                return Ok(wake);
            }
        }
        let Some(jobs) = server.queue.take() else { return Ok(Wake::Closed) };
        for Job { ticket, requests } in jobs {
            for (index, request) in requests.into_iter().enumerate() {
                let id = engine.submit(request).expect("the request was checked when it was prepared");
                relays.insert(id, Relay::new(server, ticket.clone(), index));
            }
        }
        // The relays still hold their tickets here, so every open request hears of a fault.
        let ended = engine.step(&mut relays).inspect_err(abort)?;
        server.metrics.load(engine.load());
        if !ended.is_empty() || gauged.elapsed() >= GAUGE_INTERVAL {
            server.metrics.loaded(engine.gauges());
            gauged = Instant::now();
        }
        for (id, outcome) in ended {
            relays.remove(&id).expect("it was open").end(outcome);
        }
    }
}
