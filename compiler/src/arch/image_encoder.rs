//! Image encoders, from llama.cpp's `mmproj` files: a vision transformer, and a projector into the model's embeddings.

use super::keys::{HEADS, Keys, LAYERS};
use crate::gguf::Gguf;
use crate::graph::{self, Builder, Graph, Join};
use crate::{Error, Result};
use strata_plan::op::{Affine, Epilogue, LayerNorm, Op, PatchAttention, PositionEmbedding, Rope, RopePair, padded};
use strata_plan::{BufferId, MAX_IMAGE_TOKENS, Resizing, Vision, VisionPorts};

const DEFAULT_TOKENS: u32 = 1024;
/// Qwen's processor enlarges a smaller image.
const LEAST_TOKENS: u32 = 64;
const ROPE_BASE: f64 = 10_000.0;
const WIDTHS: std::ops::RangeInclusive<u32> = 8..=8192;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Qwen,
    Idefics,
}

struct Projector {
    name: &'static str,
    kind: Kind,
    architectures: &'static [&'static str],
    /// What the chat template writes for an image.
    token: &'static str,
}

const PROJECTORS: [Projector; 2] = [
    Projector {
        name: "qwen3vl_merger",
        kind: Kind::Qwen,
        architectures: &["qwen4exp", "qwen35", "qwen35moe"],
        token: "<|image_pad|>",
    },
    Projector { name: "idefics3", kind: Kind::Idefics, architectures: &["llama"], token: "<image>" },
];

pub(crate) struct ImageEncoder {
    kind: Kind,
    token: u32,
    layers: u32,
    width: u32,
    heads: u32,
    epsilon: f32,
    patch: u32,
    merge: u32,
    /// Of the table of positions.
    side: u32,
    embedding_width: u32,
    resizing: Resizing,
    mean: [f32; 3],
    deviation: [f32; 3],
}

impl ImageEncoder {
    /// Refuses an encoder that was not made for `model`, whose programs `graph` has.
    pub fn read(file: &Gguf, model: &Gguf, graph: &Graph, most_tokens: Option<u32>) -> Result<Self> {
        let (projector, keys) = (projector(file)?, Keys::new(file));
        let embedding_width = keys.number("vision.projection_dim", 1..=1 << 16)?;
        let token = check_model(file, model, graph, projector, embedding_width)?;
        let width = keys.number("vision.embedding_length", WIDTHS)?;
        let heads = keys.number("vision.attention.head_count", HEADS)?;
        if !width.is_multiple_of(8) || !width.is_multiple_of(4 * heads) {
            return Err(keys.refuse(
                "vision.embedding_length",
                width,
                format!("a multiple of 8 and of 4 times {heads}"),
            ));
        }
        if file.list::<bool>("clip.vision.is_deepstack_layers")?.is_some_and(|layers| layers.contains(&true)) {
            return Err(file.error("has DeepStack layers (clip.vision.is_deepstack_layers), which are not supported"));
        }
        let (patch, size) = (keys.number("vision.patch_size", 1..=64)?, keys.number("vision.image_size", 64..=4096)?);
        let merge = match projector.kind {
            Kind::Qwen => keys.optional("vision.spatial_merge_size", 1..=16)?.unwrap_or(2),
            Kind::Idefics => keys.number("vision.projector.scale_factor", 1..=16)?,
        };
        let resizing = match projector.kind {
            Kind::Qwen => by_area(keys, patch * merge, most_tokens)?,
            Kind::Idefics => in_tiles(keys, size, patch * merge, most_tokens)?,
        };
        let channels = |name: &str, sound: fn(&f32) -> bool| match keys.list::<f32>(name, 3)? {
            Some(values) if values.iter().all(sound) => Ok([values[0], values[1], values[2]]),
            Some(values) => Err(keys.refuse(name, format!("{values:?}"), "ordinary numbers")),
            None => Err(file.missing(&keys.key(name))),
        };
        Ok(Self {
            kind: projector.kind,
            token,
            layers: keys.number("vision.block_count", LAYERS)?,
            width,
            heads,
            epsilon: keys.positive("vision.attention.layer_norm_epsilon")?,
            patch,
            merge,
            side: size / patch,
            embedding_width,
            resizing,
            mean: channels("vision.image_mean", |mean| mean.is_finite())?,
            deviation: channels("vision.image_std", |deviation| deviation.is_normal())?,
        })
    }

    pub fn vision(&self, ports: VisionPorts) -> Vision {
        let &Self { kind, token, patch, merge, embedding_width: width, resizing, mean, deviation, .. } = self;
        Vision { token, resizing, patch, merge, mean, deviation, grid_positions: kind == Kind::Qwen, width, ports }
    }

    /// From one port to the other.
    pub fn build(&self, graph: &mut Builder, VisionPorts { pixels, encoded, .. }: VisionPorts) -> Result<()> {
        let &Self { width, merge, patch, side, .. } = self;
        let (residual, patches) = (graph.scratch("patches"), merge * merge);
        // Qwen's two kernels are for two frames of a video, and a still image is both.
        let kernels = ["v.patch_embd.weight", "v.patch_embd.weight.1"].map(String::from);
        let kernels = &kernels[..if self.kind == Kind::Qwen { 2 } else { 1 }];
        let matrix = graph.joined_matrix(kernels, Join::Sum, &[patch, patch, 3], width)?;
        let bias = Some(graph.vector("v.patch_embd.bias", &[width])?);
        let embed = Affine { patches, input: pixels, matrix, bias, epilogue: Epilogue::Store, output: residual };
        graph.push("patch embedding", Op::Affine(embed));
        let table = graph.vector("v.position_embd.weight", &[width, side * side])?;
        graph.push("patch positions", Op::PositionEmbedding(PositionEmbedding { merge, width, side, table, residual }));

        (0..self.layers).try_for_each(|layer| self.block(graph, &format!("v.blk.{layer}"), residual))?;

        // Without padding, a token's patches are the projector's input as they lie.
        let (joined, all) = (self.norm(graph, "v.post_ln", residual, width)?, patches * width);
        if !all.is_multiple_of(32) {
            return Err(graph.encoder_error(format!("a token's patches have {all} values, not a multiple of 32")));
        }
        let (input, columns, last) = match self.kind {
            Kind::Qwen => {
                let (hidden, rows) = (graph.scratch("mm.0"), graph.rows_of("mm.0.weight")?);
                let first = Linear { names: &["mm.0".into()], patches: 1, columns: all, rows };
                first.push(graph, "projector", joined, Epilogue::Gelu, hidden)?;
                (hidden, rows, "mm.2")
            }
            Kind::Idefics => (joined, all, "mm.model.fc"),
        };
        let last = Linear { names: &[last.into()], patches: 1, columns, rows: self.embedding_width };
        last.push(graph, "projector output", input, Epilogue::Narrow, encoded)
    }

    fn block(&self, graph: &mut Builder, block: &str, residual: BufferId) -> Result<()> {
        let &Self { width, merge, heads, .. } = self;
        let (name, patches) = (|name: &str| format!("{block}.{name}"), merge * merge);
        let normalised = self.norm(graph, &name("ln1"), residual, padded(width))?;
        let (qkv, attended) = (graph.scratch(&name("qkv")), graph.scratch(&name("attended")));
        let (names, rows) = match graph.has(&name("attn_qkv.weight")) {
            true => (vec![name("attn_qkv")], 3 * width),
            false => (["attn_q", "attn_k", "attn_v"].map(name).into(), width),
        };
        Linear { names: &names, patches, columns: width, rows }.push(graph, "qkv", normalised, Epilogue::Store, qkv)?;
        let attention =
            PatchAttention { merge, heads, head_width: width / heads, rope: self.rope(), qkv, output: attended };
        graph.push("attention", Op::PatchAttention(attention));
        let output = Linear { names: &[name("attn_out")], patches, columns: width, rows: width };
        output.push(graph, "attention output", attended, Epilogue::Add, residual)?;

        // Older converters exchanged the two names.
        let (mut up, mut down) = (name("ffn_up"), name("ffn_down"));
        if graph.rows_of(&format!("{down}.weight"))? != width {
            (up, down) = (down, up);
        }
        let (hidden, rows) = (graph.scratch(&up), graph.rows_of(&format!("{up}.weight"))?);
        let normalised = self.norm(graph, &name("ln2"), residual, padded(width))?;
        Linear { names: &[up], patches, columns: width, rows }.push(
            graph,
            "up",
            normalised,
            Epilogue::GeluTanh,
            hidden,
        )?;
        Linear { names: &[down], patches, columns: rows, rows: width }.push(
            graph,
            "down",
            hidden,
            Epilogue::Add,
            residual,
        )
    }

    fn norm(&self, graph: &mut Builder, name: &str, input: BufferId, stride: u32) -> Result<BufferId> {
        let &Self { width, merge, epsilon, .. } = self;
        let (weight, bias) = (graph.norm_weight(name, width)?, graph.vector(&format!("{name}.bias"), &[width])?);
        let (output, patches) = (graph.scratch(name), merge * merge);
        graph.push("norm", Op::LayerNorm(LayerNorm { patches, width, epsilon, input, weight, bias, output, stride }));
        Ok(output)
    }

    /// Half of a head's pairs follow the row, and the rest the column.
    fn rope(&self) -> Rope {
        let each = if self.kind == Kind::Qwen { self.width / self.heads / 4 } else { 0 };
        let pair =
            |index: u32| RopePair::new(ROPE_BASE.powf(-f64::from(index % each) / f64::from(each)), 1 + index / each);
        Rope { pairs: (0..2 * each).map(pair).collect(), interleaved: false, magnitude: 1.0, factors: None }
    }
}

/// Layers of one shape with one input, which become one matmul.
struct Linear<'a> {
    names: &'a [String],
    patches: u32,
    columns: u32,
    /// Of each.
    rows: u32,
}

impl Linear<'_> {
    fn push(
        self,
        graph: &mut Builder,
        name: &str,
        input: BufferId,
        epilogue: Epilogue,
        output: BufferId,
    ) -> Result<()> {
        let named = |suffix: &str| self.names.iter().map(|name| format!("{name}.{suffix}")).collect::<Vec<_>>();
        let matrix = graph.joined_matrix(&named("weight"), Join::Stack, &[self.columns], self.rows)?;
        // Idefics3's projector alone has none.
        let has_bias = self.names != ["mm.model.fc"];
        let bias = has_bias.then(|| graph.joined_vector(&named("bias"), self.rows)).transpose()?;
        graph.push(name, Op::Affine(Affine { patches: self.patches, input, matrix, bias, epilogue, output }));
        Ok(())
    }
}

fn projector(file: &Gguf) -> Result<&'static Projector> {
    if file.architecture != "clip" {
        let own = &file.architecture;
        return Err(
            file.error(format!("is no image encoder: its architecture is {own:?}, and an mmproj file's \"clip\""))
        );
    }
    let name =
        file.get::<String>("clip.projector_type")?.map_or_else(|| file.required("clip.vision.projector_type"), Ok)?;
    PROJECTORS.iter().find(|known| known.name == name).ok_or_else(|| {
        let known = PROJECTORS.map(|known| known.name).join(" and ");
        file.error(format!("has the projector {name:?}; the supported ones are {known}"))
    })
}

/// Gives the model's image token.
fn check_model(file: &Gguf, model: &Gguf, graph: &Graph, projector: &Projector, width: u32) -> Result<u32> {
    let name = |file: &Gguf| file.get::<String>("general.name").ok().flatten().unwrap_or_else(|| file.stem.clone());
    let refuse = |cause: String| {
        file.error(format!("{:?} is an image encoder for another model than {:?}: {cause}", name(file), name(model)))
    };
    if !projector.architectures.contains(&model.architecture.as_str()) {
        let (projector, suited, own) = (projector.name, projector.architectures.join(", "), &model.architecture);
        return Err(refuse(format!("its projector {projector} is for {suited}, and the model is {own}")));
    }
    let wanted = graph::embedding_width(graph);
    if width != wanted {
        return Err(refuse(format!("its embeddings have {width} values, and the model's {wanted}")));
    }
    let tokens = model.list::<String>("tokenizer.ggml.tokens")?.unwrap_or_default();
    let token = tokens.iter().position(|token| token == projector.token);
    let token = token.ok_or_else(|| refuse(format!("the model has no token {}", projector.token)))?;
    let in_plane = |op: &Op| matches!(op, Op::Attention(op) if op.rope.pairs.iter().any(|pair| pair.axis > 0));
    if projector.kind == Kind::Qwen && !graph.programs[0].operations.iter().any(|each| in_plane(&each.op)) {
        return Err(refuse("the model has no rope.dimension_sections for an image's height and width".into()));
    }
    Ok(token as u32)
}

fn by_area(keys: Keys, token_side: u32, most: Option<u32>) -> Result<Resizing> {
    let tokens =
        |name| Ok::<_, Error>(keys.optional(name, 1..=u32::MAX)?.map(|pixels| (pixels / token_side.pow(2)).max(1)));
    let own = tokens("vision.image_max_pixels")?.unwrap_or(MAX_IMAGE_TOKENS);
    let most = most.unwrap_or(DEFAULT_TOKENS.min(own));
    Ok(Resizing::Area { least: tokens("vision.image_min_pixels")?.unwrap_or(LEAST_TOKENS).min(most), most })
}

fn in_tiles(keys: Keys, side: u32, token_side: u32, most: Option<u32>) -> Result<Resizing> {
    if !side.is_multiple_of(token_side) {
        return Err(keys.refuse("vision.image_size", side, format!("a multiple of {token_side}")));
    }
    // Early converters left the key out, and every Idefics3 has four tiles a side.
    let longest = keys.optional("vision.preproc_image_size", side..=16 * side)?.unwrap_or(4 * side);
    let tile = (side / token_side).pow(2);
    match most {
        None => Ok(Resizing::Tiles { side, longest }),
        Some(most) if most < tile => Err(Error::Usage(format!("--image-tokens is {most}, and one tile has {tile}"))),
        Some(most) => Ok(Resizing::Tiles { side, longest: longest.min(side * (most / tile - 1).isqrt().max(1)) }),
    }
}
