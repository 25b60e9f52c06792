//! `stratac build`: fit, then kernels and weights side by side, then the verifier, then the plan.

use super::Verdict;
use crate::cubins::{Cubin, KernelCache};
use crate::fit::{Fit, Fitter, Report};
use crate::model::Model;
use crate::options::{Request, quoted};
use crate::output::progress_bar;
use crate::tables::TableHashes;
use crate::{Assembler, Error, Result, cli, gguf, hub, nvrtc, pack, space};
use indicatif::MultiProgress;
use serde_json::json;
use std::path::Path;
use std::time::Instant;
use strata_command::paths::{check_output, expand_home, folder_of};
use strata_command::units::size;
use strata_command::{console, staged};

pub fn run(arguments: cli::Build, assembler: Option<Box<dyn Assembler>>) -> Result<Verdict> {
    let cli::Build { dry_run, kernels, fit: cli::Fit { input, json, settings } } = arguments;
    let request = hub::resolve(Request::new(input.as_deref(), settings)?)?;
    let tools = Tools { kernels, assembler, may_install: || false };
    let report = match dry_run {
        true => build(&request, &request.open_model()?, true, &tools)?,
        false => fetch_and_build(request, &tools)?.0,
    };
    report.print(json)?;
    Ok(report.verdict())
}

/// What compiles the kernels.
pub struct Tools {
    pub kernels: cli::Kernels,
    /// In place of NVRTC.
    pub assembler: Option<Box<dyn Assembler>>,
    /// Asked if there is no NVRTC.
    pub may_install: fn() -> bool,
}

impl Tools {
    /// `None` if the plan needs none.
    fn nvrtc(&self, fit: &Fit) -> Result<Option<impl Assembler + use<>>> {
        let archs: Vec<u32> = fit.trial.layout.plan.target.devices.iter().map(|device| device.cubin_arch).collect();
        if archs.is_empty() || self.assembler.is_some() {
            return Ok(None);
        }
        let chosen = self.kernels.nvrtc.as_deref().map(expand_home);
        match nvrtc::open(chosen.as_deref(), &archs) {
            Err(_) if chosen.is_none() && (self.may_install)() => nvrtc::open(Some(&nvrtc::install()?), &archs),
            found => found,
        }
        .map(Some)
    }
}

/// Downloads what the request lacks, but only once all that the headers can show is in order.
pub fn fetch_and_build(mut request: Request, tools: &Tools) -> Result<(Report, Model)> {
    let model = request.open_model()?;
    let downloads = space::downloads(&request, &model);
    if downloads.is_empty() {
        return Ok((build(&request, &model, false, tools)?, model));
    }
    let fitter = Fitter::new(&model, &request)?;
    let fit = fitter.fit()?;
    if !fit.fits {
        return Ok((Report::new(&fitter, &fit), model));
    }
    model.text()?;
    prepare_folders(&request, &model)?;
    tools.nvrtc(&fit)?;
    downloads.iter().try_for_each(|remote| remote.fetch())?;
    if let Some(remote) = &request.remote {
        request.model = remote.local_path()?;
    }
    if let Some(remote) = &request.remote_draft {
        request.settings.draft = Some(remote.local_path()?);
    }
    request.find_encoder();
    let model = request.open_model()?;
    Ok((build(&request, &model, false, tools)?, model))
}

/// Writes nothing if the report says that the model does not fit.
pub fn build(request: &Request, model: &Model, dry_run: bool, tools: &Tools) -> Result<Report> {
    let started = Instant::now();
    let mut fitter = Fitter::new(model, request)?;
    let fit = fitter.fit()?;
    if !fit.fits {
        return Ok(Report::new(&fitter, &fit));
    }
    let text = model.text()?;
    let nvrtc = tools.nvrtc(&fit)?;
    let given = tools.assembler.as_deref().filter(|_| !fit.trial.layout.plan.target.devices.is_empty());
    let assembler = given.or(nvrtc.as_ref().map(|nvrtc| nvrtc as _));
    let cache = tools.kernels.cache.as_deref().map(expand_home);
    let cache = cache.or_else(|| Some(strata_system::cache_folder()?.join("kernels")));
    let kernel_cache = assembler.map(|assembler| KernelCache::new(assembler, cache.clone()));
    if !dry_run {
        prepare_folders(request, model)?;
    }

    let bars = MultiProgress::new();
    let (mut kernels, mut packs) = (Ok((fit, Vec::new())), Ok(None));
    std::thread::scope(|scope| {
        if !dry_run {
            scope.spawn(|| {
                let hash = || {
                    let bar =
                        bars.add(progress_bar("Hashing the n-gram table", "{bytes}/{total_bytes}, {bytes_per_sec}"));
                    TableHashes::of(model, cache.as_deref(), &bar)
                };
                packs = repack(model, request.pack_folder(), &bars).and_then(|packs| Ok(Some((packs, hash()?))));
                kernel_cache.iter().filter(|_| packs.is_err()).for_each(KernelCache::abandon);
            });
        }
        if let (Some(kernel_cache), Ok((fit, cubins))) = (&kernel_cache, &mut kernels) {
            match compile(kernel_cache, &mut fitter, fit, &bars) {
                Ok(compiled) => *cubins = compiled,
                Err(error) => kernels = Err(error),
            }
        }
    });
    let ((packs, tables), (mut fit, cubins)) = (packs?.unzip(), kernels?);
    if !fit.fits {
        return Ok(Report::new(&fitter, &fit));
    }

    if !fit.trial.layout.plan.target.devices.is_empty() {
        packs.iter().try_for_each(|packs| packs.check_f16_range(model))?;
    }

    let path = request.plan_path();
    let mut report = Report::new(&fitter, &fit);
    fit.trial.layout.plan.target.nvrtc = assembler.as_ref().and_then(|assembler| assembler.nvrtc_version());
    let mut plan = fit.trial.layout.finish(text, cubins, packs.as_ref(), folder_of(path))?;
    tables.into_iter().for_each(|tables| tables.add_to(&mut plan));
    strata_plan::verify(&plan).map_err(|error| {
        Error::Fault(format!("the verifier refused the plan, so none was written: {error}. Please report this"))
    })?;
    let bytes = strata_plan::file::encode(&plan);
    if !dry_run {
        staged::write(path, &bytes)?;
    }

    let compiled = kernel_cache.as_ref().map_or(0, KernelCache::compiled);
    if let Some(assembler) = &assembler {
        let (count, identity) = (plan.kernels.len(), assembler.identity());
        report.notes.push(format!("{count} kernels, {} from the cache ({identity}).", count.saturating_sub(compiled)));
    }
    if let Some(packs) = &packs {
        packs.warnings.iter().for_each(|warning| console::log(&format!("warning: {warning}")));
        let names: Vec<String> = packs.paths().map(|path| path.display().to_string()).collect();
        report.notes.push(format!("{} {}.", if packs.reused { "Reused" } else { "Wrote" }, names.join(" and ")));
        report.notes.extend(pack::out_of_date(model, request.pack_folder()).into_iter().map(|note| note + "."));
        report.notes.extend(keep_headers(request, model, packs)?);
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
    Ok(report)
}

/// Saves what a later build needs beside the pack, and says which shards can then go.
fn keep_headers(request: &Request, model: &Model, packs: &pack::Packs) -> Result<Option<String>> {
    let encoder = request.remote_encoder();
    request.remote.iter().chain(&request.remote_draft).chain(&encoder).try_for_each(hub::Remote::record)?;
    let (spent, Some(pack)) = (pack::spent_shards(model), packs.paths().next()) else { return Ok(None) };
    if spent.is_empty() {
        return Ok(None);
    }
    let (headers, name) = match &request.remote {
        Some(remote) => (remote.headers_of_pack()?, remote.name()),
        None => (pack.with_extension("headers"), pack.with_extension("headers").display().to_string()),
    };
    gguf::save_headers(&request.model, &headers, &pack::fingerprints(model)?)?;
    let bytes = spent.iter().filter_map(|shard| shard.metadata().ok()).map(|shard| shard.len()).sum();
    // Deleting a link in the Hugging Face cache would free nothing.
    let files = spent.iter().flat_map(|&shard| match (&request.remote, shard.canonicalize()) {
        (Some(remote), _) => remote.copies_of(shard),
        (None, Ok(target)) if shard.is_symlink() => vec![target],
        (None, _) => vec![shard.into()],
    });
    Ok(Some(format!(
        "{} ({}) can be deleted: the plan runs from the pack, and new plans can be built from {}.",
        files.map(|file| file.display().to_string()).collect::<Vec<_>>().join(" and "),
        size(bytes),
        quoted(&name)
    )))
}

/// Only a cubin tells how much local memory its kernel takes. If that is more than the fit allowed, it is done again.
fn compile(kernel_cache: &KernelCache, fitter: &mut Fitter, fit: &mut Fit, bars: &MultiProgress) -> Result<Vec<Cubin>> {
    let bar = bars.add(progress_bar("Compiling kernels", "{pos}/{len}"));
    loop {
        let layout = &fit.trial.layout;
        let archs = layout.plan.kernels.iter().map(|kernel| kernel.arch);
        let cubins = kernel_cache.assemble(&layout.sources.iter().zip(archs).collect::<Vec<_>>(), &bar)?;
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
    if model.has_weights() || request.remote.is_some() || request.remote_draft.is_some() {
        space::check(request, model)?;
    }
    for folder in [folder_of(request.plan_path()), request.pack_folder()] {
        std::fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .map_err(|error| Error::file(folder, format!("cannot be written to: {error}")))?;
    }
    Ok(())
}
