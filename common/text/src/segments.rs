//! Remembers the tokens of recent text, since a client sends its whole conversation again on every turn.

use crate::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

/// Each of two generations; a conversation of 262,144 tokens takes about 2.5 MB.
const GENERATION_BYTES: usize = 6 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 96;
/// Shorter text is encoded about as fast as it is looked up.
const SHORTEST: usize = 32;

#[derive(Default)]
pub(crate) struct SegmentCache(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<Box<str>, Arc<[u32]>>,
    young_bytes: usize,
    old: HashMap<Box<str>, Arc<[u32]>>,
}

impl SegmentCache {
    /// Appends the tokens of `text`, calling `encode` only if they are not remembered.
    pub fn append<E>(
        &self,
        text: &str,
        out: &mut Vec<u32>,
        encode: impl FnOnce(&mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        if !(SHORTEST..GENERATION_BYTES / 2).contains(&text.len()) {
            return encode(out);
        }
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let remembered = lock().get(text);
        if let Some(tokens) = remembered {
            out.extend_from_slice(&tokens);
            return Ok(());
        }
        let start = out.len();
        encode(out)?;
        lock().insert(text.into(), out[start..].into());
        Ok(())
    }
}

impl Generations {
    fn get(&mut self, text: &str) -> Option<Arc<[u32]>> {
        if let Some(tokens) = self.young.get(text) {
            return Some(tokens.clone());
        }
        let (text, tokens) = self.old.remove_entry(text)?;
        self.insert(text, tokens.clone());
        Some(tokens)
    }

    fn insert(&mut self, text: Box<str>, tokens: Arc<[u32]>) {
        let bytes = text.len() + size_of_val(&*tokens) + ENTRY_OVERHEAD_BYTES;
        if self.young_bytes + bytes > GENERATION_BYTES {
            self.old = std::mem::take(&mut self.young);
            self.young_bytes = 0;
        }
        self.young_bytes += bytes;
        self.young.insert(text, tokens);
    }
}
