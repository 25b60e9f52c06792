//! The architectures, one to a file, over the shared builders in `layers/`. `docs/extending.md` tells how to add one.

mod granitemoe;
mod image_encoder;
mod keys;
mod layers;
mod llama;
mod qwen3;
mod qwen35;
mod qwen4exp;
mod transformer;
mod yarn;

pub(crate) use image_encoder::ImageEncoder;
pub(crate) use keys::Keys;
pub(crate) use yarn::Positions;

use crate::Result;
use crate::graph::Network;

type Reader = fn(Keys) -> Result<Box<dyn Network>>;

pub(crate) struct Architecture {
    /// The value of `general.architecture`.
    name: &'static str,
    read: Reader,
    /// The `tokenizer.ggml.pre` that all its models have, if there is one.
    pub splitter: Option<&'static str>,
}

const ARCHITECTURES: [Architecture; 7] = [
    Architecture { name: "qwen4exp", read: qwen4exp::read, splitter: Some("qwen35") },
    Architecture { name: "qwen35moe", read: qwen35::read_moe, splitter: Some("qwen35") },
    Architecture { name: "qwen35", read: qwen35::read_dense, splitter: Some("qwen35") },
    Architecture { name: "qwen3moe", read: qwen3::read_moe, splitter: Some("qwen2") },
    Architecture { name: "qwen3", read: qwen3::read_dense, splitter: Some("qwen2") },
    Architecture { name: "llama", read: llama::read, splitter: None },
    Architecture { name: "granitemoe", read: granitemoe::read, splitter: None },
];

impl Architecture {
    pub fn of(file: &crate::gguf::Gguf) -> Result<&'static Self> {
        ARCHITECTURES.iter().find(|known| known.name == file.architecture).ok_or_else(|| {
            let known = ARCHITECTURES.map(|known| known.name).join(", ");
            file.error(format!("unknown architecture {:?}; the supported ones are {known}", file.architecture))
        })
    }

    pub fn read(&self, keys: Keys) -> Result<Box<dyn Network>> {
        keys.refuse_unimplemented()?;
        (self.read)(keys)
    }
}
