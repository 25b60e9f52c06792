//! Models other than the fixture. The tools that write them need the Python that `scripts/test` puts on the path.

use super::run;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use tempfile::TempDir;

fn write_with(tool: &str, folder: &Path, arguments: &str) {
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", std::fs::canonicalize("..").unwrap()).args(["-m", &format!("tools.models.{tool}")]);
    run(python.args(arguments.split_whitespace()).current_dir(folder)).succeeded();
}

/// A folder with the headers of the full-size model and its image encoder, whose weights are holes.
pub fn hollow_standin(options: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_with("standin", folder.path(), &format!(". --hollow {options}"));
    write_with("image_encoder", folder.path(), "mmproj-standin.gguf --hollow");
    folder
}

pub fn random_model(family: &str, options: &str) -> PathBuf {
    written("random_model", &format!("{family} model.gguf {options}"))
}

pub fn random_encoder(options: &str) -> PathBuf {
    written("image_encoder", &format!("model.gguf {options}"))
}

/// Written once a run, into a folder that outlives the plans that read from it.
fn written(tool: &str, arguments: &str) -> PathBuf {
    static WRITTEN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(&blake3::hash(arguments.as_bytes()).to_hex()[..16]);
    let mut written = WRITTEN.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    if !written.contains(&folder) {
        std::fs::create_dir_all(&folder).unwrap();
        write_with(tool, &folder, arguments);
        written.push(folder.clone());
    }
    folder.join("model.gguf")
}

pub fn trained_model(name: &str) -> String {
    let path = format!("../models/{name}-Q8_0.gguf");
    assert!(std::fs::exists(&path).unwrap(), "{path} is missing; scripts/test makes it");
    path
}
