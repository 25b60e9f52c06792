//! Prompt lookup: what followed the last few tokens when they came before will follow them again.

use super::Drafter;
use crate::{Fault, Model, Sampler};

const KEY_TOKENS: usize = 3;
const TABLE_BITS: u32 = 16;
/// Earlier occurrences that are compared, latest first.
const MAX_CANDIDATES: usize = 16;
/// The matching tokens that each grade needs.
const GRADES: [usize; 4] = [KEY_TOKENS, 5, 10, 24];

pub(super) struct Lookup {
    /// For each hash, the latest position that follows such a key, or 0.
    latest: Vec<u32>,
    /// For each position, the one before it with the same hash.
    earlier: Vec<u32>,
    /// Where the offered continuation starts.
    source: usize,
}

fn slot(history: &[u32], end: usize) -> usize {
    let key = &history[end - KEY_TOKENS..end];
    let hash = key.iter().fold(0u64, |hash, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (hash >> (64 - TABLE_BITS)) as usize
}

impl Lookup {
    pub fn new() -> Self {
        Self { latest: vec![0; 1 << TABLE_BITS], earlier: vec![0; KEY_TOKENS], source: 0 }
    }
}

impl Drafter for Lookup {
    fn offer(&mut self, history: &[u32]) -> Option<usize> {
        for end in self.earlier.len()..=history.len() {
            self.earlier.push(std::mem::replace(&mut self.latest[slot(history, end)], end as u32));
        }
        let before = |&end: &usize| Some(self.earlier[end] as usize).filter(|&end| end > 0);
        let candidates = std::iter::successors(before(&history.len()), before).take(MAX_CANDIDATES);
        let matches = candidates.map(|end| {
            let pairs = history[..end].iter().rev().zip(history.iter().rev());
            (pairs.take(GRADES[GRADES.len() - 1]).take_while(|(a, b)| a == b).count(), end)
        });
        let (length, source) = matches.max()?;
        self.source = source;
        GRADES.iter().rposition(|&least| length >= least)
    }

    fn next(
        &mut self,
        _: &mut dyn Model,
        _: u32,
        _: &mut Sampler,
        history: &[u32],
        guesses: &[u32],
    ) -> Result<Option<u32>, Fault> {
        // A repetition shorter than the draft runs on into the guesses themselves.
        let guess = history[self.source..].iter().chain(guesses).nth(guesses.len()).copied();
        Ok(guess.filter(|&token| !strata_image::is_image_row(token)))
    }
}
