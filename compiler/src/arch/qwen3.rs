//! Qwen3: attention with normalised queries and keys, and a dense network or routed experts.

use super::Keys;
use super::layers::{Mlp, SelfAttention};
use super::transformer::Transformer;
use crate::Result;
use crate::graph::Network;

pub(super) fn read_dense(keys: Keys) -> Result<Box<dyn Network>> {
    read(keys, Mlp::dense(keys)?)
}

pub(super) fn read_moe(keys: Keys) -> Result<Box<dyn Network>> {
    read(keys, Mlp::routed(keys, "expert_feed_forward_length")?)
}

fn read(keys: Keys, mlp: Mlp) -> Result<Box<dyn Network>> {
    let attention = SelfAttention { qk_norm: true, ..SelfAttention::read(keys)? };
    Ok(Box::new(Transformer::uniform(keys, attention, mlp)?))
}
