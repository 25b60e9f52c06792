//! A mapped file that tells when it is no longer what was opened.

use crate::{Mapping, os};
use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Resized {
        bytes: u64,
    },
    Written,
    /// Another file has its name.
    Replaced,
    /// A part of the mapping could not be read.
    Unreadable,
}

/// Reading the mapping never raises a signal. Once a part of it is gone, all of it reads as zeros.
pub struct WatchedFile {
    /// Ahead of the mapping, so that it ends first.
    guard: os::MappingGuard,
    mapping: Mapping,
    file: File,
    path: PathBuf,
    stamp: Stamp,
}

#[derive(PartialEq)]
struct Stamp {
    bytes: u64,
    modified: Option<SystemTime>,
    identity: (u64, u64),
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { bytes: metadata.len(), modified: metadata.modified().ok(), identity: os::file_identity(&metadata) }
    }
}

impl WatchedFile {
    /// `file` was opened at `path`, and `mapping` is its own.
    pub fn new(path: PathBuf, file: File, mapping: Mapping) -> io::Result<Self> {
        let stamp = file.metadata()?.into();
        Ok(Self { guard: os::MappingGuard::new(&mapping)?, mapping, file, path, stamp })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// A file that was only deleted or moved is still whole, and so unchanged.
    pub fn change(&self) -> Option<Change> {
        match self.path.metadata().or_else(|_| self.file.metadata()).map(Stamp::from) {
            Ok(now) if now.identity != self.stamp.identity => Some(Change::Replaced),
            Ok(Stamp { bytes, .. }) if bytes != self.stamp.bytes => Some(Change::Resized { bytes }),
            Ok(now) if now != self.stamp => Some(Change::Written),
            _ => self.guard.has_tripped().then_some(Change::Unreadable),
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use std::fs;

    fn change_after(meddle: impl FnOnce(&WatchedFile)) -> Option<Change> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        fs::write(&path, vec![7; 1 << 20]).unwrap();
        let file = File::options().read(true).write(true).open(&path).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let mapping = Mapping::new(&file).unwrap();
        let watched = WatchedFile::new(path, file, mapping).unwrap();
        meddle(&watched);
        watched.change()
    }

    #[test]
    fn a_cut_file_reads_as_zeros_and_says_so_even_if_it_is_then_mended() {
        let cut = |watched: &WatchedFile| {
            watched.file.set_len(10).unwrap();
            assert_eq!(std::hint::black_box(&watched.mapping)[900_000], 0);
        };
        assert_eq!(change_after(cut), Some(Change::Resized { bytes: 10 }));
        let cut_and_mended = |watched: &WatchedFile| {
            cut(watched);
            watched.file.set_len(1 << 20).unwrap();
            watched.file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        };
        assert_eq!(change_after(cut_and_mended), Some(Change::Unreadable));
    }

    #[test]
    fn writing_and_replacing_are_changes_and_deleting_is_none() {
        assert_eq!(change_after(|watched| crate::write_at(&watched.file, b"x", 5).unwrap()), Some(Change::Written));
        let replace = |watched: &WatchedFile| {
            fs::copy(&watched.path, watched.path.with_extension("new")).unwrap();
            fs::rename(watched.path.with_extension("new"), &watched.path).unwrap();
        };
        assert_eq!(change_after(replace), Some(Change::Replaced));
        assert_eq!(change_after(|watched| fs::remove_file(&watched.path).unwrap()), None);
    }
}
