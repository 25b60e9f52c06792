//! What all draft (MTP) blocks share: a layer's input, made of a token and the hidden state of the position before.

use crate::Result;
use crate::arch::Keys;
use crate::graph::Builder;
use strata_plan::BufferId;
use strata_plan::op::{DraftInput, Op, Residual};

/// Each size is what it counts, the draft's and the model's.
pub(in crate::arch) fn check_draft(keys: Keys, sizes: &[(&str, u32, u32)]) -> Result<()> {
    match sizes.iter().find(|(_, own, model)| own != model) {
        Some((things, own, model)) => {
            Err(keys.file.error(format!("a draft for a model of {own} {things}, but this one has {model}")))
        }
        None => Ok(()),
    }
}

/// Starts the residual of the draft block, which must have been entered.
pub(in crate::arch) fn draft_input(
    graph: &mut Builder,
    streams: u32,
    width: u32,
    epsilon: f32,
    hidden: Option<BufferId>,
) -> Result<Residual> {
    let output = graph.residual(streams, width);
    let input = DraftInput {
        history: graph.history(),
        images: None,
        table: match graph.has("nextn.embed_tokens.weight") {
            true => graph.matrix("nextn.embed_tokens", width, graph.vocabulary())?,
            false => graph.embeddings(width)?,
        },
        epsilon,
        embedding_norm: graph.norm_weight("nextn.enorm", width)?,
        hidden_norm: graph.norm_weight("nextn.hnorm", streams * width)?,
        ring: graph.hidden_ring(),
        hidden,
        matrix: graph.side_by_side("nextn.eh_proj", ["nextn.fc_embd", "nextn.fc_hidden"], width, width)?,
        output,
    };
    graph.push("draft input", Op::DraftInput(input));
    Ok(output)
}
