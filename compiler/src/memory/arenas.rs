//! Hands out the bytes of arenas, which are made on their first use.

use super::demand::{Demand, Home};
use super::liveness::{self, Lifetime};
use super::usage::{Life, Usage};
use std::collections::BTreeMap;
use strata_plan::{Arena, BUFFER_ALIGNMENT, Place};

pub(super) struct Arenas {
    arenas: Vec<Arena>,
    /// For each buffer, once it is placed.
    spans: Vec<Option<Span>>,
}

#[derive(Clone, Copy)]
pub(super) struct Span {
    pub arena: u32,
    pub offset: u64,
    pub bytes: u64,
}

/// Where a weight starts in one of the plan's files.
#[derive(Clone, Copy)]
pub(super) struct FileRange {
    pub file: u32,
    pub file_bytes: u64,
    pub offset: u64,
}

impl Arenas {
    pub fn new(buffers: usize) -> Self {
        Self { arenas: Vec::new(), spans: vec![None; buffers] }
    }

    pub fn bytes_in(&self, place: Place) -> u64 {
        self.arenas.iter().filter(|arena| arena.place == place).fold(0, |sum, arena| sum.saturating_add(arena.bytes))
    }

    pub fn size_of(&self, name: &str, place: Place) -> u64 {
        self.find(name, place).map_or(0, |arena| self.arenas[arena].bytes)
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.arenas.iter().map(Arena::pinned_bytes).fold(0, u64::saturating_add)
    }

    /// Wholly or in part.
    pub fn is_pinned(&self, buffer: usize) -> bool {
        self.spans[buffer].is_some_and(|span| self.arenas[span.arena as usize].pinned_bytes() > 0)
    }

    /// Where a buffer ends, if it is in this arena.
    pub fn end_in(&self, buffer: usize, name: &str, place: Place) -> Option<u64> {
        let span = self.spans[buffer]?;
        let arena = &self.arenas[span.arena as usize];
        (arena.place == place && arena.name == name).then_some(span.offset + span.bytes)
    }

    /// The arena grows as far as that takes.
    pub fn put(&mut self, buffer: usize, name: &str, place: Place, offset: u64, bytes: u64) {
        let arena = self.grow(name, place, offset.saturating_add(bytes));
        let earlier = self.spans[buffer].replace(Span { arena, offset, bytes });
        assert!(earlier.is_none(), "a buffer is placed once");
    }

    pub fn append(&mut self, buffer: usize, name: &str, place: Place, bytes: u64) {
        self.put(buffer, name, place, self.size_of(name, place).next_multiple_of(BUFFER_ALIGNMENT), bytes);
    }

    pub fn map(&mut self, buffer: usize, name: &str, FileRange { file, file_bytes, offset }: FileRange, bytes: u64) {
        self.grow(name, Place::Mapped { file }, file_bytes);
        self.put(buffer, name, Place::Mapped { file }, offset, bytes);
    }

    /// Programs run one at a time, so each has the whole of every scratch arena.
    pub fn overlay_scratch(&mut self, demands: &[Demand], usages: &[Usage]) {
        let mut groups = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (buffer, (demand, usage)) in demands.iter().zip(usages).enumerate() {
            let Home::Scratch { arena, place } = &demand.home else { continue };
            let Some(Life { program, first, last }) = usage.life else {
                self.put(buffer, arena, *place, 0, 0);
                continue;
            };
            let (members, lifetimes) = groups.entry((self.grow(arena, *place, 0), program)).or_default();
            members.push((buffer, arena, *place));
            lifetimes.push(Lifetime { bytes: demand.bytes, first, last });
        }
        for (members, lifetimes) in groups.into_values() {
            for ((buffer, arena, place), offset) in members.into_iter().zip(liveness::overlay(&lifetimes)) {
                self.put(buffer, arena, place, offset, demands[buffer].bytes);
            }
        }
    }

    pub fn finish(self) -> (Vec<Arena>, impl Iterator<Item = Span>) {
        (self.arenas, self.spans.into_iter().map(|span| span.expect("every buffer has been placed")))
    }

    fn find(&self, name: &str, place: Place) -> Option<usize> {
        self.arenas.iter().position(|arena| arena.place == place && arena.name == name)
    }

    fn grow(&mut self, name: &str, place: Place, least_bytes: u64) -> u32 {
        let index = self.find(name, place).unwrap_or_else(|| {
            self.arenas.push(Arena { name: name.into(), place, bytes: 0 });
            self.arenas.len() - 1
        });
        self.arenas[index].bytes = self.arenas[index].bytes.max(least_bytes);
        index as u32
    }
}
