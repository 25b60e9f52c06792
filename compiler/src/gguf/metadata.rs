//! A GGUF file's keys. Values are decoded on demand, so a large vocabulary costs nothing until it is needed.

use std::collections::BTreeMap;

/// Numbers carry their size in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Unsigned(u8),
    Signed(u8),
    Float(u8),
    Bool,
    String,
    Array,
}

impl Kind {
    pub(super) fn from_id(id: u32) -> Option<Self> {
        use Kind::*;
        #[rustfmt::skip]
        let kinds = [
            Unsigned(1), Signed(1), Unsigned(2), Signed(2), Unsigned(4), Signed(4), Float(4), Bool, String, Array,
            Unsigned(8), Signed(8), Float(8),
        ];
        kinds.get(id as usize).copied()
    }
}

/// One item of `kind`, or an array of `length` of them, which the header's parser has found to be whole.
pub(super) struct Value {
    pub kind: Kind,
    pub length: Option<usize>,
    pub start: usize,
}

pub(super) struct Metadata {
    header: Vec<u8>,
    values: BTreeMap<String, Value>,
}

impl Metadata {
    pub fn new(header: Vec<u8>, values: BTreeMap<String, Value>) -> Self {
        Self { header, values }
    }

    pub fn header(&self) -> &[u8] {
        &self.header
    }

    pub fn array_length(&self, key: &str) -> Option<usize> {
        self.values.get(key)?.length
    }

    pub fn get<T: Item>(&self, key: &str) -> Result<Option<T>, String> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        let item = value.length.is_none().then(|| T::take(value.kind, &mut &self.header[value.start..])).flatten();
        item.map(Some).ok_or_else(|| format!("key {key} is not {}", T::DESCRIPTION))
    }

    pub fn list<T: Item>(&self, key: &str) -> Result<Option<Vec<T>>, String> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        let length = value.length.ok_or_else(|| format!("key {key} is not an array"))?;
        let mut rest = &self.header[value.start..];
        let mut item =
            |i| T::take(value.kind, &mut rest).ok_or_else(|| format!("item {i} of {key} is not {}", T::DESCRIPTION));
        (0..length).map(&mut item).collect::<Result<_, _>>().map(Some)
    }
}

/// A type that a value can be read as.
pub(crate) trait Item: Sized {
    const DESCRIPTION: &str;

    /// Takes one item of `kind` off the front of `bytes`.
    fn take(kind: Kind, bytes: &mut &[u8]) -> Option<Self>;
}

fn take_bits(bytes: &mut &[u8], size: u8) -> Option<u64> {
    let mut word = [0; 8];
    word[..size.into()].copy_from_slice(bytes.split_off(..size.into())?);
    Some(u64::from_le_bytes(word))
}

impl Item for u64 {
    const DESCRIPTION: &str = "a whole number from 0 up";

    fn take(kind: Kind, bytes: &mut &[u8]) -> Option<Self> {
        match kind {
            Kind::Unsigned(size) => take_bits(bytes, size),
            Kind::Signed(size) => take_bits(bytes, size).filter(|bits| bits >> (8 * size - 1) == 0),
            _ => None,
        }
    }
}

impl Item for u32 {
    const DESCRIPTION: &str = "a whole number from 0 to 4294967295";

    fn take(kind: Kind, bytes: &mut &[u8]) -> Option<Self> {
        u64::take(kind, bytes)?.try_into().ok()
    }
}

impl Item for f32 {
    const DESCRIPTION: &str = "a finite number";

    fn take(kind: Kind, bytes: &mut &[u8]) -> Option<Self> {
        let value = match kind {
            Kind::Float(4) => f32::from_bits(take_bits(bytes, 4)? as u32),
            Kind::Float(size) => f64::from_bits(take_bits(bytes, size)?) as f32,
            _ => u64::take(kind, bytes)? as f32,
        };
        value.is_finite().then_some(value)
    }
}

impl Item for bool {
    const DESCRIPTION: &str = "true or false";

    fn take(kind: Kind, bytes: &mut &[u8]) -> Option<Self> {
        let number = if kind == Kind::Bool { take_bits(bytes, 1) } else { u64::take(kind, bytes) };
        number.filter(|&number| number <= 1).map(|number| number == 1)
    }
}

impl Item for String {
    const DESCRIPTION: &str = "UTF-8 text";

    fn take(kind: Kind, bytes: &mut &[u8]) -> Option<Self> {
        let length = (kind == Kind::String).then(|| take_bits(bytes, 8))??;
        str::from_utf8(bytes.split_off(..length as usize)?).ok().map(str::to_owned)
    }
}
