//! Reads a GGUF model's keys and tensor tables, over all its shards. Tensor data is read only by the packer.

mod header;
mod headers_file;
mod metadata;
mod shards;
mod spellings;

pub use headers_file::save_headers;
pub(crate) use headers_file::{is_readable, save_headers_of};
pub(crate) use metadata::Item;
pub(crate) use shards::Shard;
pub use shards::{first_file, first_shard, stem};

use crate::{Error, Result};
use header::Header;
use metadata::Metadata;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use strata_plan::{Hash, WeightType};

/// Far above any model; it keeps sums of sizes from overflowing.
const MAX_MODEL_BYTES: u64 = 4 << 40;

pub(crate) struct Gguf {
    /// The file that has the keys.
    pub path: PathBuf,
    pub stem: String,
    pub architecture: String,
    /// False for a headers file.
    pub has_weights: bool,
    /// Of the packs that are made from it, if this is a headers file that has them.
    pub fingerprints: Vec<Hash>,
    pub shard_paths: Vec<PathBuf>,
    /// By llama.cpp's names for them.
    pub tensors: BTreeMap<String, Arc<Tensor>>,
    metadata: Metadata,
}

#[derive(Debug)]
pub(crate) struct Tensor {
    pub name: String,
    /// Fastest first.
    pub dimensions: Vec<u64>,
    pub format: WeightType,
    pub shard: Arc<Shard>,
    pub offset: u64,
    pub bytes: u64,
}

impl Tensor {
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.shard.read_at(self.offset + offset, into)
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::file(&self.shard.path, format!("tensor {} {cause}", self.name))
    }
}

/// Whether `path` holds a draft block and no model. A file that cannot be read does not.
pub fn is_draft(path: &Path) -> bool {
    Gguf::open(path).is_ok_and(|file| file.is_draft())
}

struct Headers {
    /// In order.
    shards: Vec<(Shard, Header)>,
    has_weights: bool,
    fingerprints: Vec<Hash>,
}

fn read_headers(path: &Path) -> Result<Headers> {
    let headers = match headers_file::read(path)? {
        Some(headers) => headers,
        None => Headers { shards: shards::read_all(path)?, has_weights: true, fingerprints: Vec::new() },
    };
    shards::check_belonging(&headers.shards)?;
    Ok(headers)
}

impl Gguf {
    pub fn open(given: &Path) -> Result<Self> {
        let Headers { shards, has_weights, fingerprints } = read_headers(given)?;
        let shard_paths = shards.iter().map(|(shard, _)| shard.path.clone()).collect();
        let path = if has_weights { shards[0].0.path.clone() } else { given.to_owned() };
        let stem = shards::stem(&shards[0].0.path);
        let total = shards.iter().fold(0u64, |total, (shard, _)| total.saturating_add(shard.bytes));
        if total > MAX_MODEL_BYTES {
            return Err(Error::file(path, format!("the model has {total} bytes, and the limit is {MAX_MODEL_BYTES}")));
        }

        let mut tensors = BTreeMap::new();
        let mut keys = None;
        for (shard, header) in shards {
            let shard = Arc::new(shard);
            keys.get_or_insert(header.metadata);
            for header::Entry { name, dimensions, format, offset, bytes } in header.entries {
                let tensor = Tensor { name: name.clone(), dimensions, format, shard: shard.clone(), offset, bytes };
                if let Some(twin) = tensors.insert(name, Arc::new(tensor)) {
                    let cause = format!("tensor {} appears twice, first in {}", twin.name, twin.shard.path.display());
                    return Err(Error::file(&shard.path, cause));
                }
            }
        }
        let metadata = keys.expect("there is at least one shard");
        let mut file =
            Self { path, stem, architecture: String::new(), has_weights, fingerprints, shard_paths, tensors, metadata };
        file.architecture = file.required("general.architecture")?;
        spellings::normalise(&mut file);
        Ok(file)
    }

    pub fn has_layer(&self, layer: u32) -> bool {
        self.has_prefix(&format!("blk.{layer}."))
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.tensors.range(prefix.to_owned()..).next().is_some_and(|(name, _)| name.starts_with(prefix))
    }

    pub fn has_draft_block(&self) -> bool {
        self.tensors.keys().any(|name| name.contains(".nextn."))
    }

    pub fn is_draft(&self) -> bool {
        !self.has_layer(0) && self.has_draft_block()
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::file(&self.path, cause)
    }

    pub fn get<T: Item>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(key).map_err(|cause| self.error(cause))
    }

    pub fn required<T: Item>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn list<T: Item>(&self, key: &str) -> Result<Option<Vec<T>>> {
        self.metadata.list(key).map_err(|cause| self.error(cause))
    }

    pub fn array_length(&self, key: &str) -> Option<usize> {
        self.metadata.array_length(key)
    }

    pub fn missing(&self, key: &str) -> Error {
        self.error(format!("key {key} is missing"))
    }
}
