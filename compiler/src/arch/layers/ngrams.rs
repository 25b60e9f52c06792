//! The hashed n-gram embedding, which GGUF calls PLE.

use crate::Result;
use crate::arch::Keys;
use crate::arch::keys::{HEADS, TAPS, WIDTHS};
use crate::graph::Builder;
use strata_plan::op::{NgramAdd, NgramGather, NgramHead, Op, Residual};

const MAX_NGRAM: u32 = 8;

pub(in crate::arch) struct Ngrams {
    pub layer: u32,
    row_width: u32,
    taps: u32,
    boundary: u32,
    multipliers: Vec<u64>,
    heads: Vec<NgramHead>,
}

impl Ngrams {
    pub fn read(keys: Keys, layers: u32) -> Result<Option<Self>> {
        let layer = match keys.file.list::<u32>(&keys.key("ple.layers"))?.unwrap_or_default()[..] {
            [] => return Ok(None),
            [layer] if layer < layers => layer,
            [layer] => return Err(keys.refuse("ple.layers[0]", layer, format!("0 to {}", layers - 1))),
            ref several => return Err(keys.refuse("ple.layers", format!("{} items long", several.len()), "1 long")),
        };
        let longest = keys.number("ple.ngram_size", 2..=MAX_NGRAM)?;
        let per_order = keys.number("ple.heads_per_ngram", HEADS)?;
        let count = (longest - 1) * per_order;
        let list = |name, length| keys.list::<u64>(name, length)?.ok_or_else(|| keys.file.missing(&keys.key(name)));
        let ranges = list("ple.head_offsets", count)?.into_iter().zip(list("ple.head_vocab_sizes", count)?);
        let heads = (0..).zip(ranges).map(|(head, (offset, size))| match size {
            0 => Err(keys.refuse(&format!("ple.head_vocab_sizes[{head}]"), 0, "above 0")),
            _ => Ok(NgramHead { order: 2 + head / per_order, offset, size }),
        });
        Ok(Some(Self {
            layer,
            row_width: keys.number("embedding_length_per_layer_input", WIDTHS)?,
            taps: keys.number("ple.conv_kernel", TAPS)?,
            boundary: keys.number("ple.eos_token_id", 0..=u32::MAX)?,
            multipliers: list("ple.layer_multipliers", longest)?,
            heads: heads.collect::<Result<_>>()?,
        }))
    }

    pub fn add(&self, graph: &mut Builder, residual: Residual, epsilon: f32) -> Result<()> {
        let needed = self.heads.iter().map(|head| head.offset.saturating_add(head.size)).max().unwrap_or(0);
        let (table, format, rows) =
            graph.in_model(|graph| graph.table("per_layer_token_embd.weight", self.row_width, needed))?;
        let gathered = graph.scratch("n-gram rows");
        let gather = NgramGather {
            history: graph.history(),
            table,
            format,
            rows,
            row_width: self.row_width,
            table_scale: graph.in_model(|graph| graph.optional_vector("per_layer_token_embd.scale", 1))?,
            boundary: self.boundary,
            multipliers: self.multipliers.clone(),
            heads: self.heads.clone(),
            output: gathered,
        };
        graph.push("n-gram gather", Op::NgramGather(gather));

        let (columns, channels) = (self.heads.len() as u32 * self.row_width, residual.streams * residual.width);
        let keys = graph.projection("ple_key", columns, channels)?;
        let value = graph.projection("ple_value", columns, residual.width)?;
        graph.project("n-gram in", gathered, [keys, value]);
        let add = NgramAdd {
            residual,
            epsilon,
            keys: keys.output,
            value: value.output,
            key_norm: graph.norm_weight("ple_norm_key", channels)?,
            query_norm: graph.norm_weight("ple_norm_query", channels)?,
            convolution_norm: graph.norm_weight("ple_norm_conv", channels)?,
            convolution: graph.vector("ple_conv1d.weight", &[self.taps, channels])?,
            taps: self.taps,
            dilation: self.multipliers.len() as u32,
            ring: graph.recurrent("recent n-gram values"),
        };
        graph.push("n-gram add", Op::NgramAdd(add));
        Ok(())
    }
}
