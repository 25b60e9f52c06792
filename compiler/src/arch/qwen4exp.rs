//! Qwen3.8-Flash-Next: hyper-connections, gated delta nets, attention over selected blocks, experts, a table of hashed
//! n-grams, and a draft block.

use super::Keys;
use super::keys::{HEAD_WIDTHS, HEADS, HIDDEN_WIDTHS, LAYERS, WIDTHS};
use super::settings::{Experts, Heads};
use crate::Result;
use crate::gguf::Gguf;
use crate::graph::{Builder, Drafter, Merged, Network};
use strata_plan::BufferId;
use strata_plan::op::*;

const MAX_STREAMS: u32 = 16;
const MAX_TAPS: u32 = 16;
const MAX_NGRAM: u32 = 8;
const MAX_INDEXER_BLOCK: u32 = 1024;
const MAX_INDEXER_BUDGET: u32 = 1 << 20;

pub(super) fn read(keys: Keys) -> Result<Box<dyn Network>> {
    let block = Block::read(keys)?;
    let count = trunk_layers(keys)?;
    let interval = keys.optional("full_attention_interval", LAYERS)?.unwrap_or(4);
    let recurrent = keys.list::<bool>("attention.recurrent_layers", count)?;
    let recurrent = recurrent.unwrap_or_else(|| (1..=count).map(|number| number % interval != 0).collect());
    let mixer = |(layer, recurrent)| match recurrent {
        true => Delta::read(keys).map(Mixer::Delta),
        false => Selector::read(keys, layer, block.heads).map(Mixer::Attention),
    };
    let mixers = (0..).zip(recurrent).map(mixer).collect::<Result<_>>()?;
    Ok(Box::new(Qwen { block, mixers, ngrams: Ngrams::read(keys, count)? }))
}

fn trunk_layers(keys: Keys) -> Result<u32> {
    let blocks = keys.number("block_count", LAYERS)?;
    Ok(blocks - keys.optional("nextn_predict_layers", 0..=blocks - 1)?.unwrap_or(0))
}

struct Qwen {
    block: Block,
    mixers: Vec<Mixer>,
    ngrams: Option<Ngrams>,
}

enum Mixer {
    Delta(Delta),
    Attention(Option<Selector>),
}

impl Network for Qwen {
    fn trunk(&self, graph: &mut Builder) -> Result<Residual> {
        let block = &self.block;
        let residual = graph.embed(block.streams, block.width, 1.0)?;
        for (layer, mixer) in (0..).zip(&self.mixers) {
            graph.enter_layer(layer);
            if let Some(ngrams) = self.ngrams.as_ref().filter(|ngrams| ngrams.layer == layer) {
                ngrams.add(graph, residual, block.epsilon)?;
            }
            match mixer {
                Mixer::Delta(delta) => block.delta_net(graph, residual, delta)?,
                Mixer::Attention(selector) => block.attention(graph, residual, *selector)?,
            }
            block.experts(graph, residual)?;
        }
        Ok(residual)
    }

    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        self.block.head(graph, "output_hc", residual)
    }

    fn drafter(&self, file: &Gguf) -> Result<Option<Box<dyn Drafter>>> {
        let keys = Keys(file);
        let (block, layer) = (Block::read(keys)?, trunk_layers(keys)?);
        if !file.has_layer(layer) {
            return Ok(None);
        }
        for (things, own, model) in [
            ("layers", layer, self.mixers.len() as u32),
            ("streams", block.streams, self.block.streams),
            ("values in a stream", block.width, self.block.width),
        ] {
            if own != model {
                return Err(file.error(format!("a draft for a model of {own} {things}, but this one has {model}")));
            }
        }
        Ok(Some(Box::new(Draft { block, layer, selector: Selector::read(keys, layer, block.heads)? })))
    }
}

/// What all layers have in common.
#[derive(Clone, Copy)]
struct Block {
    width: u32,
    streams: u32,
    rank: u32,
    epsilon: f32,
    heads: Heads,
    experts: Experts,
    shared_hidden: u32,
}

impl Block {
    fn read(keys: Keys) -> Result<Self> {
        let width = keys.number("embedding_length", WIDTHS)?;
        Ok(Self {
            width,
            streams: keys.number("hyper_connection.count", 1..=MAX_STREAMS)?,
            rank: keys.number("hyper_connection.low_rank", WIDTHS)?,
            epsilon: keys.positive("attention.layer_norm_rms_epsilon")?,
            heads: Heads::read(keys, width)?,
            experts: Experts::read(keys, "expert_feed_forward_length")?,
            shared_hidden: keys.number("expert_shared_feed_forward_length", HIDDEN_WIDTHS)?,
        })
    }

    fn mix(
        &self,
        graph: &mut Builder,
        name: &str,
        input: Residual,
        down: Matrix,
        inject: Option<Product>,
    ) -> Result<BufferId> {
        let channels = self.streams * self.width;
        let gain = graph.gain(&format!("{name}_norm"), channels)?;
        let up = graph.matrix(&format!("{name}_up"), self.rank, channels)?;
        let output = graph.scratch(name);
        graph.push("mix", Op::Mix(Mix { input, gain, epsilon: self.epsilon, down, up, inject, output }));
        Ok(output)
    }

    fn down_and_inject(&self, graph: &mut Builder, name: &str) -> Result<[Matrix; 2]> {
        let [whole, down, inject] = ["down_inject", "down", "inject"].map(|part| format!("{name}_{part}"));
        let parts = [(down.as_str(), self.rank), (inject.as_str(), self.streams)];
        graph.pair(self.streams * self.width, Merged { whole: &whole, parts })
    }

    /// A block's input, and the way back for its result.
    fn connect(&self, graph: &mut Builder, name: &str, residual: Residual) -> Result<(BufferId, Update)> {
        let [down, inject] = self.down_and_inject(graph, name)?;
        let inject = graph.product(inject);
        let input = self.mix(graph, name, residual, down, Some(inject))?;
        Ok((input, Update { residual, weights: Some(inject.output), scale: 1.0 }))
    }

    fn head(&self, graph: &mut Builder, name: &str, residual: Residual) -> Result<()> {
        let down = graph.matrix(&format!("{name}_down"), self.streams * self.width, self.rank)?;
        let input = self.mix(graph, name, residual, down, None)?;
        graph.logits(input, self.width, 1.0)
    }

    fn product(&self, graph: &mut Builder, name: &str, rows: u32) -> Result<Product> {
        graph.matrix(name, self.width, rows).map(|matrix| graph.product(matrix))
    }

    fn delta_net(&self, graph: &mut Builder, residual: Residual, delta: &Delta) -> Result<()> {
        let Delta { key_heads, value_heads, head_width, taps } = *delta;
        let (channels, values) = ((2 * key_heads + value_heads) * head_width, value_heads * head_width);
        let (input, update) = self.connect(graph, "hc_attn", residual)?;
        let mut pair =
            |whole, parts| graph.pair(self.width, Merged { whole, parts }).map(|pair| pair.map(|m| graph.product(m)));
        let [mixed, gate] = pair("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)])?;
        let [beta, alpha] = pair("ssm_beta_alpha", [("ssm_beta", value_heads), ("ssm_alpha", value_heads)])?;
        graph.project("delta net in", input, [mixed, gate, beta, alpha]);

        let output = graph.scratch("delta net heads");
        let net = DeltaNet {
            key_heads,
            value_heads,
            head_width,
            taps,
            epsilon: self.epsilon,
            mixed: mixed.output,
            gate: gate.output,
            alpha: alpha.output,
            beta: beta.output,
            convolution: graph.vector("ssm_conv1d.weight", &[taps, channels])?,
            decay_rate: graph.vector("ssm_a", &[value_heads])?,
            decay_bias: graph.vector("ssm_dt.bias", &[value_heads])?,
            gain: graph.gain("ssm_norm", head_width)?,
            recent: graph.recurrent("recent delta net inputs"),
            state: graph.recurrent("delta net state"),
            journal: graph.recurrent("delta net journal"),
            output,
        };
        graph.push("delta net", Op::DeltaNet(net));
        let matrix = graph.matrix("ssm_out", values, self.width)?;
        graph.project_add("delta net out", output, matrix, update);
        Ok(())
    }

    /// An attention that only stores keys and values, and the products that it needs.
    fn store(&self, graph: &mut Builder, selector: Option<Selector>) -> Result<(Attention, Vec<Product>)> {
        let Heads { kv_count, width, rope_width, rope_base, .. } = self.heads;
        let keys = self.product(graph, "attn_k", kv_count * width)?;
        let values = self.product(graph, "attn_v", kv_count * width)?;
        let mut products = vec![keys, values];
        let indexer = selector.map(|Selector { width, block, .. }| -> Result<_> {
            let raw_keys = self.product(graph, "indexer.k_proj", width)?;
            products.push(raw_keys);
            Ok(Indexer {
                width,
                block,
                raw_keys: raw_keys.output,
                gain: graph.gain("indexer.k_norm", width)?,
                recent: graph.recurrent("recent raw keys"),
                block_keys: graph.per_position("block keys"),
            })
        });
        let attention = Attention {
            kv_heads: kv_count,
            head_width: width,
            epsilon: self.epsilon,
            rope: Rope { width: rope_width, base: rope_base, neighbours: false, factors: None },
            keys: keys.output,
            values: values.output,
            key_gain: Some(graph.gain("attn_k_norm", width)?),
            cache: graph.per_position("keys and values"),
            format: KvFormat::F16,
            indexer: indexer.transpose()?,
            queries: None,
            paging: None,
        };
        Ok((attention, products))
    }

    fn attention(&self, graph: &mut Builder, residual: Residual, selector: Option<Selector>) -> Result<()> {
        let Heads { count, width, .. } = self.heads;
        let (input, update) = self.connect(graph, "hc_attn", residual)?;
        let queries = self.product(graph, "attn_q", 2 * count * width)?;
        let (mut attention, mut products) = self.store(graph, selector)?;
        products.insert(0, queries);
        let selection = if let Some(Selector { heads, width, kept, .. }) = selector {
            let queries = self.product(graph, "indexer.q_proj", heads * width)?;
            products.push(queries);
            let (gain, blocks) = (graph.gain("indexer.q_norm", width)?, graph.scratch("selected blocks"));
            Some(Selection { heads, kept, queries: queries.output, gain, blocks })
        } else {
            ["q_proj", "k_proj", "q_norm", "k_norm"]
                .iter()
                .for_each(|name| graph.ignore(&format!("indexer.{name}.weight")));
            None
        };
        graph.project("attention in", input, products);

        let output = graph.scratch("attended");
        attention.queries = Some(Queries {
            heads: count,
            input: queries.output,
            gated: true,
            gain: Some(graph.gain("attn_q_norm", width)?),
            scale: self.heads.score_scale(),
            selection,
            output,
        });
        graph.push("attention", Op::Attention(attention));
        let matrix = graph.matrix("attn_output", count * width, self.width)?;
        graph.project_add("attention out", output, matrix, update);
        Ok(())
    }

    fn experts(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        let (input, update) = self.connect(graph, "hc_ffn", residual)?;
        let routed = Some(self.experts.routed(graph, self.width)?);
        let output_gate = Some(graph.matrix("ffn_gate_inp_shexp", self.width, 1)?);
        let dense = Some(Dense { output_gate, ..graph.dense("_shexp", self.width, self.shared_hidden)? });
        graph.push("experts", Op::FeedForward(FeedForward { input, routed, dense, update }));
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Delta {
    key_heads: u32,
    value_heads: u32,
    head_width: u32,
    taps: u32,
}

impl Delta {
    fn read(keys: Keys) -> Result<Self> {
        let value_heads = keys.number("ssm.time_step_rank", HEADS)?;
        let head_width = keys.number("ssm.state_size", HEAD_WIDTHS)?;
        keys.optional("ssm.inner_size", value_heads * head_width..=value_heads * head_width)?;
        let key_heads = keys.divisor("ssm.group_count", value_heads)?;
        Ok(Self { key_heads, value_heads, head_width, taps: keys.number("ssm.conv_kernel", 1..=MAX_TAPS)? })
    }
}

/// How a layer picks the blocks that it attends to.
#[derive(Clone, Copy)]
struct Selector {
    heads: u32,
    width: u32,
    block: u32,
    kept: u32,
}

impl Selector {
    /// `None` for a layer that attends to every position.
    fn read(keys: Keys, layer: u32, heads: Heads) -> Result<Option<Self>> {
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
            width: keys.number("attention.indexer.key_length", heads.rope_width..=*HEAD_WIDTHS.end())?,
            block,
            kept: keys.number("attention.indexer.top_k", block..=MAX_INDEXER_BUDGET)? / block,
        }))
    }
}

/// The hashed n-gram embedding, which GGUF calls PLE.
struct Ngrams {
    layer: u32,
    row_width: u32,
    taps: u32,
    boundary: u32,
    multipliers: Vec<u64>,
    heads: Vec<NgramHead>,
}

impl Ngrams {
    fn read(keys: Keys, layers: u32) -> Result<Option<Self>> {
        let layer = match keys.0.list::<u32>(&keys.key("ple.layers"))?.unwrap_or_default()[..] {
            [] => return Ok(None),
            [layer] if layer < layers => layer,
            [layer] => return Err(keys.refuse("ple.layers[0]", layer, format!("0 to {}", layers - 1))),
            ref several => return Err(keys.refuse("ple.layers", format!("{} items long", several.len()), "1 long")),
        };
        let longest = keys.number("ple.ngram_size", 2..=MAX_NGRAM)?;
        let per_order = keys.number("ple.heads_per_ngram", HEADS)?;
        let count = (longest - 1) * per_order;
        let list = |name, length| keys.list::<u64>(name, length)?.ok_or_else(|| keys.0.missing(&keys.key(name)));
        let ranges = list("ple.head_offsets", count)?.into_iter().zip(list("ple.head_vocab_sizes", count)?);
        let heads = (0..).zip(ranges).map(|(head, (offset, size))| match size {
            0 => Err(keys.refuse(&format!("ple.head_vocab_sizes[{head}]"), 0, "above 0")),
            _ => Ok(NgramHead { order: 2 + head / per_order, offset, size }),
        });
        Ok(Some(Self {
            layer,
            row_width: keys.number("embedding_length_per_layer_input", WIDTHS)?,
            taps: keys.number("ple.conv_kernel", 1..=MAX_TAPS)?,
            boundary: keys.number("ple.eos_token_id", 0..=u32::MAX)?,
            multipliers: list("ple.layer_multipliers", longest)?,
            heads: heads.collect::<Result<_>>()?,
        }))
    }

    fn add(&self, graph: &mut Builder, residual: Residual, epsilon: f32) -> Result<()> {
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
        let mut product = |name, rows| graph.matrix(name, columns, rows).map(|matrix| graph.product(matrix));
        let [keys, value] = [product("ple_key", channels)?, product("ple_value", residual.width)?];
        graph.project("n-gram in", gathered, [keys, value]);
        let add = NgramAdd {
            residual,
            epsilon,
            keys: keys.output,
            value: value.output,
            key_gain: graph.gain("ple_norm_key", channels)?,
            query_gain: graph.gain("ple_norm_query", channels)?,
            convolution_gain: graph.gain("ple_norm_conv", channels)?,
            convolution: graph.vector("ple_conv1d.weight", &[self.taps, channels])?,
            taps: self.taps,
            dilation: self.multipliers.len() as u32,
            recent: graph.recurrent("recent n-gram values"),
        };
        graph.push("n-gram add", Op::NgramAdd(add));
        Ok(())
    }
}

/// One more attention layer. It always borrows the model's embeddings and output matrix, not a draft file's copies.
struct Draft {
    block: Block,
    layer: u32,
    selector: Option<Selector>,
}

impl Draft {
    fn input(&self, graph: &mut Builder, hidden: Option<BufferId>) -> Result<Residual> {
        let Block { width, streams, epsilon, .. } = self.block;
        graph.enter_draft(self.layer);
        let output = graph.residual(streams, width);
        let input = DraftInput {
            history: graph.history(),
            table: graph.embeddings(width)?,
            epsilon,
            embedding_gain: graph.gain("nextn.enorm", width)?,
            hidden_gain: graph.gain("nextn.hnorm", streams * width)?,
            recent: graph.hidden_ring(),
            hidden,
            matrix: graph.matrix("nextn.eh_proj", 2 * width, width)?,
            output,
        };
        graph.push("draft input", Op::DraftInput(input));
        Ok(output)
    }
}

impl Drafter for Draft {
    fn follow(&self, graph: &mut Builder, hidden: Option<BufferId>) -> Result<()> {
        let residual = self.input(graph, hidden)?;
        let [down, _] = self.block.down_and_inject(graph, "hc_attn")?;
        let input = self.block.mix(graph, "hc_attn", residual, down, None)?;
        let (attention, products) = self.block.store(graph, self.selector)?;
        graph.project("draft cache in", input, products);
        graph.push("draft cache", Op::Attention(attention));
        Ok(())
    }

    fn guess(&self, graph: &mut Builder) -> Result<Residual> {
        let residual = self.input(graph, None)?;
        self.block.attention(graph, residual, self.selector)?;
        self.block.experts(graph, residual)?;
        Ok(residual)
    }

    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()> {
        self.block.head(graph, "nextn.hc_head", residual)
    }
}
