//! A model that has been read and checked, and is ready to be laid out for any target.

use crate::gguf::Gguf;
use crate::graph::{self, Graph};
use crate::{Result, arch, tokenizer};
use std::path::Path;
use strata_plan::Text;
use strata_plan::op::Op;

pub struct Model {
    pub(crate) file: Gguf,
    pub(crate) draft_file: Option<Gguf>,
    pub(crate) graph: Graph,
    name: String,
    trained_context: u32,
}

impl Model {
    /// Reads only headers. `path` is any shard, or a headers file; `draft` takes the place of a draft block in the model.
    pub fn open(path: &Path, draft: Option<&Path>) -> Result<Self> {
        let file = Gguf::open(path)?;
        if file.is_draft() {
            return Err(file.error("holds only a draft block; name the model, and give this file with --draft"));
        }
        Self::from_files(file, draft.map(Gguf::open).transpose()?, true)
    }

    /// The same model with no draft block, wherever that came from.
    pub fn without_draft(self) -> Result<Self> {
        Self::from_files(self.file, None, false)
    }

    fn from_files(file: Gguf, draft_file: Option<Gguf>, drafts: bool) -> Result<Self> {
        let network = arch::read(&file)?;
        if let Some(draft) = &draft_file {
            if draft.architecture != file.architecture {
                let (own, model) = (&draft.architecture, &file.architecture);
                return Err(draft.error(format!("a draft for the architecture {own:?}, but the model's is {model:?}")));
            }
            if !draft.is_draft() {
                return Err(draft.error("not a draft file, which has blk.N.nextn tensors and no blk.0"));
            }
            tokenizer::check_draft(&file, draft)?;
        }
        let drafter = match &draft_file {
            Some(draft) => Some(network.drafter(draft)?.ok_or_else(|| draft.error("holds no supported draft block"))?),
            None if drafts => network.drafter(&file)?,
            None => None,
        };
        let graph = graph::build(&file, draft_file.as_ref(), network.as_ref(), drafter.as_deref())?;
        tokenizer::check(&file, graph.vocabulary)?;

        let name = file.get::<String>("general.name")?.unwrap_or_default().replace(char::is_control, " ");
        let name = if name.trim().is_empty() { file.stem.clone() } else { name };
        let trained_context = arch::Keys(&file).number("context_length", 1..=u32::MAX)?;
        Ok(Self { file, draft_file, graph, name, trained_context })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn architecture(&self) -> &str {
        &self.file.architecture
    }

    pub fn trained_context(&self) -> u32 {
        self.trained_context
    }

    pub fn vocabulary(&self) -> u32 {
        self.graph.vocabulary
    }

    /// Not counting a draft block.
    pub fn layers(&self) -> u32 {
        let layer_of_last_update = self.graph.programs[0].operations.iter().rev().find_map(|operation| {
            operation.layer.filter(|_| matches!(operation.op, Op::FeedForward(_) | Op::ProjectAdd(_)))
        });
        layer_of_last_update.map_or(0, |layer| layer + 1)
    }

    pub fn has_routed_experts(&self) -> bool {
        self.graph.programs[0].operations.iter().any(|operation| operation.op.routed().is_some())
    }

    pub fn has_draft(&self) -> bool {
        self.graph.packs.len() > 1
    }

    /// False if the model or its draft came from a headers file.
    pub fn has_weights(&self) -> bool {
        self.file.has_weights && self.draft_file.iter().all(|draft| draft.has_weights)
    }

    /// Decodes the tokenizer and the chat template, and checks that the runtime can use them.
    pub fn text(&self) -> Result<Text> {
        tokenizer::read(&self.file, self.graph.vocabulary)
    }
}
