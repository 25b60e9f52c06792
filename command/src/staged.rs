//! A file that appears whole or not at all.

use crate::paths::folder_of;
use crate::{Error, Result};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use tempfile::TempPath;

const SUFFIX: &str = ".partial";
const RANDOM_CHARACTERS: usize = 6;

/// The partial files that this process has made, of which some may be gone.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Whoever has the old file open keeps it.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = Staged::new(path)?;
    file.append(bytes)?;
    file.publish()
}

/// A device or a pipe, which a rename would replace.
pub fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// Written under another name beside its final one, and removed if it is dropped before [`Self::publish`].
pub struct Staged {
    file: File,
    path: PathBuf,
    /// The partial file and what it becomes. A stream has none, and is written as it is.
    renaming: Option<(TempPath, PathBuf)>,
}

impl Staged {
    pub fn new(path: &Path) -> Result<Self> {
        let unwritable = |error| unwritable(path, error);
        if is_stream(path) {
            return Ok(Self { file: File::create(path).map_err(unwritable)?, path: path.into(), renaming: None });
        }
        // A link stays, and the file that it leads to is replaced.
        let target = path.canonicalize().unwrap_or_else(|_| path.into());
        remove_abandoned(&target);
        let mut unfinished = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
        // `File::create_new` gives the usual permissions, where a temporary file would be private.
        let (file, partial) = tempfile::Builder::new()
            .prefix(target.file_name().unwrap_or_default())
            .rand_bytes(RANDOM_CHARACTERS)
            .suffix(SUFFIX)
            .make_in(folder_of(&target), |partial| File::create_new(partial))
            .map_err(unwritable)?
            .into_parts();
        unfinished.retain(|other| other.exists());
        unfinished.push(partial.to_path_buf());
        // Where there are no locks, nothing counts as abandoned either.
        let _ = file.try_lock();
        Ok(Self { file, path: path.into(), renaming: Some((partial, target)) })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| unwritable(&self.path, error))
    }

    pub fn set_len(&self, bytes: u64) -> Result<()> {
        self.file.set_len(bytes).map_err(|error| unwritable(&self.path, error))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        strata_system::write_at(&self.file, bytes, offset).map_err(|error| unwritable(&self.path, error))
    }

    pub fn publish(self) -> Result<()> {
        let Some((partial, target)) = self.renaming else { return Ok(()) };
        partial.persist(target).map_err(|error| unwritable(&self.path, error.error))
    }
}

/// For a process that is about to end. It keeps the lock, so that no other thread can begin a file.
pub(crate) fn remove_unfinished() {
    let unfinished = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
    unfinished.iter().for_each(|path| _ = std::fs::remove_file(path));
    std::mem::forget(unfinished);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_appears_only_when_published() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.npy");
        drop(Staged::new(&path).unwrap());
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);

        let mut file = Staged::new(&path).unwrap();
        ["ro", "ws"].into_iter().for_each(|part| file.append(part.as_bytes()).unwrap());
        assert!(!path.exists());
        file.publish().unwrap();
        assert_eq!(std::fs::read(&path).unwrap(), b"rows");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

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
