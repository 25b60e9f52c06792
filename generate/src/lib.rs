//! Sampling, speculation and conversations on top of a running model.
//!
//! A [`Dialect`] turns a [`Chat`] into a [`Request`] on any thread. The [`Engine`], on the thread that owns the
//! [`Model`], runs one request at a time and tells a [`Listener`] what comes of it.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

mod answer;
mod cache;
mod chat;
mod dialect;
mod engine;
mod error;
mod grammar;
mod model;
mod options;
mod output;
mod request;
mod sampling;
mod speculation;

pub use chat::{Chat, Message, Role, Tool, ToolCall, ToolChoice};
pub use dialect::Dialect;
pub use engine::Engine;
pub use error::Error;
pub use model::{Capacities, Fault, Gauges, MemoryUse, Model};
pub use options::{Effort, Options, Speculation};
pub use request::{Event, Finish, Listener, Logprob, Outcome, Progress, Request};
pub use sampling::{Sampler, Sampling};
pub use speculation::Drafter;
