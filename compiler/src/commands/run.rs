//! `stratac run`: builds a plan in the cache, or finds the one from last time, and hands it to `strata-run`.

use super::build::{Tools, fetch_and_build};
use crate::options::{Request, Settings};
use crate::store::{self, Entry};
use crate::{Assembler, Error, Result, cli, gguf, hub, machine, pack};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use strata_command::paths::folder_of;
use strata_command::{VERSION, console, plan_file};

/// A file that a plan was built from, as it was then.
#[derive(Deserialize, PartialEq, Serialize)]
struct Stamp {
    path: PathBuf,
    bytes: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self { path: std::path::absolute(path).ok()?, bytes: file.len(), modified: file.modified().ok()? })
    }
}

pub fn run(arguments: cli::Run, assembler: Option<Box<dyn Assembler>>) -> Result<super::Verdict> {
    let cli::Run { input, refresh, kernels, settings, options } = arguments;
    if settings.output.is_some() {
        return Err(Error::Usage("run keeps its plan in the cache; leave out --output, or use `stratac build`".into()));
    }
    let runtime = runtime()?;
    let request = Request::new(input.as_deref(), settings)?;
    let name = plan_name(&request)?;
    let kept =
        Entry::all()?.into_iter().map(|entry| entry.folder.join(&name)).find(|plan| !refresh && is_current(plan));
    let tools = Tools { kernels, assembler, may_install: may_install_nvrtc };
    let plan = kept.map_or_else(|| make_plan(request, &name, &tools), Ok)?;
    start(&runtime, &plan, &options).map(Ok)
}

/// Stands for all that decides a plan and can be known without the network.
fn plan_name(request: &Request) -> Result<String> {
    let whole = |path: &Path| match hub::Name::parse(path, Path::new(".")) {
        Some(name) => name.to_string().to_lowercase().into(),
        None if crate::options::is_none(path) => path.into(),
        None => std::path::absolute(gguf::first_file(path)).unwrap_or_else(|_| path.into()),
    };
    let [draft, vision, chat_template] =
        [&request.settings.draft, &request.settings.vision, &request.settings.chat_template]
            .map(|path| path.as_deref().map(whole));
    let settings = Settings { output: None, draft, vision, chat_template, ..request.settings.clone() };
    let target = machine::target(&settings, 0, "")?;
    let all = format!("{} {:?} {settings:?} {target:?}", *VERSION, whole(&request.model));
    Ok(format!("{}.sp", &blake3::hash(all.as_bytes()).to_hex()[..16]))
}

/// A source that has gone is no change, since a plan needs only its own files.
fn is_current(path: &Path) -> bool {
    let Some(sources) = store::read_json::<Vec<Stamp>>(&path.with_extension("json")) else { return false };
    let plan = std::fs::read(path).ok().and_then(|bytes| strata_plan::file::decode(&bytes).ok());
    let is_there = |file: &strata_plan::WeightFile| {
        plan_file::locate(path, file).metadata().is_ok_and(|found| found.len() == file.bytes)
    };
    plan.is_some_and(|plan| plan.files.iter().all(is_there))
        && sources.iter().all(|then| Stamp::of(&then.path).is_none_or(|now| now == *then))
}

fn make_plan(mut request: Request, name: &str, tools: &Tools) -> Result<PathBuf> {
    // The choice of a file needs the disk that its pack will be on, and no more of the path.
    request.settings.output = Some(store::root()?.join("models").join(name));
    let mut request = hub::resolve(request)?;
    let entry = match &request.remote {
        Some(remote) => remote.entry()?,
        None => {
            let first = gguf::first_file(&request.model);
            let path = std::path::absolute(&first).map_err(|error| Error::file(&first, error))?.display().to_string();
            Entry::new(&path, &path)?
        }
    };
    let plan = entry.folder.join(name);
    request.settings.output = Some(plan.clone());
    // First, so that what an interrupted build leaves is listed by name.
    entry.save()?;
    let built = fetch_and_build(request, tools);
    entry.remove_if_unused();
    let (report, model) = built?;
    // Standard output is for the answer.
    console::log(&report.text());
    report.verdict()?;
    let sources: Vec<_> = pack::sources(&model).into_iter().filter_map(Stamp::of).collect();
    store::write_json(&plan.with_extension("json"), &sources)?;
    Ok(plan)
}

fn may_install_nvrtc() -> bool {
    if !std::io::stdin().is_terminal() {
        return false;
    }
    console::log("A GPU plan needs NVIDIA's compiler library, NVRTC. Download it (90 MB) into the cache? [Y/n]");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).is_ok_and(|read| read > 0)
        && ["", "y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

/// Beside this program, or else on the path.
fn runtime() -> Result<PathBuf> {
    let name = format!("strata-run{}", std::env::consts::EXE_SUFFIX);
    let own = std::env::current_exe().map(|own| folder_of(&own).to_owned());
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = own.into_iter().chain(std::env::split_paths(&path).filter(|folder| folder.is_absolute()));
    let found = folders.map(|folder| folder.join(&name)).find(|program| program.is_file());
    found.ok_or_else(|| Error::file(name, "is neither beside stratac nor on the path; install both programs"))
}

/// Returns only if it cannot be started. Its signals and its exit code are the user's to see.
fn start(runtime: &Path, plan: &Path, options: &[OsString]) -> Result<()> {
    let mut command = Command::new(runtime);
    command.arg(plan).args(options);
    #[cfg(unix)]
    let error = std::os::unix::process::CommandExt::exec(&mut command);
    #[cfg(windows)]
    let error = match strata_system::handle_stop_requests(|| ()).and_then(|()| command.status()) {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(error) => error,
    };
    Err(Error::file(runtime, format!("cannot be started: {error}")))
}
