//! `fit` and `build` within one process, so that a model is opened once for many machines.

mod images;
mod properties;
mod published;
mod qwen_family;
mod sequences;
mod tuning;

use crate::cli::{Cli, Command};
use crate::model::Model;
use crate::options::{Request, Settings};
use clap::Parser;
use serde_json::Value;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// Gives what the tool printed.
fn write_hollow(tool: &str, path: &Path, options: &str) -> String {
    let mut python = std::process::Command::new("python3");
    python.current_dir("..").args(["-m", &format!("tools.models.{tool}")]);
    let output = python.arg(path).arg("--hollow").args(options.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub struct Subject {
    path: PathBuf,
    draft: Option<PathBuf>,
    pub model: Model,
    _folder: Option<TempDir>,
}

impl Subject {
    pub fn new(path: PathBuf, draft: Option<PathBuf>, folder: Option<TempDir>) -> Self {
        Self { model: Model::open(&path, draft.as_deref()).unwrap(), path, draft, _folder: folder }
    }

    /// The headers of a stand-in for the full-size model.
    pub fn standin(options: &str, draft: Option<&str>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = write_hollow("standin", folder.path(), options);
        Self::new(path.trim_end().into(), draft.map(|name| folder.path().join(name)), Some(folder))
    }

    /// Of a flag that comes twice, the later counts.
    pub fn request(&self, flags: &str) -> Request {
        let words: Vec<_> = flags.split_whitespace().collect();
        let pairs: std::collections::BTreeMap<_, _> = words.chunks(2).map(|pair| (pair[0], pair[1])).collect();
        let words = ["stratac", "fit"].into_iter().chain(pairs.into_iter().flat_map(|(flag, value)| [flag, value]));
        let Command::Fit(arguments) = Cli::try_parse_from(words).unwrap().command else { unreachable!() };
        let draft = arguments.settings.draft.clone().or(self.draft.clone());
        Request::new(Some(&self.path), Settings { draft, ..arguments.settings }).unwrap()
    }

    pub fn fit(&self, flags: &str) -> crate::Result<Value> {
        let request = self.request(flags);
        let Settings { draft, yarn, vision, .. } = &request.settings;
        let differs = *draft != self.draft || yarn.is_some() || vision.is_some();
        let reopened = differs.then(|| request.open_model()).transpose()?;
        Ok(serde_json::to_value(super::fit::report(&request, reopened.as_ref().unwrap_or(&self.model))?).unwrap())
    }

    #[track_caller]
    pub fn assert_fits(&self, flags: &str) -> Value {
        let report = self.fit(flags).unwrap_or_else(|error| panic!("{flags}: {error}"));
        assert!(report["fits"] == true && report["shortfall_bytes"] == 0, "{flags}: {}", report["problems"]);
        report
    }
}
