//! An architecture's keys, each checked against a range.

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

/// Names are given without the architecture's prefix.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a>(pub &'a Gguf);

impl Keys<'_> {
    pub fn key(self, name: &str) -> String {
        format!("{}.{name}", self.0.architecture)
    }

    pub fn refuse(self, name: &str, value: impl Display, rule: impl Display) -> Error {
        self.0.error(format!("{} is {value}, but must be {rule}", self.key(name)))
    }

    pub fn optional(self, name: &str, range: RangeInclusive<u32>) -> Result<Option<u32>> {
        match self.0.get::<u64>(&self.key(name))? {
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
        self.optional(name, range)?.ok_or_else(|| self.0.missing(&self.key(name)))
    }

    pub fn divisor(self, name: &str, of: u32) -> Result<u32> {
        let value = self.number(name, 1..=of)?;
        if !of.is_multiple_of(value) {
            return Err(self.refuse(name, value, format!("a divisor of {of}")));
        }
        Ok(value)
    }

    pub fn positive(self, name: &str) -> Result<f32> {
        let value: f32 = self.0.required(&self.key(name))?;
        if !value.is_normal() || value < 0.0 {
            return Err(self.refuse(name, value, "above 0"));
        }
        Ok(value)
    }

    /// Converters write 0 for a constant that the model does not have.
    pub fn positive_or(self, name: &str, default: f32) -> Result<f32> {
        match self.0.get::<f32>(&self.key(name))? {
            None | Some(0.0) => Ok(default),
            Some(_) => self.positive(name),
        }
    }

    /// An array with at least `length` items, cut to that length.
    pub fn list<T: crate::gguf::Item>(self, name: &str, length: u32) -> Result<Option<Vec<T>>> {
        let Some(mut items) = self.0.list(&self.key(name))? else { return Ok(None) };
        if items.len() < length as usize {
            return Err(self.refuse(name, format!("{} items long", items.len()), format!("{length} long")));
        }
        items.truncate(length as usize);
        Ok(Some(items))
    }
}
