//! One function for each command.

mod build;
mod check;
mod gpus;

use crate::cli::{self, Cli, Command};
use crate::explain::Explanation;
use crate::fit::{Fitter, Report};
use crate::options::{Request, expand_home};
use crate::units::size;
use crate::{Assembler, Error, Result, gguf, nvrtc, output, pack};
use clap::CommandFactory;
use std::io::Read;
use std::path::Path;
use strata_plan::Plan;

/// How a command that has printed its result ends. Unlike an outright error, a refusal comes with that result.
pub type Verdict = Result<()>;

pub fn run(command: Command, assembler: Option<Box<dyn Assembler>>) -> Result<Verdict> {
    let done = match command {
        Command::Build(arguments) => return build::run(arguments, assembler),
        Command::Fit(arguments) => return fit(arguments),
        Command::Check(arguments) => return check::run(&arguments),
        Command::Explain(arguments) => explain(&arguments),
        Command::Gpus { json } => gpus::run(json),
        Command::Headers { model, output } => headers(&expand_home(&model), &expand_home(&output)),
        Command::InstallNvrtc => output::print(&format!("NVRTC is in {}", nvrtc::install()?.display())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "stratac", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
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
    let plan = read_plan(&path)?;
    let explanation = Explanation::new(&plan, arguments.layer)?;
    match arguments.html.as_deref().map(expand_home) {
        Some(page) => {
            output::check_output(&page, &[&path])?;
            output::write_by_rename(&page, explanation.html(&plan).as_bytes())?;
            output::print(&format!("Wrote {}", page.display()))
        }
        None if arguments.json => output::print_json(&explanation),
        None => output::print(&explanation.text()),
    }
}

fn headers(model: &Path, path: &Path) -> Result<()> {
    output::check_output(path, &[model])?;
    gguf::save_headers(model, path)?;
    let bytes = path.metadata().map_err(|error| Error::file(path, error))?.len();
    output::print(&format!("Wrote {} ({})", path.display(), size(bytes)))
}

/// Reads, decodes and verifies.
fn read_plan(path: &Path) -> Result<Plan> {
    /// Far above any plan, and far below a model named by mistake.
    const MAX_BYTES: u64 = 1 << 30;
    let unreadable = |error| Error::file(path, format!("cannot be read: {error}"));
    let file = std::fs::File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    if length > MAX_BYTES {
        return Err(Error::file(
            path,
            format!("it is not a plan: it has {length} bytes, and the limit is {MAX_BYTES}"),
        ));
    }
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    let bad = |cause: &dyn std::fmt::Display| Error::file(path, format!("{cause}; `stratac build` makes a new plan"));
    let plan = strata_plan::file::decode(&bytes).map_err(|error| bad(&error))?;
    strata_plan::verify(&plan).map_err(|error| bad(&error))?;
    Ok(plan)
}
