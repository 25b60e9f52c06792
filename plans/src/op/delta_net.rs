//! The gated delta net.

use super::parts::*;
use crate::abi::MAX_ROLLBACK;
use crate::operands::{List, Operands};
use crate::{BufferId, Element};
use Element::{F16, F32};

/// A gated delta net, from its projected inputs to its gated and normalised heads.
///
/// A decode step may be rolled back, so it leaves its tokens in `pending` and not in `state`. Every run first commits the
/// first `min(position - start, count)` of those, each as `S[j][i] = decay S[j][i] + k[i] e[j]`. A decode step then
/// leaves its own from `start = position`; a chunk applies its tokens to the state, and leaves `start = position + T`
/// and `count = 0`.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaNet {
    pub key_heads: u32,
    pub value_heads: u32,
    pub head_width: u32,
    pub taps: u32,
    pub epsilon: f32,
    pub gate_activation: Activation,
    /// f32 `[T][channels]`: query heads, key heads, value heads. Value head `h` uses query and key head `h % key_heads`.
    pub qkv: BufferId,
    /// f32 `[T][value_heads][head_width]`, before its activation.
    pub gate: BufferId,
    /// f32 `[T][value_heads]` each, before their softplus and sigmoid.
    pub alpha: BufferId,
    pub beta: BufferId,
    /// `[channels][taps]`; the last tap meets the present token.
    pub convolution: BufferId,
    /// `[value_heads]` each: `decay = exp(decay_rate * softplus(alpha + decay_bias))`.
    pub decay_rate: BufferId,
    pub decay_bias: BufferId,
    /// `[head_width]`.
    pub norm_weight: BufferId,
    /// A ring of [`Self::ring_length`] rows of `qkv`.
    pub ring: BufferId,
    /// f32 `[value_heads][value component j][key component i]`.
    pub state: BufferId,
    /// For each value head, [`Self::pending_words`] 32-bit words: u32 `start`, u32 `count`, two unused, then
    /// `MAX_ROLLBACK` entries of f32 `k[head_width]`, `e[head_width]`, `decay` and three unused.
    pub pending: BufferId,
    /// f16 `[T][value_heads][head_width]`.
    pub output: BufferId,
}

impl DeltaNet {
    pub fn channels(&self) -> u32 {
        (2 * self.key_heads + self.value_heads) * self.head_width
    }

    pub fn ring_length(&self) -> u32 {
        self.taps - 1 + MAX_ROLLBACK
    }

    pub fn pending_words(&self) -> u32 {
        4 + MAX_ROLLBACK * (2 * self.head_width + 4)
    }
}

impl Operands for DeltaNet {
    fn list<'a>(&'a mut self, list: &mut List<'a>) {
        let (channels, ring_length, words) = (self.channels(), self.ring_length(), self.pending_words());
        let Self {
            key_heads: _,
            value_heads: heads,
            head_width,
            taps,
            epsilon: _,
            gate_activation: _,
            qkv,
            gate,
            alpha,
            beta,
            convolution,
            decay_rate,
            decay_bias,
            norm_weight,
            ring,
            state,
            pending,
            output,
        } = self;
        let values = *heads * *head_width;
        list.input("qkv", qkv, F32, channels);
        list.input("gate", gate, F32, values);
        list.input("alpha", alpha, F32, *heads);
        list.input("beta", beta, F32, *heads);
        list.vector("convolution", convolution, channels * *taps);
        list.vector("decay rate", decay_rate, *heads);
        list.vector("decay bias", decay_bias, *heads);
        list.vector("norm weight", norm_weight, *head_width);
        list.state("conv state", ring, F32, ring_length * channels);
        list.state("state", state, F32, values * *head_width);
        list.state("pending updates", pending, Element::Pending { words }, *heads * words);
        list.output("output", output, F16, values);
    }
}
