//! Models on the Hugging Face Hub, by name. `docs/models.md` says what a name means and what is kept where.

mod cache;
mod choice;
mod client;
mod download;
mod listing;
mod name;

pub use cache::Repository;
pub use choice::{Survey, resolve, resolve_for_headers};
pub use listing::File;
pub use name::Name;

use crate::store::{self, Entry};
use crate::{Error, Result, gguf};
use cache::{has_size, partial};
use std::cmp::Reverse;
use std::io::Read;
use std::path::{Path, PathBuf};

/// The best first, of image encoders. They are trained in BF16, so F32 is only larger.
const ENCODER_TYPES: [&str; 3] = ["BF16", "F16", "F32"];

/// A model, a draft block or an image encoder in a repository, at one commit.
#[derive(Clone, Debug)]
pub struct Remote {
    pub repository: Repository,
    commit: String,
    /// What names it after the colon.
    tag: String,
    shards: Vec<File>,
    /// All that the repository has.
    listed: Vec<File>,
    is_offline: bool,
}

impl Remote {
    pub fn name(&self) -> String {
        format!("{}:{}", self.repository.name, self.tag)
    }

    /// The model's `mmproj` file, in its own folder or the nearest above. Offline, only one that is in the cache counts.
    pub fn image_encoder(&self) -> Option<Self> {
        let folder = |file: &File| Path::new(&file.path).parent().map(Path::to_owned).unwrap_or_default();
        let is_above = |file: &&File| file.is_image_encoder() && folder(&self.shards[0]).starts_with(folder(file));
        let rank = |file: &&File| {
            let name = gguf::stem(Path::new(&file.path)).to_uppercase();
            let quality = ENCODER_TYPES.iter().position(|kind| name.split(['-', '.']).any(|word| word == *kind));
            (Reverse(folder(file).iter().count()), quality.unwrap_or(usize::MAX), file.bytes)
        };
        let file = self.listed.iter().filter(is_above).min_by_key(rank)?;
        let encoder = Self { tag: gguf::stem(Path::new(&file.path)), shards: vec![file.clone()], ..self.clone() };
        encoder.check_available().is_ok().then_some(encoder)
    }

    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.bytes).fold(0, u64::saturating_add)
    }

    /// What is not in the cache yet.
    pub fn bytes_to_fetch(&self) -> u64 {
        let missing = self.shards.iter().filter(|shard| self.cached(shard).is_none());
        let left = |shard: &File| {
            let begun = shard.sha256.as_ref().and_then(|hash| partial(&self.repository.blob(hash)).metadata().ok());
            shard.bytes.checked_sub(begun.map_or(0, |begun| begun.len())).unwrap_or(shard.bytes)
        };
        missing.map(left).fold(0, u64::saturating_add)
    }

    pub fn is_fetched(&self) -> bool {
        self.shards.iter().all(|shard| has_size(&self.path(shard), shard.bytes))
    }

    /// What opens as this model with no download: its first shard if all are here, or else a headers file.
    pub fn local_path(&self) -> Result<PathBuf> {
        if self.is_fetched() {
            return Ok(self.path(&self.shards[0]));
        }
        let (of_pack, plain) = (self.headers_of_pack()?, store::headers_folder()?.join(self.headers_name()));
        if let Some(saved) = [&of_pack, &plain].into_iter().find(|saved| gguf::is_readable(saved)) {
            return Ok(saved.clone());
        }
        self.check_available()?;
        let shards = self.shards.iter().map(|shard| {
            let reader: Box<dyn Read> = match self.cached(shard).map(std::fs::File::open) {
                Some(Ok(file)) => Box::new(file),
                _ => Box::new(download::Ranges::new(&self.repository, &self.commit, shard)),
            };
            (Path::new(&shard.path), shard.bytes, reader)
        });
        store::create_folder_of(&plain)?;
        gguf::save_headers_of(shards, &plain).map(|()| plain)
    }

    pub fn fetch(&self) -> Result<()> {
        self.check_available()?;
        self.record()?;
        for shard in &self.shards {
            download::fetch(&self.repository, &self.commit, shard)?;
        }
        self.repository.remember(&self.commit, &self.listed)
    }

    /// So that `stratac cache` knows of it, even if another program has fetched it.
    pub fn record(&self) -> Result<()> {
        self.entry()?.record_download(&self.repository.name, &self.shards)
    }

    /// All that must be deleted to free the space of a shard: its blob, and a hard link to that.
    pub fn copies_of(&self, shard: &Path) -> Vec<PathBuf> {
        let hash = self.shards.iter().find(|file| self.path(file) == shard).and_then(|file| file.sha256.as_ref());
        let blob = hash.map(|hash| self.repository.blob(hash)).filter(|blob| blob.exists());
        blob.into_iter().chain((!shard.is_symlink()).then(|| shard.into())).collect()
    }

    pub fn entry(&self) -> Result<Entry> {
        Entry::new(&self.name(), &self.name().to_lowercase())
    }

    /// Where a build leaves the headers that lead to its pack.
    pub fn headers_of_pack(&self) -> Result<PathBuf> {
        Ok(self.entry()?.folder.join(self.headers_name()))
    }

    /// By the files' hashes, since publishers replace files under the same name and size.
    fn headers_name(&self) -> String {
        let identity = |shard: &File| format!("{} {}\n", shard.path, shard.sha256.as_ref().unwrap_or(&self.commit));
        format!(
            "{}.headers",
            &blake3::hash(self.shards.iter().map(identity).collect::<String>().as_bytes()).to_hex()[..32]
        )
    }

    /// Saves a minute of retries for each file.
    fn check_available(&self) -> Result<()> {
        match self.is_offline && self.shards.iter().any(|shard| self.cached(shard).is_none()) {
            true => Err(Error::file(self.name(), "is not in the cache, and the Hub is out of reach")),
            false => Ok(()),
        }
    }

    fn path(&self, shard: &File) -> PathBuf {
        self.repository.snapshot(&self.commit, &shard.path)
    }

    fn cached(&self, shard: &File) -> Option<PathBuf> {
        Some(self.path(shard)).filter(|path| has_size(path, shard.bytes)).or_else(|| self.repository.find_blob(shard))
    }
}
