//! Sampling, speculation and conversations on top of a running model.
//!
//! A [`ChatFormat`] turns a [`Chat`] into a [`Request`] on any thread. The [`Engine`], on the thread that owns the
//! [`Model`], advances all open requests a step at a time, and tells each one's [`Listener`] what comes of it.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

mod answer;
mod cache;
mod chat;
mod chat_format;
mod constraint;
mod engine;
mod error;
mod grammar;
mod images;
mod model;
mod options;
mod output;
mod repetition;
mod request;
mod sampling;
mod speculation;

pub use chat::{Chat, Format, MAX_NAME_BYTES, Message, Role, Tool, ToolCall, ToolChoice};
pub use chat_format::{ChatFormat, Limits};
pub use engine::{Engine, Listeners, Load, RequestId};
pub use error::Error;
pub use model::{Capacities, Fault, Gauges, Idle, MemoryUse, Model, Segment};
pub use options::{Effort, Options, Speculation};
pub use request::{Event, Finish, Listener, Logprob, Outcome, Prefill, Progress, Request};
pub use sampling::{Sampler, Sampling};
pub use speculation::Drafter;
pub use strata_text::{Meter, Stopped, Traits, footprint, json_bytes};
