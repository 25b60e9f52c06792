//! The layout of a pack, and its header. `docs/pack-format.md` specifies both.

use crate::Result;
use crate::graph::{Source, Weight};
use strata_plan::{BUFFER_ALIGNMENT, HASH_PIECE_BYTES, Hash};

const MAGIC: [u8; 8] = *b"STRATAPK";
/// Raise it whenever the same tensors would give other bytes: a new header, weight layout or draft quantiser.
const VERSION: u32 = 1;
const FIXED_BYTES: usize = 48;
const RECORD_BYTES: usize = 33;
const DATA_ALIGNMENT: u64 = 4096;
const SAMPLE_BYTES: u64 = 4096;

pub(crate) fn piece_count(bytes: u64) -> usize {
    bytes.div_ceil(HASH_PIECE_BYTES) as usize
}

/// Where everything is in a pack.
pub(crate) struct Index {
    pub offsets: Vec<u64>,
    pub bytes: u64,
    pieces: usize,
}

/// The part of a weight that one hash covers, and the unit of parallel work.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub weight: usize,
    /// In the weight.
    pub start: u64,
    /// In the pack.
    pub offset: u64,
    pub bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Record {
    pub hash: Hash,
    pub findings: Findings,
}

/// What making a piece showed of its tensors. The header keeps it, so that a pack that is reused still tells.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Findings {
    /// A long run of zero bytes.
    pub blank: bool,
    /// The index of a part of the weight that has a value too large for f16.
    pub beyond_f16: Option<u8>,
}

impl Findings {
    fn to_byte(self) -> u8 {
        u8::from(self.blank) | self.beyond_f16.map_or(0, |part| (part + 1) << 1)
    }

    fn from_byte(byte: u8) -> Self {
        Self { blank: byte & 1 == 1, beyond_f16: (byte >> 1 & 3).checked_sub(1) }
    }
}

impl Index {
    pub fn of(weights: &[Weight]) -> Self {
        let pieces = weights.iter().map(|weight| piece_count(weight.bytes())).sum();
        let mut index = Self { offsets: Vec::new(), bytes: 0, pieces };
        index.bytes = index.header_bytes().next_multiple_of(DATA_ALIGNMENT);
        for weight in weights {
            let offset = index.bytes.next_multiple_of(BUFFER_ALIGNMENT);
            index.offsets.push(offset);
            index.bytes = offset + weight.bytes();
        }
        index
    }

    pub fn header_bytes(&self) -> u64 {
        (FIXED_BYTES + self.pieces * RECORD_BYTES) as u64
    }

    pub(super) fn pieces(&self, weights: &[Weight]) -> Vec<Piece> {
        let of_weight = |weight: usize| {
            let (base, total) = (self.offsets[weight], weights[weight].bytes());
            (0..total).step_by(HASH_PIECE_BYTES as usize).map(move |start| Piece {
                weight,
                start,
                offset: base + start,
                bytes: HASH_PIECE_BYTES.min(total - start) as usize,
            })
        };
        (0..weights.len()).flat_map(of_weight).collect()
    }
}

/// Tells one model's pack from another's without reading all of either: it covers how each weight is made, and the
/// start, the middle and the end of each tensor.
pub(super) fn fingerprint(weights: &[Weight]) -> Result<Hash> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&VERSION.to_le_bytes());
    for weight in weights {
        hasher.update(weight.name.as_bytes()).update(&weight.bytes().to_le_bytes());
        if let Source::Matrices { parts, count } = &weight.source {
            for part in parts {
                let shape = part.shape;
                for number in [*count, part.first, part.stride, shape.rows, shape.columns, shape.format as u32] {
                    hasher.update(&number.to_le_bytes());
                }
            }
        }
        for tensor in weight.tensors() {
            hasher.update(&[tensor.format as u8]);
            let mut sample = vec![0; SAMPLE_BYTES.min(tensor.bytes) as usize];
            let last = tensor.bytes - sample.len() as u64;
            for offset in [0, last / 2, last] {
                tensor.read_at(offset, &mut sample)?;
                hasher.update(&sample);
            }
        }
    }
    Ok(hasher.finalize().into())
}

pub(super) fn encode(fingerprint: &Hash, records: &[Record]) -> Vec<u8> {
    let mut header = [&MAGIC[..], &VERSION.to_le_bytes(), &(records.len() as u32).to_le_bytes(), fingerprint].concat();
    for record in records {
        header.extend(record.hash);
        header.push(record.findings.to_byte());
    }
    header
}

/// `None` unless `header` is that of a pack of this version and fingerprint.
pub(super) fn decode(fingerprint: &Hash, header: &[u8]) -> Option<Vec<Record>> {
    let record = |&[hash @ .., byte]: &[u8; RECORD_BYTES]| Record { hash, findings: Findings::from_byte(byte) };
    let records: Vec<_> = header.get(FIXED_BYTES..)?.as_chunks().0.iter().map(record).collect();
    (encode(fingerprint, &records) == header).then_some(records)
}
