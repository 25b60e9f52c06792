//! Granite's mixture of experts: Llama with four constants.

use super::transformer::{Scales, Transformer};
use super::{Keys, llama};
use crate::Result;
use crate::graph::Network;

pub(super) fn read(keys: Keys) -> Result<Box<dyn Network>> {
    let mut attention = llama::attention(keys)?;
    attention.scale = keys.positive_or("attention.scale", attention.scale)?;
    let scales = Scales {
        embedding: keys.positive_or("embedding_scale", 1.0)?,
        residual: keys.positive_or("residual_scale", 1.0)?,
        logits: keys.positive_or("logit_scale", 1.0)?.recip(),
    };
    Ok(Box::new(Transformer { scales, ..Transformer::uniform(keys, attention, llama::mlp(keys)?)? }))
}
