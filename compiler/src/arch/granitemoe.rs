//! Granite's mixture of experts: Llama with four constants.

use super::Keys;
use super::llama::{Llama, Scales};
use crate::Result;
use crate::graph::Network;

pub(super) fn read(keys: Keys) -> Result<Box<dyn Network>> {
    let mut network = Llama::read(keys)?;
    network.scales = Scales {
        embedding: keys.positive_or("embedding_scale", 1.0)?,
        scores: keys.positive_or("attention.scale", network.scales.scores)?,
        residual: keys.positive_or("residual_scale", 1.0)?,
        logits: keys.positive_or("logit_scale", 1.0)?.recip(),
    };
    Ok(Box::new(network))
}
