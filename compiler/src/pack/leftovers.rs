//! What a pack folder or a model holds that a new plan does not need.

use super::{Job, shards, stem, tables};
use crate::graph::Pack;
use crate::model::Model;
use std::path::{Path, PathBuf};
use strata_command::staged;
use strata_command::units::size;

/// What builds that were killed have left of any model's packs. Every build removes them.
pub(super) fn abandoned(folder: &Path) -> impl Iterator<Item = PathBuf> {
    staged::abandoned(folder, |name| name.ends_with(b".pack"))
}

pub fn abandoned_bytes(folder: &Path) -> u64 {
    abandoned(folder).filter_map(|partial| Some(strata_system::allocated_bytes(&partial.metadata().ok()?))).sum()
}

/// The shards whose weights are all in the packs. Those with an n-gram table are read in place.
pub fn spent_shards(model: &Model) -> Vec<&Path> {
    let is_spent = |shard: &&Path| tables(model).all(|table| table.shard.path != *shard);
    shards(&model.graph.packs[&Pack::Model])
        .into_iter()
        .filter(|shard| model.file.has_weights && is_spent(shard))
        .collect()
}

/// A sentence for each pack that has the name of one of the model's, and another fingerprint.
pub fn out_of_date(model: &Model, folder: &Path) -> Vec<String> {
    // From headers alone there may be no telling.
    let Ok(jobs) = Job::all(model, folder) else { return Vec::new() };
    let own: Vec<_> = jobs.into_iter().map(|job| job.path).collect();
    let has_its_name = |path: &Path| {
        let (name, fingerprint) = path.file_name()?.to_str()?.strip_suffix(".pack")?.rsplit_once('.')?;
        let is_fingerprint = fingerprint.len() == 8 && fingerprint.bytes().all(|digit| digit.is_ascii_hexdigit());
        Some(is_fingerprint && model.graph.packs.keys().any(|&pack| stem(model, pack) == name))
    };
    let mut others: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    others.retain(|path| has_its_name(path) == Some(true) && !own.contains(path));
    others.sort();
    let sentence = |path: &PathBuf| {
        let (bytes, path) = (size(path.metadata().ok()?.len()), path.display());
        Some(format!("{path} ({bytes}) is out of date for this model; delete it, unless an older plan still uses it"))
    };
    others.iter().filter_map(sentence).collect()
}
