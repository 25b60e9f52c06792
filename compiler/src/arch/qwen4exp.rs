//! Qwen3.8-Flash-Next: hyper-connections, gated delta nets, attention over selected blocks, experts, a table of hashed
//! n-grams, and a draft block.

use super::Keys;
use super::keys::WIDTHS;
use super::layers::{
    Connection, GatedDeltaNet, Mlp, Ngrams, Selector, SelfAttention, TokenMixer, check_draft, draft_input,
};
use crate::Result;
use crate::graph::{Builder, Drafter, Merged, Network};
use strata_plan::BufferId;
use strata_plan::op::{Activation, HyperConnection, Matrix, Op, Projection, Residual, Update};

const MAX_STREAMS: u32 = 16;

pub(super) fn read(keys: Keys) -> Result<Box<dyn Network>> {
    let (streams, mlp) = (Streams::read(keys)?, Mlp::routed_with_gated_shared_expert(keys)?);
    let delta_net = || GatedDeltaNet::read(keys, Activation::Sigmoid);
    let mixers = TokenMixer::hybrid(keys, delta_net, |layer| attention(keys, layer))?;
    Ok(Box::new(Qwen4 { streams, mlp, ngrams: Ngrams::read(keys, mixers.len() as u32)?, mixers }))
}

fn attention(keys: Keys, layer: u32) -> Result<SelfAttention> {
    let plain = SelfAttention::read(keys)?;
    Ok(SelfAttention { qk_norm: true, gated: true, selector: Selector::read(keys, layer, plain.rotary)?, ..plain })
}

struct Qwen4 {
    streams: Streams,
    mixers: Vec<TokenMixer>,
    mlp: Mlp,
    ngrams: Option<Ngrams>,
}

impl Network for Qwen4 {
    fn trunk(&self, graph: &mut Builder) -> Result<Residual> {
        let residual = graph.embed(self.streams.count, self.streams.width, 1.0)?;
        for (layer, &mixer) in (0..).zip(&self.mixers) {
            graph.enter_layer(layer);
            if let Some(ngrams) = self.ngrams.as_ref().filter(|ngrams| ngrams.layer == layer) {
                ngrams.add(graph, residual, self.streams.epsilon)?;
            }
            self.streams.layer(graph, residual, mixer, self.mlp)?;
        }
        Ok(residual)
    }

    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        self.streams.head(graph, "output_hc", residual)
    }

    fn drafter(&self, keys: Keys) -> Result<Option<Box<dyn Drafter>>> {
        let (streams, layer) = (Streams::read(keys)?, keys.trunk_layers()?);
        if !keys.file.has_layer(layer) {
            return Ok(None);
        }
        let sizes = [
            ("layers", layer, self.mixers.len() as u32),
            ("streams", streams.count, self.streams.count),
            ("values in a stream", streams.width, self.streams.width),
        ];
        check_draft(keys, &sizes)?;
        let (attention, mlp) = (attention(keys, layer)?, Mlp::routed_with_gated_shared_expert(keys)?);
        Ok(Some(Box::new(Draft { streams, layer, attention, mlp })))
    }
}

/// The residual's streams, and the hyper-connections that join them to each sublayer.
#[derive(Clone, Copy)]
struct Streams {
    count: u32,
    width: u32,
    rank: u32,
    epsilon: f32,
}

impl Streams {
    fn read(keys: Keys) -> Result<Self> {
        Ok(Self {
            count: keys.number("hyper_connection.count", 1..=MAX_STREAMS)?,
            width: keys.number("embedding_length", WIDTHS)?,
            rank: keys.number("hyper_connection.low_rank", WIDTHS)?,
            epsilon: keys.epsilon()?,
        })
    }

    fn layer(self, graph: &mut Builder, residual: Residual, mixer: TokenMixer, mlp: Mlp) -> Result<()> {
        self.connect(graph, "hc_attn", residual).and_then(|connection| mixer.add(graph, connection))?;
        // A layer that attends to every position may still have an indexer's tensors.
        if matches!(mixer, TokenMixer::Attention(SelfAttention { selector: None, .. })) {
            for name in ["q_proj", "k_proj", "q_norm", "k_norm"] {
                graph.ignore(&format!("indexer.{name}.weight"));
            }
        }
        self.connect(graph, "hc_ffn", residual).and_then(|connection| mlp.add(graph, connection))
    }

    fn head(self, graph: &mut Builder, name: &str, residual: Residual) -> Result<()> {
        let down = graph.matrix(&format!("{name}_down"), self.count * self.width, self.rank)?;
        let input = self.mix(graph, name, residual, down, None)?;
        graph.logits(input, self.width, 1.0)
    }

    fn connect(self, graph: &mut Builder, name: &str, residual: Residual) -> Result<Connection> {
        let [down, inject] = self.down_and_inject(graph, name)?;
        let inject = graph.product(inject);
        let input = self.mix(graph, name, residual, down, Some(inject))?;
        Ok(Connection { input, update: Update { residual, weights: Some(inject.output), scale: 1.0 } })
    }

    fn down_and_inject(self, graph: &mut Builder, name: &str) -> Result<[Matrix; 2]> {
        let [whole, down, inject] = ["down_inject", "down", "inject"].map(|part| format!("{name}_{part}"));
        let parts = &[(down.as_str(), self.rank), (inject.as_str(), self.count)];
        graph.pair(self.count * self.width, Merged { whole: &whole, parts })
    }

    fn mix(
        self,
        graph: &mut Builder,
        name: &str,
        input: Residual,
        down: Matrix,
        inject: Option<Projection>,
    ) -> Result<BufferId> {
        let channels = self.count * self.width;
        let norm_weight = graph.norm_weight(&format!("{name}_norm"), channels)?;
        let up = graph.matrix(&format!("{name}_up"), self.rank, channels)?;
        let output = graph.scratch(name);
        let mix = HyperConnection { input, norm_weight, epsilon: self.epsilon, down, up, inject, output };
        graph.push("mix", Op::HyperConnection(mix));
        Ok(output)
    }
}

/// One more attention layer.
struct Draft {
    streams: Streams,
    layer: u32,
    attention: SelfAttention,
    mlp: Mlp,
}

impl Draft {
    fn input(&self, graph: &mut Builder, hidden: Option<BufferId>) -> Result<Residual> {
        graph.enter_draft(self.layer);
        draft_input(graph, self.streams.count, self.streams.width, self.streams.epsilon, hidden)
    }
}

impl Drafter for Draft {
    fn follow(&self, graph: &mut Builder, hidden: Option<BufferId>) -> Result<()> {
        let residual = self.input(graph, hidden)?;
        let [down, _] = self.streams.down_and_inject(graph, "hc_attn")?;
        let input = self.streams.mix(graph, "hc_attn", residual, down, None)?;
        self.attention.fill_cache(graph, input)
    }

    fn guess(&self, graph: &mut Builder) -> Result<Residual> {
        let residual = self.input(graph, None)?;
        self.streams.layer(graph, residual, TokenMixer::Attention(self.attention), self.mlp)?;
        Ok(residual)
    }

    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        self.streams.head(graph, "nextn.hc_head", residual)
    }
}
