//! A file that appears whole or not at all.

use crate::{Error, Result};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// Written under another name beside its final one, and removed if it is dropped before [`Self::publish`].
pub(crate) struct Staged {
    partial: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    pub fn new(path: &Path) -> Result<Self> {
        // `File::create_new` gives the usual permissions, where a temporary file would be private.
        let partial = tempfile::Builder::new()
            .prefix(path.file_name().unwrap_or_default())
            .suffix(".partial")
            .make_in(folder_of(path), |partial| File::create_new(partial))
            .map_err(|error| unwritable(path, error))?;
        Ok(Self { partial, path: path.to_owned() })
    }

    pub fn set_len(&self, bytes: u64) -> Result<()> {
        self.partial.as_file().set_len(bytes).map_err(|error| unwritable(&self.path, error))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        strata_system::write_at(self.partial.as_file(), bytes, offset).map_err(|error| unwritable(&self.path, error))
    }

    pub fn publish(self) -> Result<()> {
        let Self { partial, path } = self;
        partial.persist(&path).map(drop).map_err(|error| unwritable(&path, error.error))
    }
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::file(path, format!("cannot write: {error}"))
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
