//! Tells whether a shard has changed since its pack was made. The fingerprint only samples the tensors, so it would
//! miss a download that has been completed since.

use crate::{Error, Result};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use strata_command::staged;

/// When each shard was last modified.
pub(super) struct Dates<'a> {
    shards: Vec<(&'a Path, SystemTime)>,
    /// No pack could be newer than such a shard, so the dates themselves are kept beside the pack.
    in_future: bool,
}

impl<'a> Dates<'a> {
    pub fn of(shards: &[&'a Path]) -> Result<Self> {
        let dated = |&shard: &&'a Path| {
            Ok((shard, shard.metadata().and_then(|file| file.modified()).map_err(|error| Error::file(shard, error))?))
        };
        let shards = shards.iter().map(dated).collect::<Result<Vec<_>>>()?;
        Ok(Self { in_future: shards.iter().any(|&(_, date)| date > SystemTime::now()), shards })
    }

    /// A shard that has changed since `pack` was written, at the time `packed`.
    pub fn changed(&self, pack: &Path, packed: SystemTime) -> Option<&Path> {
        let kept = std::fs::read_to_string(beside(pack)).unwrap_or_default();
        let mut kept = kept.lines();
        let mut changed = self.shards.iter().filter(|&&(_, date)| match kept.next() {
            Some(then) => then != nanoseconds(date),
            None => date > packed,
        });
        changed.next().map(|&(shard, _)| shard)
    }

    /// For a pack that has just been written.
    pub fn keep(&self, pack: &Path) -> Result<()> {
        if !self.in_future {
            let _ = std::fs::remove_file(beside(pack));
            return Ok(());
        }
        let lines: String = self.shards.iter().map(|&(_, date)| nanoseconds(date) + "\n").collect();
        staged::write(&beside(pack), lines.as_bytes())
    }
}

fn beside(pack: &Path) -> PathBuf {
    pack.with_added_extension("dates")
}

fn nanoseconds(date: SystemTime) -> String {
    date.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string()
}
