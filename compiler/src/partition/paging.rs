//! Moves the caches of layers that select blocks to pinned memory, and gives each a pool of pages on its GPU.

use super::{Buffers, Kind};
use crate::graph::Storage;
use crate::layout::Options;
use std::collections::BTreeMap;
use strata_plan::BufferId;
use strata_plan::op::{Attention, Paging};

pub(super) struct Pools {
    /// Positions in each. Absent if nothing is paged.
    resident: Option<u32>,
    by_cache: BTreeMap<BufferId, Paging>,
}

impl Pools {
    pub fn new(options: &Options) -> Self {
        let resident = options.placement.kv_resident.filter(|&resident| resident < options.pool);
        Self { resident, by_cache: BTreeMap::new() }
    }

    /// Dense attention reads every position for every token, so its cache stays whole on the GPU.
    pub fn page(&mut self, buffers: &mut Buffers, op: &Attention, device: u32, prefill: bool) -> Option<Paging> {
        let pages = self.resident?.div_ceil(op.indexer.as_ref()?.block).max(1);
        let name = buffers[op.cache].name.clone();
        buffers[op.cache].kind = Kind::PagedCache;
        let pool = *self.by_cache.entry(op.cache).or_insert_with(|| Paging {
            pages,
            pool: buffers.add(format!("{name}, pages"), Storage::Exchange, device),
            directory: buffers.add(format!("{name}, directory"), Kind::PageDirectory(op.cache), device),
            staged: None,
        });
        // A chunk's queries select most of the cache between them, so it is copied whole.
        let stages = prefill && op.queries.is_some();
        Some(Paging {
            staged: stages.then(|| buffers.add(format!("{name}, staged"), Storage::Scratch, device)),
            ..pool
        })
    }
}
