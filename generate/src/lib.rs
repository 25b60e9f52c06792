//! Sampling, speculation and conversations on top of a running model.

mod model;
mod sampling;

pub use model::{Capacities, Fault, Gauges, MemoryUse, Model};
pub use sampling::{Sampler, Sampling};
