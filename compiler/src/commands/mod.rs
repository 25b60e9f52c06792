//! One function for each command.

mod build;
mod cache;
mod check;
mod fit;
mod gpus;
mod run;
#[cfg(test)]
pub mod tests;

use crate::cli::{self, Cli, Command};
use crate::explain::Explanation;
use crate::model::Model;
use crate::options::{Request, Settings};
use crate::{Assembler, Error, Result, gguf, hub, nvrtc, output, pack};
use std::path::Path;
use strata_command::paths::{check_output, expand_home};
use strata_command::units::size;
use strata_command::{console, plan_file, staged};

/// How a command that has printed its result ends. Unlike an outright error, a refusal comes with that result.
pub type Verdict = Result<()>;

pub fn run(command: Command, assembler: Option<Box<dyn Assembler>>) -> Result<Verdict> {
    let done = match command {
        Command::Build(arguments) => return build::run(arguments, assembler),
        Command::Fit(arguments) => return fit::run(arguments),
        Command::Run(arguments) => return run::run(arguments, assembler),
        Command::Cache(arguments) => cache::run(&arguments),
        Command::Check(arguments) => return check::run(&arguments),
        Command::Explain(arguments) => explain(&arguments),
        Command::Gpus { json } => gpus::run(json),
        Command::Headers { model, output } => headers(&model, &expand_home(&output)),
        Command::InstallNvrtc => console::print(&format!("NVRTC is in {}", nvrtc::install()?.display())),
        Command::Completions { shell } => strata_command::print_completions::<Cli>(shell),
    };
    done.map(Ok)
}

fn explain(arguments: &cli::Explain) -> Result<()> {
    let path = expand_home(&arguments.plan);
    let plan = plan_file::read(&path)?;
    let explanation = Explanation::new(&plan, arguments.layer)?;
    match arguments.html.as_deref().map(expand_home) {
        Some(page) => {
            check_output(&page, &[&path])?;
            staged::write(&page, explanation.html(&plan).as_bytes())?;
            console::print(&format!("Wrote {}", page.display()))
        }
        None if arguments.json => output::print_json(&explanation),
        None => console::print(&explanation.text()),
    }
}

fn headers(model: &Path, path: &Path) -> Result<()> {
    let request = Request::new(Some(model), Settings::default())?;
    check_output(path, &request.inputs())?;
    let source = hub::resolve_for_headers(&request.model)?;
    // A draft block does not open as a model, and is never built from its headers.
    let fingerprints = Model::open(&source, None).map_or(Ok(Vec::new()), |model| pack::fingerprints(&model))?;
    gguf::save_headers(&source, path, &fingerprints)?;
    let bytes = path.metadata().map_err(|error| Error::file(path, error))?.len();
    console::print(&format!("Wrote {} ({})", path.display(), size(bytes)))
}
