//! Tokenizer and chat template.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![forbid(unsafe_code)]

mod jinja;
mod merge;
mod segments;
mod shield;
mod split;
mod template;
mod tokenizer;

pub use template::{ChatTemplate, Rendered};
pub use tokenizer::Tokenizer;

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the tokenizer is unusable: {0}")]
    Vocabulary(String),
    #[error("the chat template failed: {0}")]
    Template(String),
}

/// Fails if the runtime could not tokenize with this vocabulary or hold a conversation with this template.
pub fn probe(text: &strata_plan::Text) -> Result<(), Error> {
    let tokenizer = Tokenizer::new(&text.vocabulary)?;
    text.chat_template.as_deref().map(|source| ChatTemplate::new(source, &tokenizer)).transpose()?;
    Ok(())
}

#[cfg(test)]
mod tests;
