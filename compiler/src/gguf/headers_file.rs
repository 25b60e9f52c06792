//! A model without its weights: the header of each shard, with that shard's name and size.
//!
//! After [`MAGIC`] come a u64 version, a u64 count and the BLAKE3 of the rest. Then, for each shard, its size as a
//! u64, and its name and its header, each after its length as a u64. Two more such fields may follow, which older
//! readers skip: the fingerprints of the model's packs, and the path from this file's folder to the first shard.

use super::Headers;
use super::header::{self, Header};
use super::shards::{self, Shard};
use crate::{Error, Result};
use std::io::Read;
use std::path::Path;
use strata_command::paths::{check_output, folder_of};
use strata_command::staged;
use strata_plan::Hash;

const MAGIC: [u8; 8] = *b"STRATAHD";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 512 << 20;

/// Saves all that `fit` and `--dry-run` need of `model`. The result opens as a model without weights, which with the
/// `fingerprints` of its packs can still be built from those.
pub fn save_headers(model: &Path, output: &Path, fingerprints: &[Hash]) -> Result<()> {
    let shards = super::read_headers(model)?.shards;
    let inputs: Vec<&Path> = shards.iter().map(|(shard, _)| &*shard.path).chain([model]).collect();
    check_output(output, &inputs)?;
    let place = crate::layout::relative(&shards[0].0.path, folder_of(output)).unwrap_or_default();
    write(&shards, &[fingerprints.as_flattened(), place.as_bytes()], output)
}

/// The same for shards that are not on this disk, each given as its name, its size and a reader of its start.
pub(crate) fn save_headers_of<'a>(
    shards: impl Iterator<Item = (&'a Path, u64, impl Read)>,
    output: &Path,
) -> Result<()> {
    let shards = shards.map(|(path, bytes, start)| {
        let header = header::parse(start, bytes).map_err(|cause| Error::file(path, cause))?;
        Ok((Shard { path: path.into(), bytes, data_start: header.data_start }, header))
    });
    let shards = shards.collect::<Result<Vec<_>>>()?;
    shards::check_belonging(&shards)?;
    write(&shards, &[], output)
}

pub(crate) fn is_readable(path: &Path) -> bool {
    read(path).is_ok_and(|headers| headers.is_some())
}

fn write(shards: &[(Shard, Header)], last_fields: &[&[u8]], output: &Path) -> Result<()> {
    let mut body = Vec::new();
    for (shard, header) in shards {
        body.extend(shard.bytes.to_le_bytes());
        put_field(&mut body, shard.path.file_name().unwrap_or_default().to_string_lossy().as_bytes());
        put_field(&mut body, header.metadata.header());
    }
    last_fields.iter().for_each(|field| put_field(&mut body, field));
    let count = (shards.len() as u64).to_le_bytes();
    let bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &count, blake3::hash(&body).as_bytes(), &body].concat();
    staged::write(output, &bytes)
}

/// `None` if it is no headers file.
pub(super) fn read(path: &Path) -> Result<Option<Headers>> {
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
    let mut shards = shards.collect::<Result<Vec<_>>>()?;
    let fingerprints = take_field(rest).unwrap_or_default().as_chunks().0.to_vec();
    let first = take_field(rest).and_then(|place| str::from_utf8(place).ok()).filter(|place| !place.is_empty());
    for (shard, _) in &mut shards {
        // A shard that is no longer where it was may have been moved along with this file.
        let recorded =
            first.zip(shard.path.file_name()).map(|(first, name)| folder_of(path).join(first).with_file_name(name));
        if let Some(recorded) = recorded.filter(|recorded| recorded.exists() || !shard.path.exists()) {
            shard.path = recorded;
        }
    }
    Ok(Some(Headers { shards, has_weights: false, fingerprints }))
}

fn put_field(body: &mut Vec<u8>, field: &[u8]) {
    body.extend((field.len() as u64).to_le_bytes());
    body.extend_from_slice(field);
}

fn take_u64(rest: &mut &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?))
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_u64(rest)?.try_into().ok()?;
    rest.split_off(..length)
}
