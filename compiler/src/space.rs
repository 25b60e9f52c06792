//! Whether the disks have room for what a build will download and write.

use crate::hub::Remote;
use crate::model::Model;
use crate::options::Request;
use crate::{Error, Result, pack};
use std::path::{Path, PathBuf};
use strata_command::units::size;

/// Cubins, programs, the vocabulary and the saved headers; far more than they take.
const PLAN_BYTES: u64 = 64 << 20;

/// What a build fetches: the model, unless its pack and n-gram table are here, its draft block and its image encoder.
pub fn downloads(request: &Request, model: &Model) -> Vec<Remote> {
    let unpacked = request.remote.clone().filter(|_| !pack::is_packed(model, request.pack_folder()));
    let encoder = request.remote_encoder();
    [unpacked, request.remote_draft.clone(), encoder].into_iter().flatten().filter(|each| !each.is_fetched()).collect()
}

pub fn check(request: &Request, model: &Model) -> Result<()> {
    let folder = request.pack_folder();
    let mut packs = pack::bytes_to_write(model, folder)? + PLAN_BYTES;
    let mut advice = "give --pack-dir".to_owned();
    let downloads = downloads(request, model);
    if let Some(cache) = downloads.first().map(|remote| &remote.repository.folder) {
        let bytes = downloads.iter().map(|remote| remote.bytes_to_fetch()).sum();
        if strata_system::same_disk(&nearest_existing(cache)?, &nearest_existing(folder)?) {
            packs += bytes;
            advice += ", or move the download with HF_HOME";
        } else {
            require(cache, bytes, || "move the download with HF_HOME".into())?;
        }
    }
    require(folder, packs, || pack::out_of_date(model, folder).iter().fold(advice, |all, pack| all + ". " + pack))
}

fn require(folder: &Path, needed: u64, advice: impl FnOnce() -> String) -> Result<()> {
    let existing = nearest_existing(folder)?;
    let free = strata_system::free_disk_bytes(&existing).map(|free| free + pack::abandoned_bytes(folder));
    match free {
        Ok(free) if free < needed => Err(Error::Unfit(format!(
            "the disk of {} has {} free, and the weights need {}; free {} bytes, or {}",
            existing.display(),
            size(free),
            size(needed),
            needed - free,
            advice()
        ))),
        _ => Ok(()),
    }
}

fn nearest_existing(folder: &Path) -> Result<PathBuf> {
    let folder = std::path::absolute(folder).map_err(|error| Error::file(folder, error))?;
    Ok(folder.ancestors().find(|above| above.exists()).unwrap_or(&folder).into())
}
