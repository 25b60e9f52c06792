//! `stratac build`: fit, then kernels and weights side by side, then the verifier, then the plan.

use super::Verdict;
use crate::cubins::{Cubin, Workshop};
use crate::fit::{Fit, Fitter, Report};
use crate::model::Model;
use crate::options::{Request, quoted};
use crate::output::progress_bar;
use crate::{Assembler, Error, Result, cli, nvrtc, pack};
use indicatif::MultiProgress;
use serde_json::json;
use std::path::Path;
use std::time::Instant;
use strata_command::paths::{check_output, expand_home, folder_of};
use strata_command::units::size;
use strata_command::{console, staged};

/// Cubins, programs and the vocabulary; far more than they take.
const PLAN_BYTES: u64 = 64 << 20;

pub fn run(arguments: cli::Build, assembler: Option<Box<dyn Assembler>>) -> Result<Verdict> {
    let started = Instant::now();
    let cli::Build { dry_run, nvrtc, cache, fit: cli::Fit { input, json, settings } } = arguments;
    let request = Request::new(input.as_deref(), settings)?;
    let model = request.open_model()?;
    let mut fitter = Fitter::new(&model, &request)?;
    let fit = fitter.fit()?;
    if !fit.fits {
        return refuse(&fitter, &fit, json);
    }
    let text = model.text()?;
    let archs: Vec<u32> = fit.trial.layout.plan.target.devices.iter().map(|device| device.cubin_arch).collect();
    let assembler = match assembler {
        _ if archs.is_empty() => None,
        Some(assembler) => Some(assembler),
        None => Some(Box::new(nvrtc::open(nvrtc.as_deref().map(expand_home).as_deref(), &archs)?) as _),
    };
    let cache = cache.as_deref().map(expand_home).or_else(|| Some(strata_system::cache_folder()?.join("kernels")));
    let workshop = assembler.as_deref().map(|assembler| Workshop::new(assembler, cache));
    if !dry_run {
        prepare_folders(&request, &model)?;
    }

    let bars = MultiProgress::new();
    let (mut kernels, mut packs) = (Ok((fit, Vec::new())), Ok(None));
    std::thread::scope(|scope| {
        if !dry_run {
            scope.spawn(|| {
                packs = repack(&model, request.pack_folder(), &bars).map(Some);
                workshop.iter().filter(|_| packs.is_err()).for_each(Workshop::abandon);
            });
        }
        if let (Some(workshop), Ok((fit, cubins))) = (&workshop, &mut kernels) {
            match compile(workshop, &mut fitter, fit, &bars) {
                Ok(compiled) => *cubins = compiled,
                Err(error) => kernels = Err(error),
            }
        }
    });
    let (packs, (mut fit, cubins)) = (packs?, kernels?);
    if !fit.fits {
        return refuse(&fitter, &fit, json);
    }

    let path = request.plan_path();
    let mut report = Report::new(&fitter, &fit);
    fit.trial.layout.plan.target.nvrtc = assembler.as_ref().and_then(|assembler| assembler.nvrtc_version());
    let plan = fit.trial.layout.finish(text, cubins, packs.as_ref(), folder_of(path))?;
    strata_plan::verify(&plan).map_err(|error| {
        Error::Fault(format!("the verifier refused the plan, so none was written: {error}. Please report this"))
    })?;
    let bytes = strata_plan::file::encode(&plan);
    if !dry_run {
        staged::write(path, &bytes)?;
    }

    let compiled = workshop.as_ref().map_or(0, Workshop::compiled);
    if let Some(assembler) = &assembler {
        let (count, identity) = (plan.kernels.len(), assembler.identity());
        report.notes.push(format!("{count} kernels, {} from the cache ({identity}).", count.saturating_sub(compiled)));
    }
    if let Some(packs) = &packs {
        packs.warnings.iter().for_each(|warning| console::log(&format!("warning: {warning}")));
        let names: Vec<String> = packs.paths().map(|path| path.display().to_string()).collect();
        report.notes.push(format!("{} {}.", if packs.reused { "Reused" } else { "Wrote" }, names.join(" and ")));
    }
    let (plan_size, seconds) = (size(bytes.len() as u64), started.elapsed().as_secs_f64());
    report.notes.push(if dry_run {
        format!("Verified a plan of {plan_size} in {seconds:.1} s; this was a dry run, so it is not written.")
    } else {
        let path = quoted(&path.to_string_lossy());
        format!("Verified and wrote {path} ({plan_size}) in {seconds:.1} s. Run it with: strata-run {path}")
    });
    report.extra.extend([
        ("plan".into(), json!((!dry_run).then(|| path.display().to_string()))),
        ("verified".into(), json!(true)),
        ("kernels".into(), json!(plan.kernels.len())),
        ("kernels_compiled".into(), json!(compiled)),
        ("pack_reused".into(), json!(packs.map(|packs| packs.reused))),
    ]);
    report.print(json).map(Ok)
}

fn refuse(fitter: &Fitter, fit: &Fit, json: bool) -> Result<Verdict> {
    let report = Report::new(fitter, fit);
    report.print(json)?;
    Ok(report.verdict())
}

/// Only a cubin tells how much local memory its kernel takes. If that is more than the fit allowed, it is done again.
fn compile(workshop: &Workshop, fitter: &mut Fitter, fit: &mut Fit, bars: &MultiProgress) -> Result<Vec<Cubin>> {
    let bar = bars.add(progress_bar("Compiling kernels", "{pos}/{len}"));
    loop {
        let layout = &fit.trial.layout;
        let archs = layout.plan.kernels.iter().map(|kernel| kernel.arch);
        let cubins = workshop.assemble(&layout.sources.iter().zip(archs).collect::<Vec<_>>(), &bar)?;
        let stack_bytes = cubins.iter().map(|(_, resources)| resources.local_bytes).max().unwrap_or(0);
        if stack_bytes <= fitter.stack_bytes {
            return Ok(cubins);
        }
        fitter.stack_bytes = stack_bytes;
        *fit = fitter.fit()?;
    }
}

fn repack(model: &Model, folder: &Path, bars: &MultiProgress) -> Result<pack::Packs> {
    let bar = bars.add(progress_bar("Repacking weights", "{bytes}/{total_bytes}, {bytes_per_sec}"));
    pack::prepare(model, folder, &|progress| {
        bar.set_message(match progress.stage {
            pack::Stage::Checking => "Checking the pack",
            pack::Stage::Writing => "Repacking weights",
        });
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    })
}

/// Refuses now what would otherwise fail after minutes of repacking.
fn prepare_folders(request: &Request, model: &Model) -> Result<()> {
    check_output(request.plan_path(), &request.inputs())?;
    if model.has_weights() {
        check_space(request.pack_folder(), pack::bytes_to_write(model, request.pack_folder())?)?;
    }
    for folder in [folder_of(request.plan_path()), request.pack_folder()] {
        std::fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .map_err(|error| Error::file(folder, format!("cannot be written to: {error}")))?;
    }
    Ok(())
}

pub fn check_space(folder: &Path, pack_bytes: u64) -> Result<()> {
    let folder = std::path::absolute(folder).map_err(|error| Error::file(folder, error))?;
    let needed = pack_bytes + PLAN_BYTES;
    match folder.ancestors().find_map(|existing| strata_system::free_disk_bytes(existing).ok()) {
        Some(free) if free < needed => Err(Error::Unfit(format!(
            "the disk of {} has {} free, and the weights need {}; free {} bytes, or give --pack-dir",
            folder.display(),
            size(free),
            size(needed),
            needed - free
        ))),
        _ => Ok(()),
    }
}
