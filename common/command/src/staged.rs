//! A file that appears whole or not at all.

use crate::paths::folder_of;
use crate::{Error, Result};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use tempfile::{NamedTempFile, TempPath};

const SUFFIX: &str = ".partial";
const RANDOM_CHARACTERS: usize = 6;

/// The partial files that this process is writing.
fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes its path out of [`unfinished`] when dropped.
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        unfinished().retain(|partial| *partial != self.0);
    }
}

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
    renaming: Option<(TempPath, Listed, PathBuf)>,
}

impl Staged {
    pub fn new(path: &Path) -> Result<Self> {
        let unwritable = |error| unwritable(path, error);
        if is_stream(path) {
            return Ok(Self { file: File::create(path).map_err(unwritable)?, path: path.into(), renaming: None });
        }
        // A link stays, and the file that it leads to is replaced.
        let target = path.canonicalize().unwrap_or_else(|_| path.into());
        let name = target.file_name().unwrap_or_default().as_encoded_bytes();
        abandoned(folder_of(&target), |other| other == name).for_each(|partial| _ = std::fs::remove_file(partial));
        let mut unfinished = unfinished();
        // `File::create_new` gives the usual permissions, where a temporary file would be private.
        let (file, partial) = beside(&target, |partial| File::create_new(partial)).map_err(unwritable)?.into_parts();
        unfinished.push(partial.to_path_buf());
        drop(unfinished);
        let listed = Listed(partial.to_path_buf());
        // Where there are no locks, nothing counts as abandoned either.
        let _ = file.try_lock();
        Ok(Self { file, path: path.into(), renaming: Some((partial, listed, target)) })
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
        let Some((partial, _listed, target)) = self.renaming else { return Ok(()) };
        let published = partial.persist(&target).or_else(|refusal| match refusal.error.kind() {
            io::ErrorKind::PermissionDenied if target.is_file() => replace_in_two_steps(refusal.path, &target),
            _ => Err(refusal.error),
        });
        published.map_err(|error| unwritable(&self.path, error))
    }
}

/// Windows will not rename onto a file that is open, but lets that file move aside. If it cannot be removed there
/// either, its name makes it an abandoned file for a later write.
fn replace_in_two_steps(partial: TempPath, target: &Path) -> io::Result<()> {
    let old = beside(target, |aside| std::fs::rename(target, aside))?.into_temp_path();
    partial.persist(target).map_err(|refusal| {
        // If even this fails, the old file is better misnamed than removed.
        let _ = old.persist(target).map_err(|stuck| stuck.path.keep());
        refusal.error
    })
}

/// Has `make` create a file with a partial file's name.
fn beside<F>(target: &Path, make: impl FnMut(&Path) -> io::Result<F>) -> io::Result<NamedTempFile<F>> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(target.file_name().unwrap_or_default()).rand_bytes(RANDOM_CHARACTERS).suffix(SUFFIX);
    builder.make_in(folder_of(target), make)
}

/// For a process that is about to end. It keeps the lock, so that no other thread can begin a file.
pub(crate) fn remove_unfinished() {
    let unfinished = unfinished();
    unfinished.iter().for_each(|path| _ = std::fs::remove_file(path));
    std::mem::forget(unfinished);
}

/// The partial files in `folder` that no process is writing, of those whose final name is `wanted`.
///
/// A process that is killed cannot remove its partial file, which may be tens of gigabytes, but its lock ends.
pub fn abandoned(folder: &Path, wanted: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().filter_map(move |entry| {
        let name = entry.file_name();
        let name = name.as_encoded_bytes().strip_suffix(SUFFIX.as_bytes())?;
        // An empty one may be so new that it is not locked yet.
        let is_abandoned = wanted(&name[..name.len().checked_sub(RANDOM_CHARACTERS)?])
            && entry.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok());
        is_abandoned.then(|| entry.path())
    })
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::file(path, format!("cannot write: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Windows keeps a removed file's name for as long as anyone has it open, even to see whether it is there.
    #[test]
    fn writers_side_by_side_leave_each_other_alone() {
        let begin_and_give_up = || {
            let folder = tempfile::tempdir().unwrap();
            for _ in 0..100 {
                drop(Staged::new(&folder.path().join("out.npy")).unwrap());
                assert_eq!(folder.path().read_dir().unwrap().count(), 0);
            }
            assert!(!unfinished().iter().any(|partial| partial.starts_with(&folder)));
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(begin_and_give_up)));
    }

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
    fn a_file_that_is_mapped_is_replaced_and_its_reader_keeps_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.pack");
        write(&path, b"old").unwrap();
        let file = File::open(&path).unwrap();
        let mapping = strata_system::Mapping::new(&file).unwrap();
        write(&path, b"new").unwrap();
        assert_eq!((&mapping[..], &std::fs::read(&path).unwrap()[..]), (&b"old"[..], &b"new"[..]));
        drop((file, mapping));
        write(&path, b"newer").unwrap();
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
