//! A file that appears whole or not at all.

use crate::{Error, Result};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

const SUFFIX: &str = ".partial";
const RANDOM_CHARACTERS: usize = 6;

/// Written under another name beside its final one, and removed if it is dropped before [`Self::publish`].
pub(crate) struct Staged {
    partial: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    pub fn new(path: &Path) -> Result<Self> {
        remove_abandoned(path);
        // `File::create_new` gives the usual permissions, where a temporary file would be private.
        let partial = tempfile::Builder::new()
            .prefix(path.file_name().unwrap_or_default())
            .rand_bytes(RANDOM_CHARACTERS)
            .suffix(SUFFIX)
            .make_in(folder_of(path), |partial| File::create_new(partial))
            .map_err(|error| unwritable(path, error))?;
        // Where there are no locks, nothing counts as abandoned either.
        let _ = partial.as_file().try_lock();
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

/// A process that is killed cannot remove its partial file, which may be tens of gigabytes, but its lock ends.
fn remove_abandoned(path: &Path) {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    for entry in folder_of(path).read_dir().into_iter().flatten().flatten() {
        let other = entry.file_name();
        let random = other.as_encoded_bytes().strip_prefix(name).and_then(|rest| rest.strip_suffix(SUFFIX.as_bytes()));
        // An empty one may be so new that it is not locked yet.
        if random.is_some_and(|random| random.len() == RANDOM_CHARACTERS)
            && entry.metadata().is_ok_and(|metadata| metadata.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::file(path, format!("cannot write: {error}"))
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn abandoned_files_are_removed_and_live_ones_are_not() {
        let folder = tempfile::tempdir().unwrap();
        let [path, abandoned, other] =
            ["a.pack", "a.packXy12zQ.partial", "a.pack.partial"].map(|name| folder.path().join(name));
        [&abandoned, &other].into_iter().for_each(|path| std::fs::write(path, "old").unwrap());
        let live = Staged::new(&path).unwrap();
        live.write_at(0, b"new").unwrap();
        drop(Staged::new(&path).unwrap());
        live.publish().unwrap();
        assert_eq!(std::fs::read(&path).unwrap(), b"new");
        assert!(other.exists() && folder.path().read_dir().unwrap().count() == 2);
    }
}
