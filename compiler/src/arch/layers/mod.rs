//! The sublayers that architectures share. Each reads its own keys, and adds its operations to a graph.
//!
//! A pack holds weights in the order of their first use, and stored headers files rely on that order.

mod attention;
mod delta_net;
mod draft;
mod feed_forward;
mod ngrams;
mod rope;

pub(super) use attention::{Selector, SelfAttention};
pub(super) use delta_net::GatedDeltaNet;
pub(super) use draft::{check_draft, draft_input};
pub(super) use feed_forward::Mlp;
pub(super) use ngrams::Ngrams;

use super::Keys;
use super::keys::LAYERS;
use crate::Result;
use crate::graph::Builder;
use strata_plan::BufferId;
use strata_plan::op::Update;

/// How a sublayer is joined to the residual: its normalised input, and the way back for its result.
#[derive(Clone, Copy)]
pub(super) struct Connection {
    pub input: BufferId,
    pub update: Update,
}

/// The sublayer through which a token sees those before it.
#[derive(Clone, Copy)]
pub(super) enum TokenMixer {
    DeltaNet(GatedDeltaNet),
    Attention(SelfAttention),
}

impl TokenMixer {
    /// One for each layer of a trunk that has both kinds. `attention` gives that of a layer.
    pub fn hybrid(
        keys: Keys,
        delta_net: impl Fn() -> Result<GatedDeltaNet>,
        attention: impl Fn(u32) -> Result<SelfAttention>,
    ) -> Result<Vec<Self>> {
        let mixer = |(layer, recurrent)| match recurrent {
            true => delta_net().map(Self::DeltaNet),
            false => attention(layer).map(Self::Attention),
        };
        (0..).zip(recurrent_layers(keys)?).map(mixer).collect()
    }

    pub fn add(&self, graph: &mut Builder, connection: Connection) -> Result<()> {
        match self {
            Self::DeltaNet(delta_net) => delta_net.add(graph, connection),
            Self::Attention(attention) => attention.add(graph, connection),
        }
    }
}

/// Files say it in three ways: outright, by layers without KV heads (Ollama), or by an interval.
fn recurrent_layers(keys: Keys) -> Result<Vec<bool>> {
    const KV_HEADS: &str = "attention.head_count_kv";
    let count = keys.trunk_layers()?;
    if let Some(recurrent) = keys.list("attention.recurrent_layers", count)? {
        return Ok(recurrent);
    }
    if keys.file.array_length(&keys.key(KV_HEADS)).is_some()
        && let Some(heads) = keys.list::<u32>(KV_HEADS, count)?.filter(|heads| heads.contains(&0))
    {
        return Ok(heads.into_iter().map(|heads| heads == 0).collect());
    }
    let interval = keys.optional("full_attention_interval", LAYERS)?.unwrap_or(4);
    Ok((1..=count).map(|number| number % interval != 0).collect())
}
