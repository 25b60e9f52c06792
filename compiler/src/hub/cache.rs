//! The Hugging Face cache, which other programs share: `blobs/HASH`, `snapshots/COMMIT/PATH` and `refs/main`.

use super::client::variable;
use super::listing::{File, is_hash, is_safe};
use crate::store::{self, children};
use crate::{Error, Result};
use std::fs;
use std::path::{Path, PathBuf};
use strata_command::console::log;
use strata_command::paths::{expand_home, folder_of};
use strata_command::staged;

fn folder_in(name: &str) -> Option<PathBuf> {
    Some(expand_home(variable(name)?.as_ref()))
}

pub fn home() -> Option<PathBuf> {
    let caches = || folder_in("XDG_CACHE_HOME").or_else(|| Some(strata_system::home_folder()?.join(".cache")));
    folder_in("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// One repository's part of the cache.
#[derive(Clone, Debug)]
pub struct Repository {
    pub name: String,
    pub folder: PathBuf,
}

impl Repository {
    pub fn new(name: &str) -> Result<Self> {
        let root = folder_in("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
        let root =
            root.ok_or_else(|| Error::Usage("this user has no home folder to download to; set HF_HOME".into()))?;
        let root = std::path::absolute(&root).map_err(|error| Error::file(&root, error))?;
        Ok(Self { name: name.into(), folder: root.join(format!("models--{}", name.replace('/', "--"))) })
    }

    pub fn snapshot(&self, commit: &str, path: &str) -> PathBuf {
        path.split('/').fold(self.folder.join("snapshots").join(commit), |folder, part| folder.join(part))
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// The same bytes in this repository or another: every size of a model shares its n-gram table.
    pub fn find_blob(&self, file: &File) -> Option<PathBuf> {
        let hash = file.sha256.as_ref()?;
        let others = children(folder_of(&self.folder)).into_iter().map(|other| other.join("blobs").join(hash));
        [self.blob(hash)].into_iter().chain(others).find(|blob| has_size(blob, file.bytes))
    }

    /// Files of this path and size under other commits that are not links, so that only hashing can tell what they are.
    pub fn unlinked_copies(&self, file: &File) -> Vec<PathBuf> {
        let copies = children(&self.folder.join("snapshots")).into_iter().map(|snapshot| snapshot.join(&file.path));
        copies.filter(|copy| !copy.is_symlink() && has_size(copy, file.bytes)).collect()
    }

    /// Waits for any other program that is fetching this blob.
    pub fn lock(&self, hash: &str) -> Result<fs::File> {
        let folder = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        let path = folder.join(format!("{hash}.lock"));
        let opened = fs::create_dir_all(&folder)
            .and_then(|()| fs::File::options().append(true).read(true).create(true).open(&path));
        let lock =
            opened.map_err(|error| Error::file(&path, format!("cannot write: {error}; HF_HOME moves the cache")))?;
        // Where there are no locks, the hash still keeps a mixed-up file from being used.
        if matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            log("Waiting for another program that is downloading the same file");
            lock.lock().map_err(|error| Error::file(&path, error))?;
        }
        Ok(lock)
    }

    pub fn link(&self, commit: &str, path: &str, hash: &str) -> Result<()> {
        let (link, blob) = (self.snapshot(commit, path), self.blob(hash));
        let _ = fs::remove_file(&link);
        let linked = fs::create_dir_all(folder_of(&link)).and_then(|()| {
            #[cfg(unix)]
            let linked = std::os::unix::fs::symlink("../".repeat(path.split('/').count() + 1) + "blobs/" + hash, &link);
            // A symbolic link needs a privilege there.
            #[cfg(windows)]
            let linked = fs::hard_link(&blob, &link);
            // exFAT has neither kind.
            linked.or_else(|_| fs::rename(&blob, &link))
        });
        linked.map_err(|error| Error::file(&link, format!("cannot write: {error}")))
    }

    /// Makes this the commit that is used offline, by any program.
    pub fn remember(&self, commit: &str, files: &[File]) -> Result<()> {
        store::write_json(&self.saved_listing(commit)?, &files)?;
        let main = self.folder.join("refs").join("main");
        if fs::read_to_string(&main).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        fs::create_dir_all(folder_of(&main)).map_err(|error| Error::file(&main, error))?;
        staged::write(&main, commit.as_bytes())
    }

    /// The commit that was last fetched, with its files as the Hub listed them, or else those that are here.
    pub fn listing(&self) -> Option<(String, Vec<File>)> {
        let commit = fs::read_to_string(self.folder.join("refs").join("main")).ok()?.trim().to_owned();
        let saved: Option<Vec<File>> = store::read_json(&self.saved_listing(&commit).ok()?);
        let snapshot = self.folder.join("snapshots").join(&commit);
        let present = |path: PathBuf| {
            let blob = path.read_link().ok().and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned()));
            let parts: Option<Vec<_>> = path.strip_prefix(&snapshot).ok()?.iter().map(|part| part.to_str()).collect();
            Some(File {
                path: parts?.join("/"),
                bytes: path.metadata().ok()?.len(),
                sha256: blob.filter(|hash| is_hash(hash, 64)),
            })
        };
        let files = saved.unwrap_or_else(|| store::files_under(&snapshot).into_iter().filter_map(present).collect());
        is_hash(&commit, 40).then_some((commit, files))
    }

    fn saved_listing(&self, commit: &str) -> Result<PathBuf> {
        Ok(store::headers_folder()?.join(format!("{}-{commit}.json", self.name.replace('/', "--"))))
    }

    /// What the cache holds of these files: their links under any commit, and the blobs that no other file links to.
    pub fn holdings(&self, files: &[File]) -> Vec<PathBuf> {
        let snapshots = self.folder.join("snapshots");
        let is_own = |link: &PathBuf| {
            let path: PathBuf = link.strip_prefix(&snapshots).unwrap_or(link).iter().skip(1).collect();
            files.iter().any(|file| is_safe(&file.path) && path == Path::new(&file.path))
        };
        let (own, others): (Vec<_>, Vec<_>) = store::files_under(&snapshots).into_iter().partition(is_own);
        let hash_of = |link: &PathBuf| Some(link.read_link().ok()?.file_name()?.to_str()?.to_owned());
        let kept: Vec<_> = others.iter().filter_map(hash_of).collect();
        let hashes = own.iter().filter_map(hash_of).chain(files.iter().filter_map(|file| file.sha256.clone()));
        let hashes: std::collections::BTreeSet<_> =
            hashes.filter(|hash| is_hash(hash, 64) && !kept.contains(hash)).collect();
        let blobs = hashes.iter().flat_map(|hash| [self.blob(hash), partial(&self.blob(hash))]);
        blobs.filter(|blob| blob.exists()).chain(own.iter().cloned()).collect()
    }
}

/// Always the start of the blob, as other programs expect.
pub fn partial(blob: &Path) -> PathBuf {
    blob.with_added_extension("incomplete")
}

pub fn has_size(path: &Path, bytes: u64) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.len() == bytes)
}
