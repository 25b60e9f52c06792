//! Paths as people give them.

use crate::{Error, Result};
use std::path::{Path, PathBuf, is_separator};

/// Weights take hours to download or minutes to repack, and no output is of their kind.
const PROTECTED: [(&str, &str); 2] = [("gguf", "a GGUF file"), ("pack", "a weight pack")];

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Shells leave `~` alone inside quotes, after `=` and on Windows, and recipes have no shell at all.
pub fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), strata_system::home_folder()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}

pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Refuses an output that would replace one of the command's own inputs, weights, or anything but a plain file.
pub fn check_output(output: &Path, inputs: &[&Path]) -> Result<()> {
    let refuse =
        |problem: &str| Err(Error::Usage(format!("the output {} {problem}; give another name", output.display())));
    if output.to_string_lossy().ends_with(is_separator) || output.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return refuse("is not a plain file");
    }
    let Ok(existing) = output.canonicalize() else { return Ok(()) };
    if inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == existing)) {
        return refuse("is also an input");
    }
    match PROTECTED.iter().find(|(kind, _)| has_extension(output, kind) || has_extension(&existing, kind)) {
        Some((_, kind)) => refuse(&format!("would replace {kind}")),
        None => Ok(()),
    }
}
