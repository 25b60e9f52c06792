//! Llama: attention over every position, and a dense network or routed experts.

use super::Keys;
use super::keys::EXPERTS;
use super::layers::{Mlp, SelfAttention};
use super::transformer::Transformer;
use crate::Result;
use crate::graph::Network;

pub(super) fn read(keys: Keys) -> Result<Box<dyn Network>> {
    Ok(Box::new(Transformer::uniform(keys, attention(keys)?, mlp(keys)?)?))
}

/// The converter permutes the rows of `attn_q` and `attn_k`, so that RoPE turns neighbours.
pub(super) fn attention(keys: Keys) -> Result<SelfAttention> {
    let mut attention = SelfAttention::read(keys)?;
    attention.rotary.interleaved = true;
    Ok(attention)
}

pub(super) fn mlp(keys: Keys) -> Result<Mlp> {
    match keys.optional("expert_count", 0..=*EXPERTS.end())? {
        Some(1..) => Mlp::routed(keys, "feed_forward_length"),
        _ => Mlp::dense(keys),
    }
}
