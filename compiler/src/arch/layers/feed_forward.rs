//! SwiGLU networks: a dense one, or routed experts with or without a shared one.

use super::Connection;
use crate::Result;
use crate::arch::Keys;
use crate::arch::keys::{EXPERTS, HIDDEN_WIDTHS, WIDTHS};
use crate::graph::Builder;
use strata_plan::op::{Dense, FeedForward, Op};

#[derive(Clone, Copy)]
pub(in crate::arch) struct Mlp {
    width: u32,
    experts: Option<Experts>,
    /// The dense network's width. Beside experts it is the shared one.
    dense_hidden: Option<u32>,
    /// A sigmoid gate multiplies the dense network's result.
    gated: bool,
}

#[derive(Clone, Copy)]
struct Experts {
    count: u32,
    used: u32,
    hidden: u32,
}

impl Mlp {
    pub fn dense(keys: Keys) -> Result<Self> {
        let dense_hidden = Some(keys.number("feed_forward_length", HIDDEN_WIDTHS)?);
        Ok(Self { width: keys.number("embedding_length", WIDTHS)?, experts: None, dense_hidden, gated: false })
    }

    /// `hidden_key` gives an expert's width. There is a shared expert if the file gives its width too.
    pub fn routed(keys: Keys, hidden_key: &str) -> Result<Self> {
        let count = keys.number("expert_count", EXPERTS)?;
        let used = keys.number("expert_used_count", 1..=count)?;
        let experts = Some(Experts { count, used, hidden: keys.number(hidden_key, HIDDEN_WIDTHS)? });
        let shared = keys.optional("expert_shared_feed_forward_length", 0..=*HIDDEN_WIDTHS.end())?;
        let dense_hidden = shared.filter(|&hidden| hidden > 0);
        Ok(Self { width: keys.number("embedding_length", WIDTHS)?, experts, dense_hidden, gated: false })
    }

    pub fn routed_with_gated_shared_expert(keys: Keys) -> Result<Self> {
        let dense_hidden = Some(keys.number("expert_shared_feed_forward_length", HIDDEN_WIDTHS)?);
        Ok(Self { dense_hidden, gated: true, ..Self::routed(keys, "expert_feed_forward_length")? })
    }

    pub fn add(&self, graph: &mut Builder, Connection { input, update }: Connection) -> Result<()> {
        let routed = self.experts.map(|Experts { count, used, hidden }| graph.routed(self.width, hidden, count, used));
        let routed = routed.transpose()?;
        let (name, suffix) = if routed.is_some() { ("experts", "_shexp") } else { ("feed forward", "") };
        let output_gate = self.gated.then(|| graph.matrix("ffn_gate_inp_shexp", self.width, 1)).transpose()?;
        let dense = self.dense_hidden.map(|hidden| graph.dense(suffix, self.width, hidden)).transpose()?;
        let dense = dense.map(|dense| Dense { output_gate, ..dense });
        graph.push(name, Op::FeedForward(FeedForward { input, routed, dense, update }));
        Ok(())
    }
}
