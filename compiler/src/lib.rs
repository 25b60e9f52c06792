//! Compiles a GGUF model into a verified plan.

mod error;

pub use error::{Error, Result};
