//! What one state slot holds: tokens, and a hash of each of their prefixes that stands for the state and the KV entries.

use crate::script::{Cursor, VOCABULARY};

/// Marks a KV entry that is not finite. [`mix`] never sets it.
const SPOILT: u64 = 1 << 63;

pub fn mix(a: u64, b: u64) -> u64 {
    let value = (a.rotate_left(17) ^ b).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ (value >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 8
}

#[derive(Clone, Default)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// For each token, the hash up to it and the place in the script.
    trail: Vec<(u64, Cursor)>,
    script: (Option<usize>, Vec<u32>),
    /// The first position that is not finite. Like a NaN, it spreads to all that follow.
    pub spoilt: Option<usize>,
    /// Up to here its KV entries are known to be in place.
    pub checked: usize,
    /// Where its last decode step began, unless a chunk has followed.
    pub step_start: Option<usize>,
}

impl Sequence {
    pub fn hash(&self) -> u64 {
        self.trail.last().map_or(0, |(hash, _)| *hash)
    }

    /// Of each position that its state could resume from.
    pub fn resumable_hashes(&self) -> Vec<u64> {
        self.step_start.map_or(vec![self.hash()], |start| self.trail[start..].iter().map(|(hash, _)| *hash).collect())
    }

    /// Returns the token's KV entry.
    pub fn push(&mut self, token: u32) -> u64 {
        let (hash, mut cursor) = self.trail.last().cloned().unwrap_or_default();
        self.tokens.push(token);
        cursor.advance(&self.tokens);
        self.trail.push((mix(hash, token.into()), cursor));
        self.hash() | if self.spoilt.is_some() { SPOILT } else { 0 }
    }

    pub fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.trail.truncate(length);
        self.checked = self.checked.min(length);
        self.spoilt.take_if(|position| *position >= length);
    }

    /// Reads its KV entries, as attention would, and says whether they are all its own.
    pub fn attend(&mut self, entries: &[u64]) -> bool {
        let checked = std::mem::replace(&mut self.checked, self.tokens.len());
        for (position, (entry, (hash, _))) in (checked..).zip(entries[checked..].iter().zip(&self.trail[checked..])) {
            if entry & !SPOILT != *hash {
                return false;
            }
            if entry & SPOILT != 0 {
                self.spoilt.get_or_insert(position);
            }
        }
        true
    }

    /// Whether the token is the model's own choice, and not one that a hot sampler or a prompt brought in.
    pub fn says_next(&mut self, token: u32) -> bool {
        !self.trail.is_empty() && self.logits()[token as usize] > 0.0
    }

    pub fn logits(&mut self) -> Vec<f32> {
        let (hash, cursor) = self.trail.last().expect("a token has been read");
        let mut logits = vec![-30.0; VOCABULARY as usize];
        if self.spoilt.is_some() {
            logits[1] = f32::NAN;
        } else if cursor.key().is_none() {
            for letter in b'a'..=b'z' {
                logits[usize::from(letter)] = (mix(*hash, letter.into()) % 4096) as f32 / 512.0;
            }
        } else {
            if self.script.0 != cursor.key() {
                self.script = (cursor.key(), cursor.script(&self.tokens));
            }
            logits[cursor.next(&self.script.1, self.tokens.len()) as usize] = 10.0;
        }
        logits
    }
}
