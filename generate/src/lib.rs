//! Sampling, speculation and conversations on top of a running model.
