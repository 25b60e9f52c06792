//! Groups of keys that several architectures share.

use super::Keys;
use super::keys::{EXPERTS, HEAD_WIDTHS, HEADS, HIDDEN_WIDTHS};
use crate::Result;
use crate::graph::Builder;
use strata_plan::op::Routed;

#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub count: u32,
    pub kv_count: u32,
    pub width: u32,
    pub rope_width: u32,
    pub rope_base: f32,
}

impl Heads {
    pub fn read(keys: Keys, model_width: u32) -> Result<Self> {
        let count = keys.number("attention.head_count", HEADS)?;
        let kv_count = match keys.optional("attention.head_count_kv", HEADS)? {
            Some(_) => keys.divisor("attention.head_count_kv", count)?,
            None => count,
        };
        let width = keys.optional("attention.key_length", HEAD_WIDTHS)?.unwrap_or(model_width / count);
        if !HEAD_WIDTHS.contains(&width) {
            return Err(keys.refuse("attention.key_length", width, format!("1 to {}", HEAD_WIDTHS.end())));
        }
        keys.optional("attention.value_length", width..=width)?;
        let rope_width = keys.optional("rope.dimension_count", 2..=width)?.unwrap_or(width);
        if !rope_width.is_multiple_of(2) {
            return Err(keys.refuse("rope.dimension_count", rope_width, "even"));
        }
        refuse_rope_scaling(keys)?;
        Ok(Self { count, kv_count, width, rope_width, rope_base: keys.positive_or("rope.freq_base", 10_000.0)? })
    }

    pub fn score_scale(self) -> f32 {
        (self.width as f32).sqrt().recip()
    }
}

fn refuse_rope_scaling(keys: Keys) -> Result<()> {
    if keys.0.get::<String>(&keys.key("rope.scaling.type"))?.as_deref() == Some("none") {
        return Ok(());
    }
    for name in ["rope.scaling.factor", "rope.scale_linear"] {
        let factor = keys.positive_or(name, 1.0)?;
        if factor != 1.0 {
            return Err(keys.refuse(name, factor, "1, since scaled positions are not supported"));
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub(super) struct Experts {
    count: u32,
    used: u32,
    hidden: u32,
}

impl Experts {
    pub fn read(keys: Keys, hidden_key: &str) -> Result<Self> {
        let count = keys.number("expert_count", EXPERTS)?;
        let used = keys.number("expert_used_count", 1..=count)?;
        Ok(Self { count, used, hidden: keys.number(hidden_key, HIDDEN_WIDTHS)? })
    }

    pub fn routed(self, graph: &mut Builder, width: u32) -> Result<Routed> {
        graph.routed(width, self.hidden, self.count, self.used)
    }
}
