//! An architecture's keys, each checked against a range.

use super::yarn::Yarn;
use crate::gguf::Gguf;
use crate::{Error, Result};
use std::fmt::Display;
use std::ops::RangeInclusive;

// Far above any model, and low enough that every size per token fits 32 bits.
pub(super) const LAYERS: RangeInclusive<u32> = 1..=1024;
pub(super) const WIDTHS: RangeInclusive<u32> = 1..=1 << 16;
pub(super) const HIDDEN_WIDTHS: RangeInclusive<u32> = 1..=1 << 20;
pub(super) const HEADS: RangeInclusive<u32> = 1..=512;
pub(super) const HEAD_WIDTHS: RangeInclusive<u32> = 1..=1024;
pub(super) const EXPERTS: RangeInclusive<u32> = 1..=1 << 14;
pub(super) const TAPS: RangeInclusive<u32> = 1..=16;

/// Keys that may be an array, with an item for each layer and 0 for a layer that has no such part.
const BY_LAYER: [&str; 4] =
    ["attention.head_count", "attention.head_count_kv", "feed_forward_length", "expert_feed_forward_length"];

/// Keys that would change the result, with the values at which they do not. Converters write 0 for "none".
const NEUTRAL_NUMBERS: [(&str, &[f32], &str); 6] = [
    ("expert_weights_scale", &[0.0, 1.0], "scaled routing weights"),
    ("expert_gating_func", &[0.0, 1.0], "routers other than softmax"),
    ("expert_group_count", &[0.0, 1.0], "groups of experts"),
    ("attn_logit_softcapping", &[0.0], "soft caps"),
    ("final_logit_softcapping", &[0.0], "soft caps"),
    ("pooling_type", &[0.0], "embedding models"),
];

/// The same for keys that must not be false.
const REQUIRED_FLAGS: [(&str, &str); 3] = [
    ("attention.causal", "models that attend to later tokens"),
    ("expert_weights_norm", "routing weights that do not sum to 1"),
    ("norm_top_k_prob", "routing weights that do not sum to 1"),
];

/// Names are given without the architecture's prefix.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub file: &'a Gguf,
    /// The model's, even where the file is its draft's.
    pub yarn: Option<Yarn>,
}

impl<'a> Keys<'a> {
    pub fn new(file: &'a Gguf) -> Self {
        Self { file, yarn: None }
    }

    pub fn key(self, name: &str) -> String {
        format!("{}.{name}", self.file.architecture)
    }

    pub fn refuse(self, name: &str, value: impl Display, rule: impl Display) -> Error {
        self.file.error(format!("{} is {value}, but must be {rule}", self.key(name)))
    }

    pub fn optional(self, name: &str, range: RangeInclusive<u32>) -> Result<Option<u32>> {
        let is_by_layer = BY_LAYER.contains(&name) && self.file.array_length(&self.key(name)).is_some();
        match if is_by_layer { Some(self.same_in_all_layers(name)?) } else { self.file.get(&self.key(name))? } {
            Some(value) if !u32::try_from(value).is_ok_and(|value| range.contains(&value)) => {
                let (least, most) = range.into_inner();
                Err(self.refuse(
                    name,
                    value,
                    if least == most { least.to_string() } else { format!("{least} to {most}") },
                ))
            }
            value => Ok(value.map(|value| value as u32)),
        }
    }

    pub fn number(self, name: &str, range: RangeInclusive<u32>) -> Result<u32> {
        self.optional(name, range)?.ok_or_else(|| self.file.missing(&self.key(name)))
    }

    pub fn divisor(self, name: &str, of: u32) -> Result<u32> {
        let value = self.number(name, 1..=of)?;
        if !of.is_multiple_of(value) {
            return Err(self.refuse(name, value, format!("a divisor of {of}")));
        }
        Ok(value)
    }

    pub fn positive(self, name: &str) -> Result<f32> {
        let value: f32 = self.file.required(&self.key(name))?;
        if !value.is_normal() || value < 0.0 {
            return Err(self.refuse(name, value, "above 0"));
        }
        Ok(value)
    }

    /// Converters write 0 for a constant that the model does not have.
    pub fn positive_or(self, name: &str, default: f32) -> Result<f32> {
        match self.file.get::<f32>(&self.key(name))? {
            None | Some(0.0) => Ok(default),
            Some(_) => self.positive(name),
        }
    }

    /// An array with at least `length` items, cut to that length.
    pub fn list<T: crate::gguf::Item>(self, name: &str, length: u32) -> Result<Option<Vec<T>>> {
        let Some(mut items) = self.file.list(&self.key(name))? else { return Ok(None) };
        if items.len() < length as usize {
            return Err(self.refuse(name, format!("{} items long", items.len()), format!("{length} long")));
        }
        items.truncate(length as usize);
        Ok(Some(items))
    }

    pub fn epsilon(self) -> Result<f32> {
        self.positive("attention.layer_norm_rms_epsilon")
    }

    /// The layers before the draft block, which is the next one.
    pub fn trunk_layers(self) -> Result<u32> {
        let blocks = self.number("block_count", LAYERS)?;
        let unannounced = u32::from(blocks > 1 && self.file.has_prefix(&format!("blk.{}.nextn.", blocks - 1)));
        Ok(blocks - self.optional("nextn_predict_layers", 0..=blocks - 1)?.unwrap_or(unannounced))
    }

    /// Refuses a number that is present, and none of the `neutral` ones.
    pub fn require_neutral(self, name: &str, neutral: &[f32], unsupported: &str) -> Result<()> {
        match self.file.get::<f32>(&self.key(name))? {
            Some(value) if !neutral.contains(&value) => {
                let wanted = neutral[neutral.len() - 1];
                Err(self.refuse(name, value, format!("{wanted}, since {unsupported} are not supported")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a flag that is present and false.
    pub fn require_true(self, name: &str, unsupported: &str) -> Result<()> {
        match self.file.get(&self.key(name))? {
            Some(false) => Err(self.refuse(name, false, format!("true, since {unsupported} are not supported"))),
            _ => Ok(()),
        }
    }

    pub(super) fn refuse_unimplemented(self) -> Result<()> {
        NEUTRAL_NUMBERS.iter().try_for_each(|(name, neutral, what)| self.require_neutral(name, neutral, what))?;
        REQUIRED_FLAGS.iter().try_for_each(|(name, what)| self.require_true(name, what))
    }

    fn same_in_all_layers(self, name: &str) -> Result<u64> {
        let items = self.file.list::<u64>(&self.key(name))?.unwrap_or_default();
        let mut present = items.into_iter().filter(|&item| item > 0);
        let first = present.next().unwrap_or(0);
        match present.find(|&item| item != first) {
            Some(other) => Err(self.refuse(name, format!("{first} in one layer and {other} in another"), "the same")),
            None => Ok(first),
        }
    }
}
