//! Llama: one residual stream, attention over every position, and a dense network or routed experts.

use super::Keys;
use super::keys::{EXPERTS, HIDDEN_WIDTHS, LAYERS, WIDTHS};
use super::settings::{Experts, Heads};
use crate::Result;
use crate::graph::{Builder, Network};
use strata_plan::op::{Attention, FeedForward, KvFormat, Op, Queries, Residual, Rope, Update};

pub(super) fn read(keys: Keys) -> Result<Box<dyn Network>> {
    Ok(Box::new(Llama::read(keys)?))
}

pub(super) struct Llama {
    layers: u32,
    width: u32,
    epsilon: f32,
    heads: Heads,
    experts: Option<Experts>,
    /// The suffix of the dense network's tensors, and its width. Beside experts it is the shared one.
    dense: Option<(&'static str, u32)>,
    pub scales: Scales,
}

pub(super) struct Scales {
    pub embedding: f32,
    pub scores: f32,
    pub residual: f32,
    pub logits: f32,
}

impl Llama {
    pub fn read(keys: Keys) -> Result<Self> {
        let width = keys.number("embedding_length", WIDTHS)?;
        let heads = Heads::read(keys, width)?;
        let (experts, dense) = if keys.optional("expert_count", 0..=*EXPERTS.end())?.unwrap_or(0) > 0 {
            let shared = keys.optional("expert_shared_feed_forward_length", 0..=*HIDDEN_WIDTHS.end())?;
            let shared = shared.filter(|&hidden| hidden > 0).map(|hidden| ("_shexp", hidden));
            (Some(Experts::read(keys, "feed_forward_length")?), shared)
        } else {
            (None, Some(("", keys.number("feed_forward_length", HIDDEN_WIDTHS)?)))
        };
        Ok(Self {
            layers: keys.number("block_count", LAYERS)?,
            width,
            epsilon: keys.positive("attention.layer_norm_rms_epsilon")?,
            heads,
            experts,
            dense,
            scales: Scales { embedding: 1.0, scores: heads.score_scale(), residual: 1.0, logits: 1.0 },
        })
    }

    fn attention(&self, graph: &mut Builder, update: Update, rope: Rope) -> Result<()> {
        let Heads { count, kv_count, width: head_width, .. } = self.heads;
        let input = graph.norm("attn_norm", update.residual, self.epsilon)?;
        let mut product = |name, heads| graph.matrix(name, self.width, heads * head_width).map(|m| graph.product(m));
        let [queries, keys, values] =
            [product("attn_q", count)?, product("attn_k", kv_count)?, product("attn_v", kv_count)?];
        graph.project("attention in", input, [queries, keys, values]);

        let output = graph.scratch("attended");
        let attention = Attention {
            kv_heads: kv_count,
            head_width,
            epsilon: self.epsilon,
            rope,
            keys: keys.output,
            values: values.output,
            key_gain: None,
            cache: graph.per_position("keys and values"),
            format: KvFormat::F16,
            paging: None,
            indexer: None,
            queries: Some(Queries {
                heads: count,
                input: queries.output,
                gated: false,
                gain: None,
                scale: self.scales.scores,
                selection: None,
                output,
            }),
        };
        graph.push("attention", Op::Attention(attention));
        let matrix = graph.matrix("attn_output", count * head_width, self.width)?;
        graph.project_add("attention out", output, matrix, update);
        Ok(())
    }

    fn feed_forward(&self, graph: &mut Builder, update: Update) -> Result<()> {
        let input = graph.norm("ffn_norm", update.residual, self.epsilon)?;
        let routed = self.experts.map(|experts| experts.routed(graph, self.width)).transpose()?;
        let dense = self.dense.map(|(suffix, hidden)| graph.dense(suffix, self.width, hidden)).transpose()?;
        let name = if routed.is_some() { "experts" } else { "feed forward" };
        graph.push(name, Op::FeedForward(FeedForward { input, routed, dense, update }));
        Ok(())
    }
}

impl Network for Llama {
    fn trunk(&self, graph: &mut Builder) -> Result<Residual> {
        let residual = graph.embed(1, self.width, self.scales.embedding)?;
        let factors = graph.optional_vector("rope_freqs.weight", self.heads.rope_width / 2)?;
        let rope = Rope { width: self.heads.rope_width, base: self.heads.rope_base, neighbours: true, factors };
        let update = Update { residual, weights: None, scale: self.scales.residual };
        for layer in 0..self.layers {
            graph.enter_layer(layer);
            self.attention(graph, update, rope)?;
            self.feed_forward(graph, update)?;
        }
        Ok(residual)
    }

    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        let input = graph.norm("output_norm", residual, self.epsilon)?;
        graph.logits(input, self.width, self.scales.logits)
    }
}
