//! Byte-pair merging of one piece, in `n log n`.

use crate::{HashMap, Meter, Stopped};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

#[derive(Clone, Copy)]
pub(crate) struct Merge {
    pub rank: u32,
    pub token: u32,
}

pub(crate) type Merges = HashMap<(u32, u32), Merge>;

const NONE: u32 = u32::MAX;
/// A symbol, and its entries in the queue.
const BYTES_PER_SYMBOL: usize = 48;
const MERGES_BETWEEN_POLLS: u32 = 1 << 14;

#[derive(Clone, Copy)]
struct Symbol {
    token: u32,
    previous: u32,
    next: u32,
    /// With the next symbol, if they merge.
    merge: Option<Merge>,
}

/// Working memory, reused from piece to piece.
#[derive(Default)]
pub(crate) struct Merger {
    symbols: Vec<Symbol>,
    /// Rank and left symbol. An entry is stale if that symbol's merge has changed.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
    /// The longest piece whose memory the meter has granted.
    granted: usize,
}

impl Merger {
    /// Must come before a piece of this length is merged.
    pub fn reserve(&mut self, length: usize, meter: &dyn Meter) -> Result<(), Stopped> {
        if length > self.granted {
            meter.take((length - self.granted) * BYTES_PER_SYMBOL)?;
            self.granted = length;
        }
        Ok(())
    }

    pub fn merge(
        &mut self,
        merges: &Merges,
        bytes: impl Iterator<Item = u32>,
        meter: &dyn Meter,
        out: &mut Vec<u32>,
    ) -> Result<(), Stopped> {
        self.symbols.clear();
        self.symbols.extend((0u32..).zip(bytes).map(|(at, token)| Symbol {
            token,
            previous: at.wrapping_sub(1),
            next: at + 1,
            merge: None,
        }));
        for at in 0..self.symbols.len() as u32 {
            self.offer(merges, at);
        }
        let mut steps = 0u32;
        while let Some(Reverse((rank, at))) = self.queue.pop() {
            steps = steps.wrapping_add(1);
            if steps.is_multiple_of(MERGES_BETWEEN_POLLS) {
                meter.take(0)?;
            }
            let left = self.symbols[at as usize];
            let Some(merge) = left.merge.filter(|merge| merge.rank == rank) else { continue };
            let right = &mut self.symbols[left.next as usize];
            (right.token, right.merge) = (NONE, None);
            let next = right.next;
            self.symbols[at as usize] = Symbol { token: merge.token, next, ..left };
            if let Some(after) = self.symbols.get_mut(next as usize) {
                after.previous = at;
            }
            self.offer(merges, at);
            if left.previous != NONE {
                self.offer(merges, left.previous);
            }
        }
        out.extend(self.symbols.iter().map(|symbol| symbol.token).filter(|&token| token != NONE));
        Ok(())
    }

    fn offer(&mut self, merges: &Merges, at: u32) {
        let left = self.symbols[at as usize];
        let merge = self.symbols.get(left.next as usize).and_then(|right| merges.get(&(left.token, right.token)));
        self.symbols[at as usize].merge = merge.copied();
        self.queue.extend(merge.map(|merge| Reverse((merge.rank, at))));
    }
}
