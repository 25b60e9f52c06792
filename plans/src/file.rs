//! A plan as bytes. `docs/plan-format.md` specifies them.

use crate::wire::{Convert, v1, v2};
use crate::{Hash, Plan, features};

/// The one that is written. Every earlier one is read too.
pub const FORMAT_VERSION: u32 = 2;

const MAGIC: [u8; 8] = *b"STRATAP\x1a";
const PRODUCER_BYTES: usize = 16;
const FIXED_HEADER_BYTES: u64 = 32;
const ENTRY_BYTES: u64 = 56;
const HASH_BYTES: u64 = 32;

const BODY: u32 = 1;
const CUBIN: u32 = 2;
const FEATURES: u32 = 3;
/// A reader that does not know a section with this flag must refuse the file.
const REQUIRED: u32 = 1;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileError {
    #[error("it is not a plan: it does not start with a plan's signature")]
    NotAPlan,
    #[error("it has format version {found} (from stratac {producer}), and this program reads 1 to {FORMAT_VERSION}")]
    Version { found: u32, producer: String },
    #[error("it needs the feature `{name}` (from stratac {producer}), which this program is too old for")]
    Feature { name: String, producer: String },
    #[error("it is truncated: it has {found} bytes, and its header needs {needed}")]
    Truncated { found: u64, needed: u64 },
    #[error("it is damaged: {0} does not match its hash")]
    Damaged(String),
    #[error("it is malformed: {0}")]
    Malformed(String),
}

pub fn encode(plan: &Plan) -> Vec<u8> {
    let body: v2::Plan = plan.clone().convert();
    let body = postcard::to_stdvec(&body).expect("a plan holds nothing that postcard cannot encode");
    let features = plan.features().join("\n");
    let cubins = plan.kernels.iter().map(|kernel| (CUBIN, kernel.image.as_slice()));
    join(&[(BODY, &body[..]), (FEATURES, features.as_bytes())].into_iter().chain(cubins).collect::<Vec<_>>(), REQUIRED)
}

/// Checks every byte against a hash before reading it. Whether the plan is safe to run is for [`crate::verify`].
pub fn decode(file: &[u8]) -> Result<Plan, FileError> {
    let Container { version, producer, sections } = split(file)?;
    let of_kind = |kind| sections.iter().filter(|s| s.kind == kind).map(|s| s.bytes).collect::<Vec<_>>();
    // Features come first, since a new one may explain a section or a body that this program cannot read.
    let mut needed = of_kind(FEATURES).into_iter().flat_map(|list| list.split(|&byte| byte == b'\n')).map(printable);
    if let Some(name) = needed.find(|name| !name.is_empty() && !features::is_known(name)) {
        return Err(FileError::Feature { name, producer });
    }
    let is_unknown = |section: &&Section| ![BODY, CUBIN, FEATURES].contains(&section.kind);
    if let Some(section) = sections.iter().filter(is_unknown).find(|section| section.flags & REQUIRED != 0) {
        return Err(FileError::Malformed(format!("it needs a section of the unknown kind {}", section.kind)));
    }
    let (bodies, cubins) = (of_kind(BODY), of_kind(CUBIN));
    let [body] = bodies[..] else {
        return Err(FileError::Malformed(format!("it has {} body sections, and needs 1", bodies.len())));
    };
    let mut plan = if version == 1 { upgrade::<v1::Plan>(body) } else { upgrade::<v2::Plan>(body) }?;
    if cubins.len() != plan.kernels.len() {
        return Err(FileError::Malformed(format!("it has {} cubins for {} kernels", cubins.len(), plan.kernels.len())));
    }
    plan.kernels.iter_mut().zip(cubins).for_each(|(kernel, image)| kernel.image = image.to_vec());
    Ok(plan)
}

fn upgrade<Stored: serde::de::DeserializeOwned + Convert<Plan>>(body: &[u8]) -> Result<Plan, FileError> {
    let (stored, rest) = postcard::take_from_bytes::<Stored>(body)
        .map_err(|error| FileError::Malformed(format!("its body cannot be read: {error}")))?;
    if !rest.is_empty() {
        return Err(FileError::Malformed(format!("{} bytes of its body are left over", rest.len())));
    }
    Ok(stored.convert())
}

/// A name from the file, as it may go into a message.
fn printable(name: &[u8]) -> String {
    name.iter().filter(|byte| byte.is_ascii_graphic()).take(64).map(|&byte| char::from(byte)).collect()
}

struct Container<'a> {
    version: u32,
    producer: String,
    sections: Vec<Section<'a>>,
}

struct Section<'a> {
    kind: u32,
    flags: u32,
    bytes: &'a [u8],
}

fn header_bytes(sections: u64) -> u64 {
    FIXED_HEADER_BYTES + sections * ENTRY_BYTES + HASH_BYTES
}

fn join(sections: &[(u32, &[u8])], flags: u32) -> Vec<u8> {
    let mut file = MAGIC.to_vec();
    file.extend(FORMAT_VERSION.to_le_bytes());
    file.extend((sections.len() as u32).to_le_bytes());
    file.extend(env!("CARGO_PKG_VERSION").bytes().chain(std::iter::repeat(0)).take(PRODUCER_BYTES));
    let mut offset = header_bytes(sections.len() as u64);
    for (kind, bytes) in sections {
        file.extend(kind.to_le_bytes());
        file.extend(flags.to_le_bytes());
        file.extend(offset.to_le_bytes());
        file.extend((bytes.len() as u64).to_le_bytes());
        file.extend(blake3::hash(bytes).as_bytes());
        offset += bytes.len() as u64;
    }
    let header_hash = blake3::hash(&file);
    file.extend(header_hash.as_bytes());
    sections.iter().for_each(|(_, bytes)| file.extend_from_slice(bytes));
    file
}

fn split(file: &[u8]) -> Result<Container<'_>, FileError> {
    if file.is_empty() || !file.iter().zip(MAGIC).all(|(&found, expected)| found == expected) {
        return Err(FileError::NotAPlan);
    }
    let mut reader = Reader { file, at: MAGIC.len() as u64 };
    let version = reader.u32()?;
    let count = reader.u32()?;
    let producer = printable(&reader.array::<PRODUCER_BYTES>()?);
    if !(1..=FORMAT_VERSION).contains(&version) {
        return Err(FileError::Version { found: version, producer });
    }

    let mut end = header_bytes(count.into());
    let (header, hash) = reader.slice(0, end)?.split_at((end - HASH_BYTES) as usize);
    if blake3::hash(header).as_bytes() != hash {
        return Err(FileError::Damaged("its header".into()));
    }

    let mut entries = Vec::new();
    for index in 0..count {
        let (kind, flags, offset, length) = (reader.u32()?, reader.u32()?, reader.u64()?, reader.u64()?);
        let hash: Hash = reader.array()?;
        // Sections follow one another without gaps, so that no byte escapes the hashes.
        if offset != end {
            return Err(FileError::Malformed(format!("section {index} starts at byte {offset}, and should at {end}")));
        }
        end = end.saturating_add(length);
        entries.push((kind, flags, offset, length, hash));
    }
    if reader.slice(0, end)?.len() != file.len() {
        return Err(FileError::Malformed(format!("it has {} bytes, and its sections end at {end}", file.len())));
    }
    let check = |(index, (kind, flags, offset, length, hash)): (usize, (u32, u32, u64, u64, Hash))| {
        let bytes = reader.slice(offset, length)?;
        if blake3::hash(bytes) != hash {
            return Err(FileError::Damaged(format!("section {index} ({length} bytes from byte {offset})")));
        }
        Ok(Section { kind, flags, bytes })
    };
    Ok(Container { version, producer, sections: entries.into_iter().enumerate().map(check).collect::<Result<_, _>>()? })
}

struct Reader<'a> {
    file: &'a [u8],
    at: u64,
}

impl<'a> Reader<'a> {
    fn slice(&self, offset: u64, length: u64) -> Result<&'a [u8], FileError> {
        let (found, needed) = (self.file.len() as u64, offset.saturating_add(length));
        if needed > found {
            return Err(FileError::Truncated { found, needed });
        }
        Ok(&self.file[offset as usize..needed as usize])
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], FileError> {
        let mut array = [0; N];
        array.copy_from_slice(self.slice(self.at, N as u64)?);
        self.at += N as u64;
        Ok(array)
    }

    fn u32(&mut self) -> Result<u32, FileError> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, FileError> {
        self.array().map(u64::from_le_bytes)
    }
}
