//! Moves the caches of layers that select blocks to pinned memory, and gives each a pool of pages on its GPU.

use super::Options;
use super::lower::Lowered;
use crate::graph::Storage;
use std::collections::BTreeMap;
use strata_kernels::cuda::Pass;
use strata_plan::op::{Op, Paging};
use strata_plan::{Access, Action, BufferId, Extent, Mode, Step};

pub(super) struct Pools {
    /// Positions in each. Absent if nothing is paged.
    resident: Option<u32>,
    by_cache: BTreeMap<BufferId, Paging>,
}

impl Pools {
    pub fn new(options: &Options) -> Self {
        let resident = options.placement.kv_resident.filter(|&resident| resident < options.context);
        Self { resident, by_cache: BTreeMap::new() }
    }
}

impl Lowered {
    /// Pages the operation's cache, if it has one that can be, and returns the copy that stages it for a chunk.
    /// Dense attention reads every position for every token, so its cache stays whole on the GPU.
    pub fn page_cache(&mut self, operation: u32, op: &mut Op, pass: &Pass) -> Option<Step> {
        let Op::Attention(op) = op else { return None };
        let resident = self.pools.resident.filter(|_| !pass.device.unified)?;
        let pages = resident.div_ceil(op.indexer.as_ref()?.block).max(1);
        let name = self.buffers[op.cache.index()].name.clone();
        let known = self.pools.by_cache.get(&op.cache).copied();
        let pool = known.unwrap_or_else(|| Paging {
            pages,
            pool: self.add(format!("{name}, pages"), Storage::Exchange),
            directory: self.add(format!("{name}, directory"), Storage::Directory(op.cache)),
            staged: None,
        });
        self.pools.by_cache.insert(op.cache, pool);
        self.buffers[op.cache.index()].storage = Storage::Paged;

        let stages = pass.chunk && op.queries.is_some();
        let staged = stages.then(|| self.add(format!("{name}, staged"), Storage::Scratch));
        op.paging = Some(Paging { staged, ..pool });
        let access = |buffer, mode| Access { buffer, mode, offset: 0, extent: Extent::per_span(op.record_bytes(), 1) };
        let accesses = vec![access(op.cache, Mode::Read), access(staged?, Mode::Write)];
        Some(Step { operation: Some(operation), queue: self.queue(0), action: Action::Copy, accesses })
    }
}
