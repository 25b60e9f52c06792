//! Qwen3.5 and Qwen3.6: gated delta nets and gated attention, a dense network or experts, and a draft block.

use super::Keys;
use super::layers::{GatedDeltaNet, Mlp, SelfAttention, TokenMixer, check_draft, draft_input};
use super::transformer::Transformer;
use crate::Result;
use crate::graph::{Builder, Drafter, Network};
use strata_plan::BufferId;
use strata_plan::op::{Activation, Residual};

pub(super) fn read_dense(keys: Keys) -> Result<Box<dyn Network>> {
    Ok(Box::new(Qwen35::read(keys, Mlp::dense)?))
}

pub(super) fn read_moe(keys: Keys) -> Result<Box<dyn Network>> {
    Ok(Box::new(Qwen35::read(keys, Mlp::routed_with_gated_shared_expert)?))
}

fn attention(keys: Keys) -> Result<SelfAttention> {
    Ok(SelfAttention { qk_norm: true, gated: true, ..SelfAttention::read(keys)? })
}

fn transformer(keys: Keys, mixers: Vec<TokenMixer>, mlp: Mlp) -> Result<Transformer> {
    Ok(Transformer { mlp_norm: "post_attention_norm", ..Transformer::new(keys, mixers, mlp)? })
}

struct Qwen35 {
    trunk: Transformer,
    read_mlp: fn(Keys) -> Result<Mlp>,
}

impl Qwen35 {
    fn read(keys: Keys, read_mlp: fn(Keys) -> Result<Mlp>) -> Result<Self> {
        let mixers = TokenMixer::hybrid(keys, || GatedDeltaNet::read(keys, Activation::Silu), |_| attention(keys))?;
        Ok(Self { trunk: transformer(keys, mixers, read_mlp(keys)?)?, read_mlp })
    }
}

impl Network for Qwen35 {
    fn trunk(&self, graph: &mut Builder) -> Result<Residual> {
        self.trunk.trunk(graph)
    }

    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        self.trunk.head(graph, residual)
    }

    fn hidden(&self, graph: &mut Builder, residual: Residual) -> Result<Residual> {
        graph.normalised_residual("output_norm", residual, self.trunk.epsilon)
    }

    fn drafter(&self, keys: Keys) -> Result<Option<Box<dyn Drafter>>> {
        let layer = keys.trunk_layers()?;
        if !keys.file.has_layer(layer) {
            return Ok(None);
        }
        let block = transformer(keys, Vec::new(), (self.read_mlp)(keys)?)?;
        let layers = self.trunk.mixers.len() as u32;
        check_draft(keys, &[("layers", layer, layers), ("values in its residual", block.width, self.trunk.width)])?;
        Ok(Some(Box::new(Draft { block, layer, attention: attention(keys)? })))
    }
}

/// One more attention layer.
struct Draft {
    block: Transformer,
    layer: u32,
    attention: SelfAttention,
}

impl Draft {
    fn input(&self, graph: &mut Builder, hidden: Option<BufferId>) -> Result<Residual> {
        graph.enter_draft(self.layer);
        draft_input(graph, 1, self.block.width, self.block.epsilon, hidden)
    }

    /// Calls `work` with the name of the block's last norm, which is the model's if it has none of its own.
    fn with_last_norm<T>(graph: &mut Builder, work: impl FnOnce(&mut Builder, &str) -> T) -> T {
        match graph.has("nextn.shared_head_norm.weight") {
            true => work(graph, "nextn.shared_head_norm"),
            false => graph.in_model(|graph| work(graph, "output_norm")),
        }
    }
}

impl Drafter for Draft {
    fn follow(&self, graph: &mut Builder, hidden: Option<BufferId>) -> Result<()> {
        let residual = self.input(graph, hidden)?;
        let input = graph.norm("attn_norm", residual, self.block.epsilon)?;
        self.attention.fill_cache(graph, input)
    }

    fn guess(&self, graph: &mut Builder) -> Result<Residual> {
        let residual = self.input(graph, None)?;
        self.block.layer(graph, residual, TokenMixer::Attention(self.attention))?;
        Ok(residual)
    }

    fn hidden(&self, graph: &mut Builder, residual: Residual) -> Result<Residual> {
        Self::with_last_norm(graph, |graph, name| graph.normalised_residual(name, residual, self.block.epsilon))
    }

    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        let input = Self::with_last_norm(graph, |graph, name| graph.norm(name, residual, self.block.epsilon))?;
        graph.logits(input, self.block.width, 1.0)
    }
}
