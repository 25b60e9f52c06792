//! What files take on a disk.

use std::fs::Metadata;
use std::path::Path;

/// What removing the file would give back, which for a sparse one is less than its length.
pub fn allocated_bytes(metadata: &Metadata) -> u64 {
    #[cfg(unix)]
    return std::os::unix::fs::MetadataExt::blocks(metadata) * 512;
    // NTFS allocates all of a file, unless it is marked as sparse.
    #[cfg(windows)]
    return metadata.len();
}

/// Whether two folders that exist draw on the same free space.
pub fn same_disk(one: &Path, other: &Path) -> bool {
    #[cfg(unix)]
    let disk = |folder: &Path| Some(std::os::unix::fs::MetadataExt::dev(&folder.metadata().ok()?));
    #[cfg(windows)]
    let disk = |folder: &Path| Some(folder.canonicalize().ok()?.iter().next()?.to_owned());
    disk(one) == disk(other)
}
