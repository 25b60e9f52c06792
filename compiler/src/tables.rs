//! Hashes of the tables that a plan reads in place, such as the n-gram table. They take a read of 29 GB, so they are cached.

use crate::gguf::Tensor;
use crate::model::Model;
use crate::{Error, Result};
use indicatif::ProgressBar;
use rayon::prelude::*;
use std::fs::File;
use std::path::Path;
use strata_command::staged;
use strata_plan::{HASH_PIECE_BYTES, Hash, Plan, Role};

/// For each table, in the order of the model's buffers.
pub struct TableHashes(Vec<Vec<Hash>>);

impl TableHashes {
    pub fn of(model: &Model, cache: Option<&Path>, bar: &ProgressBar) -> Result<Self> {
        let tables = crate::pack::tables(model);
        let hashes =
            tables.map(|table| cached(table, cache, bar).map_err(|error| Error::file(&table.shard.path, error)));
        hashes.collect::<Result<_>>().map(Self)
    }

    pub fn add_to(self, plan: &mut Plan) {
        let tables = plan.buffers.iter_mut().filter_map(|buffer| match &mut buffer.role {
            Role::Weight(contents) if contents.in_place => Some(contents),
            _ => None,
        });
        tables.zip(self.0).for_each(|(contents, hashes)| contents.hashes = hashes);
    }
}

/// An entry is the hash of the rest, and the table's hashes. A damaged one is a miss, and an unwritable one costs only time.
fn cached(table: &Tensor, cache: Option<&Path>, bar: &ProgressBar) -> std::io::Result<Vec<Hash>> {
    let path = table.shard.path.canonicalize()?;
    let key = format!("{path:?} {:?} {} {}", path.metadata()?.modified()?, table.offset, table.bytes);
    let entry = cache.map(|folder| folder.join(blake3::hash(key.as_bytes()).to_hex().as_str()));
    let stored = entry.as_ref().and_then(|entry| std::fs::read(entry).ok()).unwrap_or_default();
    if let ([check, hashes @ ..], []) = stored.as_chunks()
        && blake3::hash(hashes.as_flattened()) == *check
    {
        return Ok(hashes.to_vec());
    }
    let hashes = hash(table, bar)?;
    if let Some((folder, entry)) = cache.zip(entry)
        && std::fs::create_dir_all(folder).is_ok()
    {
        _ = staged::write(&entry, &[blake3::hash(hashes.as_flattened()).as_bytes(), hashes.as_flattened()].concat());
    }
    Ok(hashes)
}

fn hash(table: &Tensor, bar: &ProgressBar) -> std::io::Result<Vec<Hash>> {
    bar.inc_length(table.bytes);
    let starts: Vec<u64> = (0..table.bytes).step_by(HASH_PIECE_BYTES as usize).collect();
    let piece = |bytes: &mut Vec<u8>, &start: &u64| {
        bytes.resize(HASH_PIECE_BYTES.min(table.bytes - start) as usize, 0);
        // On Windows, threads that share a handle read one at a time.
        strata_system::read_at(&File::open(&table.shard.path)?, bytes, table.offset + start)?;
        bar.inc(bytes.len() as u64);
        Ok(blake3::hash(bytes).into())
    };
    starts.par_iter().map_init(Vec::new, piece).collect()
}
