//! The usual decoder: one residual stream, and an RMSNorm before each sublayer.

use super::Keys;
use super::keys::WIDTHS;
use super::layers::{Connection, Mlp, SelfAttention, TokenMixer};
use crate::Result;
use crate::graph::{Builder, Network};
use strata_plan::op::{Residual, Update};

pub(super) struct Transformer {
    pub width: u32,
    pub epsilon: f32,
    /// One for each layer.
    pub mixers: Vec<TokenMixer>,
    pub mlp: Mlp,
    /// The name of the norm before the MLP.
    pub mlp_norm: &'static str,
    pub scales: Scales,
}

pub(super) struct Scales {
    pub embedding: f32,
    pub residual: f32,
    pub logits: f32,
}

impl Transformer {
    pub fn new(keys: Keys, mixers: Vec<TokenMixer>, mlp: Mlp) -> Result<Self> {
        Ok(Self {
            width: keys.number("embedding_length", WIDTHS)?,
            epsilon: keys.epsilon()?,
            mixers,
            mlp,
            mlp_norm: "ffn_norm",
            scales: Scales { embedding: 1.0, residual: 1.0, logits: 1.0 },
        })
    }

    /// With attention in every layer.
    pub fn uniform(keys: Keys, attention: SelfAttention, mlp: Mlp) -> Result<Self> {
        Self::new(keys, vec![TokenMixer::Attention(attention); keys.trunk_layers()? as usize], mlp)
    }

    pub fn layer(&self, graph: &mut Builder, residual: Residual, mixer: TokenMixer) -> Result<()> {
        self.connect(graph, "attn_norm", residual).and_then(|connection| mixer.add(graph, connection))?;
        self.connect(graph, self.mlp_norm, residual).and_then(|connection| self.mlp.add(graph, connection))
    }

    fn connect(&self, graph: &mut Builder, norm: &str, residual: Residual) -> Result<Connection> {
        let update = Update { residual, weights: None, scale: self.scales.residual };
        Ok(Connection { input: graph.norm(norm, residual, self.epsilon)?, update })
    }
}

impl Network for Transformer {
    fn trunk(&self, graph: &mut Builder) -> Result<Residual> {
        let residual = graph.embed(1, self.width, self.scales.embedding)?;
        // Stored packs have these before the first layer's weights.
        if let TokenMixer::Attention(attention) = self.mixers[0] {
            attention.rotary.factors(graph)?;
        }
        for (layer, &mixer) in (0..).zip(&self.mixers) {
            graph.enter_layer(layer);
            self.layer(graph, residual, mixer)?;
        }
        Ok(residual)
    }

    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        let input = graph.norm("output_norm", residual, self.epsilon)?;
        graph.logits(input, self.width, self.scales.logits)
    }
}
