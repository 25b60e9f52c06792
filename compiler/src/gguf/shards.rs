//! Finds and reads all the shards of a model, given any one of them.

use super::header::{self, Header};
use crate::{Error, Result};
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// One GGUF file.
#[derive(Debug)]
pub(crate) struct Shard {
    pub path: PathBuf,
    pub bytes: u64,
    pub data_start: u64,
}

impl Shard {
    /// Reads and does not map, so a file that shrinks is an ordinary error and its pages are not counted as ours.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let read = File::open(&self.path).and_then(|file| strata_system::read_at(&file, into, offset));
        read.map_err(|error| Error::file(&self.path, format!("cannot read at byte {offset}: {error}")))
    }
}

/// A path of the form `STEM-00001-of-00002.gguf`.
struct ShardName<'a> {
    path: &'a Path,
    stem: &'a str,
    extension: &'a str,
    number: u32,
    count: u32,
}

impl<'a> ShardName<'a> {
    fn parse(path: &'a Path) -> Option<Self> {
        let digits = |text: &str| (text.len() == 5 && text.bytes().all(|b| b.is_ascii_digit())).then(|| text.parse());
        let (rest, count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let (number, count) = (digits(number)?.ok()?, digits(count)?.ok()?);
        let extension = path.extension()?.to_str()?;
        (1..=count).contains(&number).then_some(Self { path, stem, extension, number, count })
    }

    fn sibling(&self, number: u32) -> PathBuf {
        self.path.with_file_name(format!("{}-{number:05}-of-{:05}.{}", self.stem, self.count, self.extension))
    }
}

/// The first shard of the model that `path` is part of, going by its name.
pub fn first_shard(path: &Path) -> PathBuf {
    ShardName::parse(path).map_or_else(|| path.to_owned(), |name| name.sibling(1))
}

/// The same for a file on this disk, whose keys are believed over its name.
pub fn first_file(path: &Path) -> PathBuf {
    let is_whole = || read(path).is_ok_and(|(_, header)| shard_count(path, &header).is_ok_and(|count| count < 2));
    if ShardName::parse(path).is_none() || is_whole() { path.to_owned() } else { first_shard(path) }
}

fn shard_count(path: &Path, header: &Header) -> Result<u32> {
    Ok(header.metadata.get("split.count").map_err(|cause| Error::file(path, cause))?.unwrap_or(1))
}

/// The file's name without its shard number and extension.
pub fn stem(path: &Path) -> String {
    ShardName::parse(path)
        .map_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), |name| name.stem.into())
}

pub(super) fn open(path: &Path) -> Result<File> {
    match std::fs::metadata(path) {
        Ok(metadata) if !metadata.is_file() => Err(Error::file(path, "not a regular file; name a GGUF file")),
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::file(path, "no such file")),
        _ => File::open(path).map_err(|error| Error::file(path, error)),
    }
}

pub(super) fn read_all(path: &Path) -> Result<Vec<(Shard, Header)>> {
    let given = read(path)?;
    let count = shard_count(path, &given.1)?;
    if count < 2 {
        return Ok(vec![given]);
    }
    let Some(name) = ShardName::parse(path) else {
        let cause = format!("one of {count} shards; to find the others it must be named NAME-0000N-of-{count:05}.gguf");
        return Err(Error::file(path, cause));
    };
    let others = (1..=name.count).filter(|&number| number != name.number).map(|number| {
        let path = name.sibling(number);
        if !path.exists() {
            return Err(Error::file(path, format!("shard {number} of {} is missing; download it", name.count)));
        }
        read(&path)
    });
    let mut shards = others.collect::<Result<Vec<_>>>()?;
    shards.insert(name.number as usize - 1, given);
    Ok(shards)
}

fn read(path: &Path) -> Result<(Shard, Header)> {
    let file = open(path)?;
    let bytes = file.metadata().map_err(|error| Error::file(path, error))?.len();
    let header = header::parse(file, bytes).map_err(|cause| Error::file(path, cause))?;
    Ok((Shard { path: path.to_owned(), bytes, data_start: header.data_start }, header))
}

/// Checks that the shards, in order, are the parts of one model.
pub(super) fn check_belonging(shards: &[(Shard, Header)]) -> Result<()> {
    let mut first = None;
    for (index, (shard, Header { metadata, .. })) in shards.iter().enumerate() {
        let bad = |cause| Error::file(&shard.path, cause);
        let foreign = |why: String| bad(format!("not a shard of this model: {why}; download it again"));
        let key = |key| metadata.get::<u32>(key).map_err(bad);
        let says = (u64::from(key("split.no")?.unwrap_or(0)) + 1, key("split.count")?.unwrap_or(1).max(1));
        if says != (index as u64 + 1, shards.len() as u32) {
            let named = format!("is named as {} of {}", index + 1, shards.len());
            return Err(foreign(format!("it says that it is shard {} of {}, but {named}", says.0, says.1)));
        }
        let own = (key("split.tensors.count")?, metadata.get::<String>("general.architecture").map_err(bad)?);
        match (first.get_or_insert_with(|| own.clone()), own) {
            ((Some(expected), _), (Some(count), _)) if *expected != count => {
                return Err(foreign(format!("its model has {count} tensors, and that of shard 1 has {expected}")));
            }
            ((_, Some(expected)), (_, Some(name))) if *expected != name => {
                return Err(foreign(format!("its architecture is {name:?}, and that of shard 1 is {expected:?}")));
            }
            _ => {}
        }
    }
    let found: usize = shards.iter().map(|(_, header)| header.entries.len()).sum();
    match first {
        Some((Some(declared), _)) if declared as usize != found => Err(Error::file(
            &shards[0].0.path,
            format!("the model has {declared} tensors, but its shards hold {found}; one of them is from another file"),
        )),
        _ => Ok(()),
    }
}
