//! One function for each command.

mod build;
mod check;
mod gpus;

use crate::cli::{self, Cli, Command};
use crate::explain::Explanation;
use crate::fit::{Fitter, Report};
use crate::options::{Request, Settings};
use crate::{Assembler, Error, Result, gguf, nvrtc, output, pack};
use std::path::Path;
use strata_command::paths::{check_output, expand_home};
use strata_command::units::size;
use strata_command::{console, plan_file, staged};

/// How a command that has printed its result ends. Unlike an outright error, a refusal comes with that result.
pub type Verdict = Result<()>;

pub fn run(command: Command, assembler: Option<Box<dyn Assembler>>) -> Result<Verdict> {
    let done = match command {
        Command::Build(arguments) => return build::run(arguments, assembler),
        Command::Fit(arguments) => return fit(arguments),
        Command::Check(arguments) => return check::run(&arguments),
        Command::Explain(arguments) => explain(&arguments),
        Command::Gpus { json } => gpus::run(json),
        Command::Headers { model, output } => headers(&model, &expand_home(&output)),
        Command::InstallNvrtc => console::print(&format!("NVRTC is in {}", nvrtc::install()?.display())),
        Command::Completions { shell } => strata_command::print_completions::<Cli>(shell),
    };
    done.map(Ok)
}

fn fit(arguments: cli::Fit) -> Result<Verdict> {
    let request = Request::new(arguments.input.as_deref(), arguments.settings)?;
    let model = request.open_model()?;
    let fitter = Fitter::new(&model, &request)?;
    let mut report = Report::new(&fitter, &fitter.fit()?);
    // The disk here says nothing about a machine that is only being planned for, so this is no refusal.
    if model.has_weights() && report.fits {
        let lack = build::check_space(request.pack_folder(), pack::bytes_to_write(&model, request.pack_folder())?);
        report.notes.extend(lack.err().map(|lack| format!("A build here would stop: {lack}.")));
    }
    report.print(arguments.json)?;
    Ok(report.verdict())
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
    gguf::save_headers(&request.model, path)?;
    let bytes = path.metadata().map_err(|error| Error::file(path, error))?.len();
    console::print(&format!("Wrote {} ({})", path.display(), size(bytes)))
}
