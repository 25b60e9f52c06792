//! A model that has been read and checked, and is ready to be laid out for any target.

use crate::Result;
use crate::arch::{Architecture, ImageEncoder, Keys, Positions};
use crate::gguf::Gguf;
use crate::graph::{self, Graph, Network, Pack};
use crate::tokenizer::{self, Template};
use std::path::Path;
use strata_plan::op::Op;
use strata_plan::{Text, TokenKind};

/// What the options change of a model.
#[derive(Default)]
pub struct Overrides<'a> {
    pub draft: Draft<'a>,
    pub encoder: Encoder<'a>,
    /// The most for one image.
    pub image_tokens: Option<u32>,
    pub yarn: Option<f32>,
    pub chat_template: Option<Template>,
}

#[derive(Clone, Copy, Default)]
pub enum Draft<'a> {
    /// The block in the model's file, if there is one.
    #[default]
    Own,
    File(&'a Path),
    None,
}

#[derive(Clone, Copy, Default)]
pub enum Encoder<'a> {
    #[default]
    None,
    File(&'a Path),
    /// Published beside the model. Nobody asked for it, so it is left out if it cannot be used.
    Found(&'a Path),
}

pub struct Model {
    pub(crate) file: Gguf,
    pub(crate) draft_file: Option<Gguf>,
    pub(crate) encoder_file: Option<Gguf>,
    pub(crate) chat_template: Option<Template>,
    pub(crate) graph: Graph,
    pub(crate) positions: Positions,
    name: String,
}

impl Model {
    /// Reads only headers. `path` is any shard, or a headers file; `draft` takes the place of a draft block in the model.
    pub fn open(path: &Path, draft: Option<&Path>) -> Result<Self> {
        Self::open_with(path, Overrides { draft: draft.map_or(Draft::Own, Draft::File), ..Overrides::default() })
    }

    pub fn open_with(
        path: &Path,
        Overrides { draft, encoder, image_tokens, yarn, chat_template }: Overrides,
    ) -> Result<Self> {
        let file = Gguf::open(path)?;
        if file.architecture == "clip" {
            return Err(file.error("holds only an image encoder; name the model, and give this file with --vision"));
        }
        if file.is_draft() {
            return Err(file.error("holds only a draft block; name the model, and give this file with --draft"));
        }
        let (architecture, positions) = (Architecture::of(&file)?, Positions::read(&file, yarn)?);
        let keys = Keys { file: &file, yarn: positions.yarn };
        let network = architecture.read(keys)?;
        let (graph, draft_file) = match draft {
            Draft::Own => (with_own_draft(keys, network.as_ref())?, None),
            Draft::File(path) => {
                let draft_file = Gguf::open(path)?;
                (with_draft_file(keys, network.as_ref(), &draft_file)?, Some(draft_file))
            }
            Draft::None => (graph::build(&file, None, network.as_ref(), None)?, None),
        };
        tokenizer::check(&file, graph.vocabulary)?;
        let (graph, encoder_file) = with_encoder(graph, &file, encoder, image_tokens)?;

        let name = file.get::<String>("general.name")?.unwrap_or_default().replace(char::is_control, " ");
        let name = if name.trim().is_empty() { file.stem.clone() } else { name };
        Ok(Self { file, draft_file, encoder_file, chat_template, graph, positions, name })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn architecture(&self) -> &str {
        &self.file.architecture
    }

    /// The one that it was trained for, or that YaRN stretches this to.
    pub fn longest_context(&self) -> u32 {
        self.positions.longest_context
    }

    /// Sentences on how the model differs from its file.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.graph.notes.iter().cloned().chain(self.positions.note())
    }

    pub fn vocabulary(&self) -> u32 {
        self.graph.vocabulary
    }

    /// Not counting a draft block.
    pub fn layers(&self) -> u32 {
        let layer_of_last_update = self.graph.programs[0].operations.iter().rev().find_map(|operation| {
            operation.layer.filter(|_| matches!(operation.op, Op::FeedForward(_) | Op::LinearAdd(_)))
        });
        layer_of_last_update.map_or(0, |layer| layer + 1)
    }

    pub fn has_routed_experts(&self) -> bool {
        self.graph.programs[0].operations.iter().any(|operation| operation.op.routed().is_some())
    }

    pub fn has_draft(&self) -> bool {
        self.graph.packs.contains_key(&Pack::Draft)
    }

    pub fn has_encoder(&self) -> bool {
        self.encoder_file.is_some()
    }

    /// False if the model, its draft or its image encoder came from a headers file.
    pub fn has_weights(&self) -> bool {
        self.file.has_weights && self.draft_file.iter().chain(&self.encoder_file).all(|file| file.has_weights)
    }

    /// Decodes the tokenizer and the chat template, and checks that the runtime can use them.
    pub fn text(&self) -> Result<Text> {
        let text = tokenizer::read(&self.file, self.graph.vocabulary, self.chat_template.as_ref())?;
        let (tokens, kinds) = (&text.vocabulary.tokens, &text.vocabulary.kinds);
        match self.graph.vision.as_ref().map(|vision| vision.token as usize) {
            Some(token) if !matches!(kinds[token], TokenKind::Control | TokenKind::UserDefined) => Err(self
                .file
                .error(format!("its image token {} is not a special one; use --vision none", tokens[token]))),
            _ => Ok(text),
        }
    }
}

fn with_encoder(
    mut graph: Graph,
    model: &Gguf,
    encoder: Encoder,
    tokens: Option<u32>,
) -> Result<(Graph, Option<Gguf>)> {
    let add = |graph: Graph, path| {
        let file = Gguf::open(path)?;
        let encoder = ImageEncoder::read(&file, model, &graph, tokens)?;
        Ok((graph::with_encoder(graph, model, &file, &encoder)?, Some(file)))
    };
    match encoder {
        Encoder::None => Ok((graph, None)),
        Encoder::File(path) => add(graph, path),
        Encoder::Found(path) => add(graph.clone(), path).or_else(|cause| {
            graph.notes.push(format!("The model's image encoder is skipped, so it reads only text: {cause}."));
            Ok((graph, None))
        }),
    }
}

/// A draft block changes only speed, so one that cannot be read is no reason to refuse its model.
fn with_own_draft(keys: Keys, network: &dyn Network) -> Result<Graph> {
    let drafting = network.drafter(keys).and_then(|drafter| graph::build(keys.file, None, network, drafter.as_deref()));
    drafting.or_else(|cause| {
        let mut graph = graph::build(keys.file, None, network, None)?;
        graph.notes.push(format!("The model's draft block is skipped, so decoding is slower: {cause}."));
        Ok(graph)
    })
}

fn with_draft_file(keys: Keys, network: &dyn Network, draft: &Gguf) -> Result<Graph> {
    let (own, model) = (&draft.architecture, &keys.file.architecture);
    if own != model {
        return Err(draft.error(format!("a draft for the architecture {own:?}, but the model's is {model:?}")));
    }
    if !draft.is_draft() {
        return Err(draft.error("not a draft file, which has blk.N.nextn tensors and no blk.0"));
    }
    tokenizer::check_draft(keys.file, draft)?;
    let drafter = network.drafter(Keys { file: draft, ..keys })?;
    let drafter = drafter.ok_or_else(|| draft.error("holds no supported draft block"))?;
    graph::build(keys.file, Some(draft), network, Some(drafter.as_ref()))
}
