//! The header of one GGUF file: its keys and its table of tensors.

use super::metadata::{Kind, Metadata, Value};
use std::collections::BTreeMap;
use std::io::Read;
use strata_plan::WeightType;

// Each limit is far above what real files need, and is applied before anything of that size is read or allocated.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 17;
const MAX_NAME_BYTES: u64 = 1 << 10;
const MAX_STRING_BYTES: u64 = 64 << 20;
const MAX_ARRAY_LENGTH: u64 = 1 << 24;
const MAX_NESTING: u32 = 4;
const MAX_DIMENSIONS: u32 = 4;
const MAX_ALIGNMENT: u64 = 1 << 20;

/// From here on, type numbers belong to forks.
const FIRST_FORK_TYPE: u32 = 97;

const READ_AHEAD_BYTES: u64 = 1 << 20;

#[rustfmt::skip]
pub(super) const TYPE_IDS: [(u32, WeightType); 25] = {
    use WeightType::*;
    [
        (0, F32), (1, F16), (2, Q4_0), (3, Q4_1), (6, Q5_0), (7, Q5_1), (8, Q8_0), (10, Q2_K), (11, Q3_K), (12, Q4_K),
        (13, Q5_K), (14, Q6_K), (16, IQ2_XXS), (17, IQ2_XS), (18, IQ3_XXS), (19, IQ1_S), (20, IQ4_NL), (21, IQ3_S),
        (22, IQ2_S), (23, IQ4_XS), (29, IQ1_M), (30, BF16), (39, MXFP4), (40, NVFP4), (42, Q2_0),
    ]
};

pub(super) struct Header {
    pub metadata: Metadata,
    pub entries: Vec<Entry>,
    pub data_start: u64,
}

pub(super) struct Entry {
    pub name: String,
    pub dimensions: Vec<u64>,
    pub format: WeightType,
    /// From the start of the file.
    pub offset: u64,
    pub bytes: u64,
}

/// What is wrong with the file, in words.
type Parsed<T> = Result<T, String>;

/// Reads the header of a file of `file_bytes`, and checks that every tensor lies inside that file.
pub(super) fn parse(input: impl Read, file_bytes: u64) -> Parsed<Header> {
    let mut reader = Reader { input, bytes: Vec::new(), at: 0 };
    if reader.array().ok() != Some(*b"GGUF") {
        return Err("not a GGUF file: it does not begin with \"GGUF\"; name a model, or download it again".into());
    }
    match reader.u32()? {
        3 => {}
        0x0300_0000 => return Err("a big-endian GGUF file; get the little-endian one".into()),
        version => return Err(format!("GGUF version {version}, but only version 3 is read; convert the model again")),
    }
    let tensor_count = reader.count("tensors", MAX_TENSORS)?;
    let key_count = reader.count("keys", MAX_KEYS)?;
    let mut values = BTreeMap::new();
    for _ in 0..key_count {
        let key = reader.name()?;
        let value = reader.kind().and_then(|kind| reader.value(kind, 0)).map_err(|why| format!("key {key}: {why}"))?;
        if values.insert(key.clone(), value).is_some() {
            return Err(format!("key {key} appears twice"));
        }
    }
    let mut entries = (0..tensor_count).map(|_| reader.entry()).collect::<Parsed<Vec<_>>>()?;

    reader.bytes.truncate(reader.at);
    let metadata = Metadata::new(reader.bytes, values);
    let alignment = metadata.get::<u64>("general.alignment")?.unwrap_or(32);
    if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
        return Err(format!("general.alignment is {alignment}, but must be a power of two up to {MAX_ALIGNMENT}"));
    }
    let data_start = (reader.at as u64).next_multiple_of(alignment);
    let end = |entry: &Entry| data_start.saturating_add(entry.offset).saturating_add(entry.bytes);
    if let Some(last) = entries.iter().max_by_key(|entry| end(entry)).filter(|last| end(last) > file_bytes) {
        return Err(format!(
            "truncated: tensor {} ends at byte {}, but the file has {file_bytes} bytes; download it again",
            last.name,
            end(last)
        ));
    }
    if let Some(entry) = entries.iter().find(|entry| entry.offset % alignment != 0) {
        return Err(format!("tensor {} starts at offset {}, not a multiple of {alignment}", entry.name, entry.offset));
    }
    entries.iter_mut().for_each(|entry| entry.offset += data_start);
    entries.sort_by_key(|entry| entry.offset);
    if let Some(pair) = entries.windows(2).find(|pair| pair[0].offset + pair[0].bytes > pair[1].offset) {
        return Err(format!("tensors {} and {} overlap", pair[0].name, pair[1].name));
    }
    Ok(Header { metadata, entries, data_start })
}

/// Keeps all that it has read, since values stay undecoded until they are asked for.
struct Reader<R> {
    input: R,
    bytes: Vec<u8>,
    at: usize,
}

impl<R: Read> Reader<R> {
    fn skip(&mut self, length: u64) -> Parsed<()> {
        let end = self.at as u64 + length;
        if end > self.bytes.len() as u64 {
            if end > MAX_HEADER_BYTES {
                return Err(format!("the header is longer than the limit of {MAX_HEADER_BYTES} bytes"));
            }
            let wanted = (end + READ_AHEAD_BYTES).min(MAX_HEADER_BYTES) - self.bytes.len() as u64;
            self.input.by_ref().take(wanted).read_to_end(&mut self.bytes).map_err(|error| error.to_string())?;
            if end > self.bytes.len() as u64 {
                return Err(format!(
                    "truncated: the file ends inside its header, at byte {}; download it again",
                    self.bytes.len()
                ));
            }
        }
        self.at = end as usize;
        Ok(())
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        self.skip(N as u64)?;
        Ok(*self.bytes[..self.at].last_chunk().expect("just read"))
    }

    fn u32(&mut self) -> Parsed<u32> {
        Ok(u32::from_le_bytes(self.array()?))
    }

    fn u64(&mut self) -> Parsed<u64> {
        Ok(u64::from_le_bytes(self.array()?))
    }

    fn count(&mut self, things: &str, limit: u64) -> Parsed<u64> {
        let count = self.u64()?;
        if count > limit {
            return Err(format!("the header declares {count} {things}, and the limit is {limit}"));
        }
        Ok(count)
    }

    fn name(&mut self) -> Parsed<String> {
        let length = self.count("bytes in a name", MAX_NAME_BYTES)?;
        self.skip(length)?;
        let start = self.at - length as usize;
        // Names end up in messages, so they must not hold a terminal's escape codes.
        let name = str::from_utf8(&self.bytes[start..self.at]).ok().filter(|name| !name.contains(char::is_control));
        name.map(str::to_owned).ok_or_else(|| format!("the name at byte {start} is not printable UTF-8"))
    }

    fn kind(&mut self) -> Parsed<Kind> {
        let id = self.u32()?;
        Kind::from_id(id).ok_or_else(|| format!("unknown value type {id}"))
    }

    fn value(&mut self, kind: Kind, depth: u32) -> Parsed<Value> {
        let (kind, length) = match kind {
            Kind::Array => (self.kind()?, Some(self.count("items in an array", MAX_ARRAY_LENGTH)?)),
            scalar => (scalar, None),
        };
        let (start, count) = (self.at, length.unwrap_or(1));
        match kind {
            Kind::Array if depth + 1 >= MAX_NESTING => {
                return Err(format!("arrays are nested deeper than the limit of {MAX_NESTING}"));
            }
            Kind::Array => (0..count).try_for_each(|_| self.value(Kind::Array, depth + 1).map(drop))?,
            Kind::String => {
                for _ in 0..count {
                    let bytes = self.count("bytes in a string", MAX_STRING_BYTES)?;
                    self.skip(bytes)?;
                }
            }
            Kind::Unsigned(bytes) | Kind::Signed(bytes) | Kind::Float(bytes) => self.skip(count * u64::from(bytes))?,
            Kind::Bool => self.skip(count)?,
        }
        Ok(Value { kind, length: length.map(|length| length as usize), start })
    }

    fn entry(&mut self) -> Parsed<Entry> {
        let name = self.name()?;
        let rank = self.u32()?;
        if !(1..=MAX_DIMENSIONS).contains(&rank) {
            return Err(format!("tensor {name} has {rank} dimensions, but must have 1 to {MAX_DIMENSIONS}"));
        }
        let dimensions = (0..rank).map(|_| self.u64()).collect::<Parsed<Vec<_>>>()?;
        let id = self.u32()?;
        let Some(&(_, format)) = TYPE_IDS.iter().find(|(known, _)| *known == id) else {
            let fork = if id >= FIRST_FORK_TYPE { ", one of ik_llama.cpp's or another fork's own" } else { "" };
            return Err(format!(
                "tensor {name} has the unknown type {id}{fork}; get another quantisation of the model"
            ));
        };
        let (values, block_bytes) = format.block();
        if dimensions[0] % u64::from(values) != 0 {
            return Err(format!(
                "tensor {name} has rows of {} values, not a multiple of the {values} in a {format:?} block",
                dimensions[0]
            ));
        }
        let row_bytes = (dimensions[0] / u64::from(values)).checked_mul(u64::from(block_bytes));
        let bytes = row_bytes.and_then(|row| dimensions[1..].iter().try_fold(row, |bytes, &n| bytes.checked_mul(n)));
        let Some(bytes) = bytes.filter(|&bytes| bytes > 0) else {
            return Err(format!("tensor {name} has the impossible shape {dimensions:?}"));
        };
        Ok(Entry { name, dimensions, format, offset: self.u64()?, bytes })
    }
}
