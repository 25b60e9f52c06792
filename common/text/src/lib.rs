//! Tokenizer and chat template.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

mod jinja;
mod merge;
mod meter;
mod segments;
mod shield;
mod split;
mod template;
mod tokenizer;
mod traits;

pub use meter::{Meter, Stopped, Unmetered, footprint, json_bytes};
pub use split::splitter_names;
pub use template::{ChatTemplate, Rendered};
pub use tokenizer::{Bounds, Tokenizer};
pub use traits::{CallForm, Traits};

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the tokenizer is unusable: {0}")]
    Vocabulary(String),
    #[error("the chat template failed: {0}")]
    Template(String),
    /// Tokenizing stopped at its limit. The count is an estimate for the whole text.
    #[error("the text has about {0} tokens")]
    TooLong(usize),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

/// Fails if the runtime could not tokenize with this vocabulary or hold a conversation with this template.
/// Returns a warning if it could not read the model's tool calls.
pub fn probe(text: &strata_plan::Text) -> Result<Option<&'static str>, Error> {
    let tokenizer = Tokenizer::new(&text.vocabulary)?;
    let template = text.chat_template.as_deref().map(|source| ChatTemplate::new(source, &tokenizer)).transpose()?;
    Ok(template.and_then(|template| template.warning()))
}

#[cfg(test)]
mod tests;
