//! `stratac fit`: all that `build` decides or refuses, short of the cubins and the weights' values.

use super::Verdict;
use crate::fit::{Fitter, Report};
use crate::model::Model;
use crate::options::Request;
use crate::{Result, cli, hub, output, space};
use strata_command::console;
use strata_command::paths::check_output;

pub fn run(arguments: cli::Fit) -> Result<Verdict> {
    let request = Request::new(arguments.input.as_deref(), arguments.settings)?;
    if let Some(survey) = hub::Survey::of(&request)? {
        if arguments.json { output::print_json(&survey) } else { console::print(&survey.text()) }?;
        return Ok(survey.verdict());
    }
    let request = hub::resolve(request)?;
    let model = request.open_model()?;
    let mut report = report(&request, &model)?;
    if report.fits {
        model.text()?;
        check_output(request.plan_path(), &request.inputs())?;
    }
    // The disk here says nothing about a machine that is only being planned for, so this is no refusal.
    if report.fits && (model.has_weights() || request.remote.is_some()) {
        let lack = space::check(&request, &model).err();
        report.notes.extend(lack.map(|lack| format!("A build here would stop: {lack}.")));
    }
    report.print(arguments.json)?;
    Ok(report.verdict())
}

pub fn report(request: &Request, model: &Model) -> Result<Report> {
    let fitter = Fitter::new(model, request)?;
    Ok(Report::new(&fitter, &fitter.fit()?))
}
