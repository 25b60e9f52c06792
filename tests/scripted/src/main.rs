//! The real engine and server on a scripted model, for tests only.

#![forbid(unsafe_code)]

mod model;
mod script;
mod sequence;
#[cfg(test)]
mod tests;

use clap::Parser;
use std::process::ExitCode;
use std::sync::Arc;
use strata_command::Result;
use strata_generate::{ChatFormat, Model};
use strata_server::Loader;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    shape: model::Shape,
    /// A chat template to use in place of the usual one.
    #[arg(long)]
    template: Option<String>,
    #[arg(long, default_value_t = strata_command::requests::REQUEST_BYTES)]
    request_bytes: u64,
    #[command(flatten)]
    generation: strata_generate::Options,
    #[command(flatten)]
    server: strata_server::Options,
}

struct Served {
    shape: model::Shape,
    model: Option<model::Scripted>,
}

impl Loader for Served {
    fn model(&mut self) -> Result<&mut dyn Model> {
        Ok(self.model.get_or_insert_with(|| model::Scripted::new(self.shape)))
    }

    fn unload(&mut self) -> Result<()> {
        self.model = None;
        Ok(())
    }
}

fn serve(arguments: Arguments) -> Result<()> {
    let port = arguments.server.bind()?;
    let mut text = script::text();
    text.chat_template = arguments.template.or(text.chat_template);
    let chat_format = Arc::new(ChatFormat::new(&text, &arguments.generation)?);
    let served = &mut Served { shape: arguments.shape, model: None };
    strata_server::serve(served, chat_format, port, "scripted", arguments.request_bytes)
}

fn main() -> ExitCode {
    strata_command::main(std::env::args_os(), serve)
}
