//! Lets a caller bound the memory that a request takes to prepare, and stop the work part way.

use serde_json::Value;

/// The meter has said no, and knows why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the request was stopped while it was being prepared")]
pub struct Stopped;

pub trait Meter {
    /// Asked before about this much more memory is used, and with 0 now and then in long work.
    fn take(&self, bytes: usize) -> Result<(), Stopped>;
}

/// For text that the user of the process gave it.
pub struct Unmetered;

impl Meter for Unmetered {
    fn take(&self, _bytes: usize) -> Result<(), Stopped> {
        Ok(())
    }
}

/// What the parts of a parsed JSON value take, with the allocator's overhead and room to grow.
pub mod json_bytes {
    pub const ITEM: usize = 96;
    /// For a member of an object, beyond its item and its key.
    pub const MEMBER: usize = 64;
    /// Beyond its text.
    pub const STRING: usize = 32;
    pub const CONTAINER: usize = 256;
}

/// The memory that a copy of the value takes.
pub fn footprint(value: &Value) -> usize {
    use json_bytes::{CONTAINER, ITEM, MEMBER, STRING};
    match value {
        Value::String(text) => STRING + text.len(),
        Value::Array(items) => CONTAINER + items.iter().map(|item| ITEM + footprint(item)).sum::<usize>(),
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| ITEM + MEMBER + STRING + key.len() + footprint(value);
            CONTAINER + members.iter().map(member).sum::<usize>()
        }
        _ => 0,
    }
}
