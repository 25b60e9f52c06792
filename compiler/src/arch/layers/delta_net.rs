//! The gated delta net, a recurrent layer.

use super::Connection;
use crate::Result;
use crate::arch::Keys;
use crate::arch::keys::{HEAD_WIDTHS, HEADS, TAPS, WIDTHS};
use crate::graph::{Builder, Merged};
use strata_plan::op::{Activation, DeltaNet, Op};

#[derive(Clone, Copy)]
pub(in crate::arch) struct GatedDeltaNet {
    width: u32,
    epsilon: f32,
    key_heads: u32,
    value_heads: u32,
    head_width: u32,
    taps: u32,
    gate_activation: Activation,
}

impl GatedDeltaNet {
    /// No key records the output gate's activation.
    pub fn read(keys: Keys, gate_activation: Activation) -> Result<Self> {
        let value_heads = keys.number("ssm.time_step_rank", HEADS)?;
        let head_width = keys.number("ssm.state_size", HEAD_WIDTHS)?;
        keys.optional("ssm.inner_size", value_heads * head_width..=value_heads * head_width)?;
        let key_heads = keys.divisor("ssm.group_count", value_heads)?;
        if 1 < key_heads && key_heads < value_heads {
            keys.require_true("ssm.v_head_reordered", "value heads in the checkpoint's order")?;
        }
        Ok(Self {
            width: keys.number("embedding_length", WIDTHS)?,
            epsilon: keys.epsilon()?,
            key_heads,
            value_heads,
            head_width,
            taps: keys.number("ssm.conv_kernel", TAPS)?,
            gate_activation,
        })
    }

    pub fn add(&self, graph: &mut Builder, Connection { input, update }: Connection) -> Result<()> {
        let Self { width, epsilon, key_heads, value_heads, head_width, taps, gate_activation } = *self;
        let (channels, values) = ((2 * key_heads + value_heads) * head_width, value_heads * head_width);
        let mut pair = |whole, parts: [_; 2]| {
            graph.pair(width, Merged { whole, parts: &parts }).map(|pair| pair.map(|matrix| graph.product(matrix)))
        };
        let [qkv, gate] = pair("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)])?;
        let [beta, alpha] = pair("ssm_beta_alpha", [("ssm_beta", value_heads), ("ssm_alpha", value_heads)])?;
        graph.project("delta net in", input, [qkv, gate, beta, alpha]);

        let output = graph.scratch("delta net heads");
        let net = DeltaNet {
            key_heads,
            value_heads,
            head_width,
            taps,
            epsilon,
            qkv: qkv.output,
            gate: gate.output,
            gate_activation,
            alpha: alpha.output,
            beta: beta.output,
            convolution: graph.vector("ssm_conv1d.weight", &[taps, channels])?,
            decay_rate: graph.vector("ssm_a", &[value_heads])?,
            decay_bias: graph.vector("ssm_dt.bias", &[value_heads])?,
            norm_weight: graph.norm_weight("ssm_norm", head_width)?,
            ring: graph.recurrent("recent delta net inputs"),
            state: graph.recurrent("delta net state"),
            pending: graph.recurrent("delta net journal"),
            output,
        };
        graph.push("delta net", Op::DeltaNet(net));
        let matrix = graph.matrix("ssm_out", values, width)?;
        graph.project_add("delta net out", output, matrix, update);
        Ok(())
    }
}
