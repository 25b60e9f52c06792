//! Ties a plan to its weight files, by path and by hash.

use crate::memory::Origin;
use crate::model::Model;
use crate::pack::{Index, Packs};
use crate::partition::Buffers;
use crate::{Error, Result};
use std::path::Path;
use strata_command::paths::folder_of;
use strata_plan::{Plan, Role, WeightFile};

/// Two tables of one shape have the same header, so a shard's identity takes in this much of its data too.
const IDENTITY_DATA_BYTES: u64 = 1 << 20;

/// Right in its sizes only.
pub(super) fn sized(origin: &Origin, model: &Model) -> WeightFile {
    let (path, bytes, identity_bytes) = match origin {
        &Origin::Pack(pack) => {
            let index = Index::of(&model.graph.packs[&pack]);
            (format!("{}.pack", crate::pack::stem(model, pack)), index.bytes, index.header_bytes())
        }
        Origin::Shard(shard) => {
            let name = shard.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            (name, shard.bytes, shard.bytes.min(shard.data_start + IDENTITY_DATA_BYTES))
        }
    };
    WeightFile { path, bytes, identity: [0; 32], identity_bytes }
}

pub(super) fn bind(plan: &mut Plan, origins: &[Origin], buffers: &Buffers, packs: &Packs, folder: &Path) -> Result<()> {
    for (file, origin) in plan.files.iter_mut().zip(origins) {
        let path = match origin {
            &Origin::Pack(pack) => {
                file.identity = packs.files[&pack].identity;
                &packs.files[&pack].path
            }
            Origin::Shard(shard) => {
                let mut start = vec![0; file.identity_bytes as usize];
                shard.read_at(0, &mut start)?;
                file.identity = blake3::hash(&start).into();
                &shard.path
            }
        };
        file.path = relative(path, folder)?;
    }
    for (buffer, source) in plan.buffers.iter_mut().zip(buffers.iter()) {
        if let (Role::Weight(contents), Some((pack, index))) = (&mut buffer.role, source.kind.packed()) {
            contents.hashes.clone_from(&packs.files[&pack].hashes[index]);
        }
    }
    Ok(())
}

/// The way from `folder` to `file`. The file keeps its own name, even if it is a link.
pub(crate) fn relative(file: &Path, folder: &Path) -> Result<String> {
    let resolve = |path: &Path| path.canonicalize().map_err(|error| Error::file(path, error));
    let from = resolve(folder)?;
    let to = resolve(folder_of(file))?.join(file.file_name().unwrap_or_default());
    let common = from.iter().zip(&to).take_while(|(one, other)| one == other).count();
    // No relative path leads to another drive.
    if common == 0 {
        return to
            .to_str()
            .map(String::from)
            .ok_or_else(|| Error::file(file, "its path is not valid Unicode; rename it"));
    }
    let up = from.iter().skip(common).map(|_| Some(".."));
    let parts: Option<Vec<_>> = up.chain(to.iter().skip(common).map(|part| part.to_str())).collect();
    Ok(parts.ok_or_else(|| Error::file(file, "its path is not valid Unicode; rename it"))?.join("/"))
}
