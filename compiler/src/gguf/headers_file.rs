//! A model without its weights: the header of each shard, with that shard's name and size.
//!
//! After [`MAGIC`] come a u64 version, a u64 count and the BLAKE3 of the rest. Then, for each shard, its size as a
//! u64, and its name and its header, each after its length as a u64.

use super::header::{self, Header};
use super::shards::{self, Shard};
use crate::{Error, Result};
use std::io::Read;
use std::path::Path;
use strata_command::paths::check_output;
use strata_command::staged;

const MAGIC: [u8; 8] = *b"STRATAHD";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 512 << 20;

/// Saves all that `fit` and `--dry-run` need of `model`. The result opens as a model without weights.
pub fn save_headers(model: &Path, output: &Path) -> Result<()> {
    let shards = super::read_headers(model)?.0;
    let inputs: Vec<&Path> = shards.iter().map(|(shard, _)| &*shard.path).chain([model]).collect();
    check_output(output, &inputs)?;
    let mut body = Vec::new();
    for (shard, header) in &shards {
        body.extend(shard.bytes.to_le_bytes());
        let name = shard.path.file_name().unwrap_or_default().to_string_lossy();
        for field in [name.as_bytes(), header.metadata.header()] {
            body.extend((field.len() as u64).to_le_bytes());
            body.extend_from_slice(field);
        }
    }
    let count = (shards.len() as u64).to_le_bytes();
    let bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &count, blake3::hash(&body).as_bytes(), &body].concat();
    staged::write(output, &bytes)
}

/// The shards that `path` describes, or `None` if it is no headers file.
pub(super) fn read(path: &Path) -> Result<Option<Vec<(Shard, Header)>>> {
    let mut file = shards::open(path)?;
    let mut magic = [0; 8];
    if file.read_exact(&mut magic).is_err() || magic != MAGIC {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).map_err(|error| Error::file(path, error))?;
    let bad = |why: &str| Error::file(path, format!("{why}; save it again with `stratac headers`"));
    let damaged = || bad("a truncated or damaged headers file");

    let rest = &mut &bytes[..];
    let version = take_u64(rest).ok_or_else(damaged)?;
    if version != VERSION {
        return Err(bad(&format!("a headers file of version {version}, and this stratac reads version {VERSION}")));
    }
    let count = take_u64(rest).ok_or_else(damaged)?;
    if rest.split_off(..32).is_none_or(|hash| blake3::hash(rest) != *hash) || count == 0 {
        return Err(damaged());
    }
    let shards = (0..count).map(|_| {
        let mut fields = || Some((take_u64(rest)?, str::from_utf8(take_field(rest)?).ok()?, take_field(rest)?));
        let (bytes, name, header) = fields().ok_or_else(damaged)?;
        let header = header::parse(header, bytes).map_err(|cause| Error::file(path, cause))?;
        Ok((Shard { path: path.with_file_name(name), bytes, data_start: header.data_start }, header))
    });
    shards.collect::<Result<_>>().map(Some)
}

fn take_u64(rest: &mut &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?))
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_u64(rest)?.try_into().ok()?;
    rest.split_off(..length)
}
