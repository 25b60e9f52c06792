//! Reads a file on the Hub: its start for the header, or all of it into the cache.

use super::cache::{Repository, has_size, partial};
use super::client::{Address, CLIENT};
use super::listing::File;
use crate::output::progress_bar;
use crate::turns::Turns;
use crate::{Error, Result};
use indicatif::ProgressBar;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use strata_command::console::log;
use strata_command::paths::folder_of;
use strata_command::units::{KIB, MIB, size};

pub const WORKERS: usize = 6;
/// Each worker holds one range in memory. The Hub is said to refuse one request for more than 50 GB.
const MAX_RANGE_BYTES: u64 = 16 * MIB;
const MIN_RANGE_BYTES: u64 = 64 * KIB;
const HEADER_RANGE_BYTES: u64 = 3 * MIB;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

fn address(repository: &Repository, commit: &str, file: &File) -> Address {
    let path = utf8_percent_encode(&file.path, ESCAPED);
    Address::new(format!("{}/{}/resolve/{commit}/{path}", CLIENT.endpoint, repository.name))
}

/// The file from its start, a range at a time, since only parsing tells where its header ends.
pub struct Ranges {
    address: Address,
    bytes: u64,
    end: u64,
    unread: io::Cursor<Vec<u8>>,
}

impl Ranges {
    pub fn new(repository: &Repository, commit: &str, file: &File) -> Self {
        Self { address: address(repository, commit, file), bytes: file.bytes, end: 0, unread: io::Cursor::default() }
    }
}

impl Read for Ranges {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.unread.fill_buf()?.is_empty() {
            let mut range = vec![0; HEADER_RANGE_BYTES.min(self.bytes - self.end) as usize];
            let read = CLIENT.read_at(&self.address, self.end, &mut range, drop);
            read.map_err(|failure| io::Error::other(failure.to_string()))?;
            self.end += range.len() as u64;
            self.unread = io::Cursor::new(range);
        }
        self.unread.read(into)
    }
}

/// Puts the file under `commit` in the cache, fetching only what is nowhere in it yet.
pub fn fetch(repository: &Repository, commit: &str, file: &File) -> Result<()> {
    let link = repository.snapshot(commit, &file.path);
    let Some(hash) = file.sha256.as_ref().filter(|_| !has_size(&link, file.bytes)) else { return Ok(()) };
    let _lock = repository.lock(hash)?;
    if has_size(&link, file.bytes) {
        return Ok(());
    }
    let blob = repository.blob(hash);
    fs::create_dir_all(folder_of(&blob)).map_err(|error| unwritable(&blob, error))?;
    if !has_size(&blob, file.bytes) {
        let is_it = |copy: &&_| {
            let hashed = fs::File::open(copy).and_then(|copy| hash_all(&copy, &ProgressBar::hidden()));
            hashed.is_ok_and(|hasher| hex(hasher) == *hash)
        };
        let copy = repository.find_blob(file).or_else(|| repository.unlinked_copies(file).iter().find(is_it).cloned());
        if copy.is_none_or(|copy| fs::hard_link(copy, &blob).is_err()) {
            download(&address(repository, commit, file), file, hash, &blob)?;
        }
    }
    repository.link(commit, &file.path, hash)
}

/// Ranges arrive side by side and are written in order, so the partial file's length is all there is to resume from.
fn download(address: &Address, file: &File, hash: &str, blob: &Path) -> Result<()> {
    let path = partial(blob);
    let unwritable = |error| unwritable(&path, error);
    let mut output =
        fs::File::options().read(true).write(true).create(true).truncate(false).open(&path).map_err(unwritable)?;
    if output.metadata().map_err(unwritable)?.len() > file.bytes {
        output.set_len(0).map_err(unwritable)?;
    }
    log(&format!("Downloading {} ({})", file.path, size(file.bytes)));
    let bar = progress_bar("Downloading", "{bytes}/{total_bytes}, {bytes_per_sec}");
    bar.set_length(file.bytes);
    let hasher = hash_all(&output, &bar).map_err(unwritable)?;
    let start = output.stream_position().map_err(unwritable)?;
    bar.reset_eta();

    let range_bytes = (file.bytes / (4 * WORKERS as u64)).clamp(MIN_RANGE_BYTES, MAX_RANGE_BYTES);
    let ranges = (file.bytes - start).div_ceil(range_bytes) as usize;
    let (next, turns, state) = (AtomicUsize::new(0), Turns::default(), Mutex::new(Ok((output, hasher))));
    let worker = || {
        let mut buffer = vec![0; range_bytes as usize];
        for index in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < ranges) {
            let (turn, offset) = (turns.take(index), start + index as u64 * range_bytes);
            let bytes = &mut buffer[..range_bytes.min(file.bytes - offset) as usize];
            let read = CLIENT.read_at(address, offset, bytes, |count| bar.inc(count));
            turn.wait_then(|| {
                let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
                let Ok((output, hasher)) = &mut *state else { return };
                let read =
                    read.map_err(|cause| Error::file(&file.path, format!("{cause}. The same command resumes it")));
                match read.and_then(|()| output.write_all(bytes).map_err(unwritable)) {
                    Ok(()) => hasher.update(&*bytes),
                    Err(error) => {
                        next.store(ranges, Relaxed);
                        *state = Err(error);
                    }
                }
            });
        }
    };
    std::thread::scope(|scope| (0..WORKERS).for_each(|_| _ = scope.spawn(worker)));

    let (output, hasher) = state.into_inner().unwrap_or_else(PoisonError::into_inner)?;
    // A blob is trusted by its name, so it must be whole on the disk before it gets that.
    output.sync_all().map_err(unwritable)?;
    drop(output);
    let found = hex(hasher);
    if found != hash {
        let _ = fs::remove_file(&path);
        let cause = format!("its SHA-256 is {found}, and the Hub lists {hash}. It has been deleted; try again");
        return Err(Error::file(&file.path, cause));
    }
    fs::rename(&path, blob).map_err(unwritable)
}

fn hash_all(file: &fs::File, bar: &ProgressBar) -> io::Result<Sha256> {
    let (mut reader, mut hasher) = (BufReader::with_capacity(MIB as usize, file), Sha256::new());
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hasher.update(bytes);
        let count = bytes.len();
        bar.inc(count as u64);
        reader.consume(count);
    }
    Ok(hasher)
}

fn hex(hasher: Sha256) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::file(path, format!("cannot write: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::{Name, listing::Listing};

    #[test]
    #[ignore = "downloads 47 MB from Hugging Face"]
    fn a_real_file_is_fetched_from_the_hub() {
        let listing = Listing::of(&Name { repository: "timm/resnet18.a1_in1k".into(), tag: None }).unwrap();
        let file = listing.files.iter().find(|file| file.path == "model.safetensors").unwrap();
        let cache = tempfile::tempdir().unwrap();
        let repository = Repository { folder: cache.path().join("models--timm--resnet18"), ..listing.repository };
        fetch(&repository, &listing.commit, file).unwrap();
        let bytes = fs::read(repository.snapshot(&listing.commit, &file.path)).unwrap();
        assert!(bytes.len() as u64 == file.bytes && bytes[8] == b'{');
    }
}
