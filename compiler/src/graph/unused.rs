//! Tensors that no operation reads. Most would change the results, such as a bias or a layer of another kind.

use super::{Builder, Pack};
use crate::Result;
use crate::gguf::{Gguf, Tensor};

/// Parts that Ollama stores in a model's file, by the prefixes of their tensors. The text does not depend on them.
const SEPARATE_PARTS: [(&[&str], &str); 2] =
    [(&["v.", "mm."], "an image encoder"), (&["mtp."], "a draft block in the checkpoint's own layout")];

/// What a draft file may hold copies of. The model's are used.
const COPIES: [&str; 4] = ["token_embd.", "output.", "output_norm.", "output_hc_"];

fn has_prefix(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

impl Builder<'_> {
    /// Gives a note for each part that is left out.
    pub(super) fn check_unused_tensors(&self, draft_file: Option<&Gguf>) -> Result<Vec<String>> {
        let file = self.file(Pack::Model);
        let operations = self.graph.programs.iter().flat_map(|program| &program.operations);
        let last_layer = operations.filter_map(|operation| operation.layer).max();
        let has_draft_block = file.has_draft_block();
        let is_known = |pack, name: &str| self.known.contains(&(pack, name.into()));
        let is_spare = |name: &str| {
            let layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')?.0.parse::<u32>().ok());
            // Draft blocks whose place a draft file takes, or that are not in use.
            let replaced = draft_file.is_some() && layer == last_layer;
            let unused = has_draft_block && layer > last_layer;
            replaced || unused || SEPARATE_PARTS.iter().any(|(prefixes, _)| has_prefix(name, prefixes))
        };
        let refuse = |tensor: &Tensor| {
            Err(tensor.error(format!(
                "is no part of the {} architecture that the file's keys describe, so the results would be wrong",
                file.architecture
            )))
        };
        for (name, tensor) in &file.tensors {
            if !is_known(Pack::Model, name) && !is_known(Pack::Draft, name) && !is_spare(name) {
                return refuse(tensor);
            }
        }
        for (name, tensor) in draft_file.into_iter().flat_map(|draft| &draft.tensors) {
            if !is_known(Pack::Draft, name) && !has_prefix(name, &COPIES) {
                return refuse(tensor);
            }
        }
        let note = |(prefixes, part): (&[&str], &str)| {
            let count = file.tensors.keys().filter(|name| has_prefix(name, prefixes)).count();
            (count > 0)
                .then(|| format!("The file also holds {part} ({count} tensors, {}*), which is skipped.", prefixes[0]))
        };
        Ok(SEPARATE_PARTS.into_iter().filter_map(note).collect())
    }
}
