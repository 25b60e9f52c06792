//! Grouped-query attention, over every position or over the blocks that an indexer selects.

use super::Connection;
use super::rope::Rotary;
use crate::Result;
use crate::arch::Keys;
use crate::arch::keys::{HEAD_WIDTHS, HEADS, WIDTHS};
use crate::graph::{Builder, Merged};
use strata_plan::BufferId;
use strata_plan::op::{Attention, Indexer, KvFormat, Op, Projection, Queries, Selection};

const MAX_INDEXER_BLOCK: u32 = 1024;
const MAX_INDEXER_BUDGET: u32 = 1 << 20;

#[derive(Clone, Copy)]
pub(in crate::arch) struct SelfAttention {
    pub width: u32,
    pub epsilon: f32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_width: u32,
    pub rotary: Rotary,
    /// Multiplies the scores.
    pub scale: f32,
    /// Each head's query and key go through an RMSNorm.
    pub qk_norm: bool,
    /// `attn_q` also makes a sigmoid gate for each head's output.
    pub gated: bool,
    pub selector: Option<Selector>,
}

impl SelfAttention {
    /// The plainest kind: no norms, no gate, and every position.
    pub fn read(keys: Keys) -> Result<Self> {
        let (width, heads) = (keys.number("embedding_length", WIDTHS)?, keys.number("attention.head_count", HEADS)?);
        let kv_heads = match keys.optional("attention.head_count_kv", HEADS)? {
            Some(_) => keys.divisor("attention.head_count_kv", heads)?,
            None => heads,
        };
        let head_width = keys.optional("attention.key_length", HEAD_WIDTHS)?.unwrap_or(width / heads);
        if !HEAD_WIDTHS.contains(&head_width) {
            return Err(keys.refuse("attention.key_length", head_width, format!("1 to {}", HEAD_WIDTHS.end())));
        }
        keys.optional("attention.value_length", head_width..=head_width)?;
        // A window as long as the context hides nothing.
        let context = keys.number("context_length", 1..=u32::MAX).unwrap_or(u32::MAX);
        if let Some(window) = keys.optional("attention.sliding_window", 0..=u32::MAX)?.filter(|&n| 0 < n && n < context)
        {
            return Err(keys.refuse("attention.sliding_window", window, "0, since sliding windows are not supported"));
        }
        Ok(Self {
            width,
            epsilon: keys.epsilon()?,
            heads,
            kv_heads,
            head_width,
            rotary: Rotary::read(keys, head_width)?,
            scale: (head_width as f32).sqrt().recip(),
            qk_norm: false,
            gated: false,
            selector: None,
        })
    }

    pub fn add(&self, graph: &mut Builder, Connection { input, update }: Connection) -> Result<()> {
        let queries = self.projection(graph, "attn_q")?;
        let (mut attention, mut projections) = self.storing(graph)?;
        projections.insert(0, queries);
        let selection = if let Some(Selector { heads, width, kept, .. }) = self.selector {
            let queries = graph.projection("indexer.q_proj", self.width, heads * width)?;
            projections.push(queries);
            let (norm_weight, blocks) = (graph.norm_weight("indexer.q_norm", width)?, graph.scratch("selected blocks"));
            Some(Selection { heads, kept, queries: queries.output, norm_weight, blocks })
        } else {
            None
        };
        graph.project("attention in", input, projections);

        let output = graph.scratch("attended");
        attention.queries = Some(Queries {
            heads: self.heads,
            input: queries.output,
            gated: self.gated,
            norm_weight: self.head_norm(graph, "attn_q_norm")?,
            scale: self.scale,
            selection,
            output,
        });
        graph.push("attention", Op::Attention(attention));
        let matrix = graph.matrix("attn_output", self.heads * self.head_width, self.width)?;
        graph.project_add("attention out", output, matrix, update);
        Ok(())
    }

    /// Stores the tokens' keys and values and attends to nothing, which is how a draft block keeps up with the trunk.
    pub fn fill_cache(&self, graph: &mut Builder, input: BufferId) -> Result<()> {
        let (attention, projections) = self.storing(graph)?;
        graph.project("draft cache in", input, projections);
        graph.push("draft cache", Op::Attention(attention));
        Ok(())
    }

    /// An attention without queries, and the products that it needs.
    fn storing(&self, graph: &mut Builder) -> Result<(Attention, Vec<Projection>)> {
        let (keys, values) = (self.projection(graph, "attn_k")?, self.projection(graph, "attn_v")?);
        let mut projections = vec![keys, values];
        let indexer = self.selector.map(|Selector { width, block, .. }| -> Result<_> {
            let raw_keys = graph.projection("indexer.k_proj", self.width, width)?;
            projections.push(raw_keys);
            Ok(Indexer {
                width,
                block,
                raw_keys: raw_keys.output,
                norm_weight: graph.norm_weight("indexer.k_norm", width)?,
                ring: graph.recurrent("recent raw keys"),
                rope_ring: Some(graph.recurrent("recent rope positions")),
                block_keys: graph.per_position("block keys"),
            })
        });
        let attention = Attention {
            kv_heads: self.kv_heads,
            head_width: self.head_width,
            epsilon: self.epsilon,
            rope: self.rotary.rope(graph)?,
            keys: keys.output,
            values: values.output,
            key_norm: self.head_norm(graph, "attn_k_norm")?,
            cache: graph.per_position("keys and values"),
            format: KvFormat::F16,
            indexer: indexer.transpose()?,
            queries: None,
            paging: None,
        };
        Ok((attention, projections))
    }

    fn projection(&self, graph: &mut Builder, name: &str) -> Result<Projection> {
        let queries = (1 + u32::from(self.gated)) * self.heads * self.head_width;
        let keys = self.kv_heads * self.head_width;
        let merged = Merged { whole: "attn_qkv", parts: &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)] };
        graph.part(name, self.width, merged).map(|matrix| graph.product(matrix))
    }

    fn head_norm(&self, graph: &mut Builder, name: &str) -> Result<Option<BufferId>> {
        self.qk_norm.then(|| graph.norm_weight(name, self.head_width)).transpose()
    }
}

/// How a layer picks the blocks that it attends to.
#[derive(Clone, Copy)]
pub(in crate::arch) struct Selector {
    heads: u32,
    width: u32,
    block: u32,
    kept: u32,
}

impl Selector {
    /// `None` for a layer that attends to every position.
    pub fn read(keys: Keys, layer: u32, rotary: Rotary) -> Result<Option<Self>> {
        let ratios = keys.list::<u32>("attention.compress_ratios", layer + 1)?;
        let block = match ratios.map_or(0, |ratios| ratios[layer as usize]) {
            0 => return Ok(None),
            block @ 1..=MAX_INDEXER_BLOCK => block,
            block => {
                let name = format!("attention.compress_ratios[{layer}]");
                return Err(keys.refuse(&name, block, format!("0 to {MAX_INDEXER_BLOCK}")));
            }
        };
        Ok(Some(Self {
            heads: keys.number("attention.indexer.head_count", HEADS)?,
            width: keys.number("attention.indexer.key_length", rotary.width..=*HEAD_WIDTHS.end())?,
            block,
            kept: keys.number("attention.indexer.top_k", block..=MAX_INDEXER_BUDGET)? / block,
        }))
    }
}
