//! The architectures, one to a file. `docs/extending.md` tells how to add one.

mod granitemoe;
mod keys;
mod llama;
mod qwen4exp;
mod settings;

pub(crate) use keys::Keys;

use crate::Result;
use crate::gguf::Gguf;
use crate::graph::Network;

type Reader = fn(Keys) -> Result<Box<dyn Network>>;

/// By the value of `general.architecture`.
const ARCHITECTURES: [(&str, Reader); 3] =
    [("qwen4exp", qwen4exp::read), ("llama", llama::read), ("granitemoe", granitemoe::read)];

pub(crate) fn read(file: &Gguf) -> Result<Box<dyn Network>> {
    let Some((_, reader)) = ARCHITECTURES.iter().find(|(name, _)| *name == file.architecture) else {
        let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
        return Err(file.error(format!("unknown architecture {:?}; the supported ones are {known}", file.architecture)));
    };
    reader(Keys(file))
}
